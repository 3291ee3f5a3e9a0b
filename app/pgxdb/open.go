package pgxdb

import (
	"cmp"
	"context"
	"crypto/tls"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/lib/pq"

	"example.com/millrace/internal/connect"
)

// Options shape a pool.
type Options = connect.Options

// Open returns the pool that app.Run uses for driver=pgx, which the caller closes. It does not connect.
// The URL is read as on lib/pq, and the pool does all that one of app/pqdb does.
func Open(url string, o Options) (*sql.DB, error) { return connect.Open(url, o, open) }

func open(ctx context.Context, host connect.Host) (connect.Conn, error) {
	config, err := configFor(host)
	if err != nil {
		return nil, err
	}
	opened, err := stdlib.GetConnector(*config).Connect(ctx)
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return nil, refusal // With sslmode=prefer, pgx also lists its failed try with TLS, which is not the cause.
	}
	if err != nil {
		return nil, err
	}
	c := newConn(opened)
	c.own = true
	c.keepsStatements = !host.Shared
	return c, nil
}

// configFor says to pgx what the URL says to lib/pq.
func configFor(host connect.Host) (*pgx.ConnConfig, error) {
	url := host.Config
	if url.SSLInline {
		return nil, errors.New("pgx has no sslinline; put the certificates in files")
	}
	config, err := pgx.ParseConfig(host.DSN() + otherOptions(url))
	if unread, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		unread.ConnString = "the URL" // It holds the password, which pgx does not always hide.
	}
	if err != nil {
		return nil, err
	}
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.RuntimeParams["datestyle"] = "ISO, MDY"
	maps.Copy(config.RuntimeParams, url.Runtime)

	limitTLS(config.TLSConfig, url)
	for _, fallback := range config.Fallbacks {
		limitTLS(fallback.TLSConfig, url)
	}
	if url.Hostaddr.IsValid() && len(url.Multi) == 0 {
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{url.Hostaddr.String()}, nil }
	}
	config.DialFunc = host.Dial
	config.OnNotice = func(_ *pgconn.PgConn, notice *pgconn.Notice) { host.Notice(notice.Code, notice.File, notice.Routine) }
	if host.Shared { // This names no statement. Its two steps reach one session, since they are always in a transaction.
		config.DefaultQueryExecMode = pgx.QueryExecModeDescribeExec
	}
	return config, nil
}

// otherOptions returns keywords and values that go over those of [connect.Host.DSN].
func otherOptions(url pq.Config) string {
	var options string
	if !url.SSLSNI {
		options += " sslsni=0"
	}
	if len(url.Multi) == 0 {
		return options
	}
	// The URL leaves it to the driver to choose among its hosts.
	all := append([]pq.ConfigMultihost{{Host: url.Host, Hostaddr: url.Hostaddr, Port: url.Port}}, url.Multi...)
	if url.LoadBalanceHosts == pq.LoadBalanceHostsRandom {
		rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	}
	var hosts, ports []string
	for _, h := range all {
		if h.Hostaddr.IsValid() {
			h.Host = h.Hostaddr.String()
		}
		hosts = append(hosts, h.Host)
		ports = append(ports, fmt.Sprint(cmp.Or(h.Port, url.Port)))
	}
	return fmt.Sprintf("%s host='%s' port=%s", options, strings.Join(hosts, ","), strings.Join(ports, ","))
}

var tlsVersions = map[pq.SSLProtocolVersion]uint16{
	"TLSv1.0": tls.VersionTLS10, "TLSv1.1": tls.VersionTLS11, "TLSv1.2": tls.VersionTLS12, "TLSv1.3": tls.VersionTLS13,
}

func limitTLS(config *tls.Config, url pq.Config) {
	if config != nil {
		config.MinVersion = tlsVersions[url.SSLMinProtocolVersion]
		config.MaxVersion = tlsVersions[url.SSLMaxProtocolVersion]
	}
}
