// Package connect opens pools that survive outages, from a URL. It holds what app/pqdb and app/pgxdb
// have in common, which is all but the opening of one connection: the URL's rules, finding the primary,
// the settings, noticing a pooler, and a deadline for each call.
package connect

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// Options shape a pool.
type Options struct {
	// Size is the most connections that the pool opens. Default 28.
	Size int

	// Timeout is the longest that a caller spends in one transaction. Default 10 s. The server ends a statement, or an idle
	// transaction, 5 s after that, which frees the locks of a frozen process. A service gives its transactions their own.
	Timeout time.Duration

	// Pooler keeps no state in the session, and so plans each statement anew. A pooler
	// such as PgBouncer is noticed without it. It is for one that passes for the server.
	Pooler bool

	// Primary connects only to a host that takes writes. While none of the URL's
	// hosts does, every call fails with an error that a service takes for an outage.
	Primary bool

	// Password, if set, is asked at each connect, in place of the URL's. It is for a password or a token that changes.
	Password func(context.Context) (string, error)
}

// Driver opens one connection.
type Driver func(context.Context, Host) (Conn, error)

// Host is what a [Driver] connects to, and how.
type Host struct {
	// Config is the URL as it was read. Its Runtime holds the settings for the start-up message.
	Config pq.Config

	// Dial opens the socket, which then gets its deadlines.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Notice must hear of each of the server's notices and warnings.
	Notice func(code, file, routine string)

	// Shared is set if a pooler is in between. No statement may then be prepared under a name.
	Shared bool
}

// DSN returns Config as libpq's keywords and values, without its Runtime.
func (h Host) DSN() string {
	c := h.Config
	host := c.Host
	if c.Hostaddr.IsValid() && c.SSLMode != pq.SSLModeVerifyFull {
		host = c.Hostaddr.String()
	}
	quote := strings.NewReplacer(`\`, `\\`, `'`, `\'`)
	var dsn strings.Builder
	for _, option := range [][2]string{
		{"host", host}, {"port", fmt.Sprint(c.Port)}, {"dbname", c.Database},
		{"user", c.User}, {"password", c.Password}, {"passfile", c.Passfile},
		{"sslmode", string(c.SSLMode)}, {"sslnegotiation", string(c.SSLNegotiation)},
		{"sslcert", c.SSLCert}, {"sslkey", c.SSLKey}, {"sslrootcert", c.SSLRootCert},
		{"options", c.Options}, {"application_name", c.ApplicationName},
		{"target_session_attrs", string(c.TargetSessionAttrs)},
		{"connect_timeout", fmt.Sprint(int(c.ConnectTimeout.Seconds()))},
	} {
		if option[1] != "" {
			fmt.Fprintf(&dsn, "%s='%s' ", option[0], quote.Replace(option[1]))
		}
	}
	return dsn.String()
}

// Conn is a driver's connection. If it has the method IsValid, that is asked too.
type Conn interface {
	driver.Conn
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker

	// BeginWith starts a transaction with a text that holds BEGIN, and perhaps settings after it.
	BeginWith(ctx context.Context, text string) (driver.Tx, error)

	// Raw returns the connection as the driver's own package knows it.
	Raw() driver.Conn
}

// Open returns a pool. It does not connect.
func Open(url string, o Options, d Driver) (*sql.DB, error) {
	address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	o.Size = cmp.Or(o.Size, 28)
	o.Timeout = cmp.Or(o.Timeout, postgres.DefaultTimeout)
	if o.Password == nil && address.passwordFile != "" {
		o.Password = address.readPassword
	}
	c := &connector{address: address, options: o, open: d}
	if address.pooler || o.Pooler {
		c.route.Store(throughPooler)
	}

	db := sql.OpenDB(c)
	db.SetMaxOpenConns(o.Size)
	db.SetMaxIdleConns(o.Size)
	db.SetConnMaxIdleTime(time.Minute)
	return db, nil
}
