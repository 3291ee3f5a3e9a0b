package connect

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql/driver"
	"errors"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// connector opens one pool's connections. It is also their driver, as package sql sees it.
type connector struct {
	address
	options Options
	open    Driver

	// route is the best one that has worked.
	route atomic.Int64

	// first is the host that took the last connection. It is tried first, so that
	// a dead host costs its timeout once after a failover, and not each time.
	first atomic.Int64

	// era grows when a connection proves lost, silent or read-only. Older
	// connections are then dropped together, not found out one by one.
	era atomic.Int64
}

var _ postgres.OwnDriver = (*connector)(nil)

func (c *connector) OpenedByMillrace()                {}
func (c *connector) Driver() driver.Driver            { return c }
func (c *connector) Open(string) (driver.Conn, error) { return c.Connect(context.Background()) }

// Connect connects to the first host that will do.
func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	var failures postgres.ConnectError
	first := int(c.first.Load())
	for i := range c.hosts {
		host := (first + i) % len(c.hosts)
		opened, err := c.connectTo(ctx, c.hosts[host])
		if err == nil {
			c.first.Store(int64(host))
			return opened, nil
		}
		failures = append(failures, c.explain(err))
	}
	return nil, failures
}

// A session is known to be ours alone if it was started by our own start-up message. So that holds a setting with a
// random value. A pooler starts its sessions itself, and refuses the setting or drops it. So do some hosts and proxies
// that pool nothing. They are taken for poolers too, which costs speed and nothing else.
const tokenSetting = "millrace.connection"

var errNotOurSession = errors.New("the session did not get the start-up message")

// These are the routes to a server, in the order in which they are tried.
const (
	direct              = iota
	throughPooler       // The start-up message has the URL's settings, in case they are kept.
	throughStrictPooler // It has none.
)

func (c *connector) connectTo(ctx context.Context, host pq.Config) (*conn, error) {
	for route := c.route.Load(); ; route++ {
		opened, err := c.connect(ctx, host, route)
		if err == nil {
			c.route.Store(route)
		}
		if route == throughStrictPooler || !errors.Is(err, errNotOurSession) && !mayRefuseSettings(err) {
			return opened, err
		}
	}
}

// mayRefuseSettings goes by what else an error could mean, since each proxy has its own words and code for that.
// PostgreSQL itself names the routine that failed.
func mayRefuseSettings(err error) bool {
	server := postgres.ServerErrorOf(err)
	isBusy := slices.Contains([]string{"53", "57"}, server.Class())
	isLogin := server.Routine != "" && slices.Contains([]string{"28", "3D"}, server.Class())
	return server.Code != "" && !isBusy && !isLogin
}

func (c *connector) connect(ctx context.Context, config pq.Config, route int64) (_ *conn, err error) {
	config.Runtime = map[string]string{}
	if route != throughStrictPooler { // A RESET comes back to what the start-up message said.
		maps.Copy(config.Runtime, c.settings)
	}
	shared := route != direct
	if !shared {
		config.Runtime[tokenSetting] = rand.Text()
	}
	if c.options.Password != nil {
		if config.Password, err = c.options.Password(ctx); err != nil {
			return nil, fmt.Errorf("get the database's password: %w", err)
		}
	}
	cn := &conn{pool: c, era: c.era.Load(), shared: shared}
	d := &dialer{}
	cn.driver, err = c.open(ctx, Host{Config: config, Dial: d.dial, Notice: cn.hear, Shared: shared})
	if err != nil {
		return nil, err
	}
	cn.socket = d.socket
	d.connected.Store(true)

	if err := c.setUp(ctx, cn, config.Runtime[tokenSetting]); err != nil {
		cn.Close()
		return nil, err
	}
	return cn, nil
}

// session is what a new connection finds. Its defaults are those of the server, the role and the
// start-up message, whatever another client of a pooler has set since.
type session struct {
	readOnly          bool
	hasTables         bool
	searchPath        string
	synchronousCommit string
	hidesWarnings     bool
}

func inspect(ctx context.Context, on driver.QueryerContext) (session, error) {
	rows, err := on.QueryContext(ctx, `
		SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool,
			to_regclass('processed_messages') IS NOT NULL, path.reset_val, sync.reset_val, current_setting('client_min_messages') = 'error'
		FROM pg_settings path, pg_settings sync WHERE path.name = 'search_path' AND sync.name = 'synchronous_commit'`, nil)
	if err != nil {
		return session{}, err
	}
	defer rows.Close()
	row := make([]driver.Value, 5)
	if err := rows.Next(row); err != nil {
		return session{}, err
	}
	return session{row[0].(bool), row[1].(bool), row[2].(string), row[3].(string), row[4].(bool)}, nil
}

// setUp makes the settings, or plans them for each transaction. Then it checks that the session is the one that was asked for.
func (c *connector) setUp(ctx context.Context, cn *conn, token string) error {
	ctx, cancel := context.WithTimeout(ctx, postgres.Promptly)
	defer cancel()
	cn.allow(ctx, postgres.Promptly)
	if !cn.shared {
		if err := checkToken(ctx, cn, token); err != nil {
			return err
		}
	}
	found, err := inspect(ctx, cn.driver)
	if err != nil {
		return err
	}
	wanted := maps.Clone(c.settings)
	wanted["search_path"] = cmp.Or(c.settings["search_path"], found.searchPath)
	wanted["synchronous_commit"] = cmp.Or(c.settings["synchronous_commit"], durable(found.synchronousCommit))
	if found.hidesWarnings || wanted["client_min_messages"] == "error" { // One tells of a commit that the standby lacks.
		wanted["client_min_messages"] = "warning"
	}

	ready := found
	if cn.shared {
		cn.setLocal = wanted.script("SET LOCAL")
		cn.ownSchema = schemaList(wanted["search_path"]) != schemaList(found.searchPath)
		ready, err = inspect(ctx, cn)
	} else {
		maps.DeleteFunc(wanted, func(name, value string) bool { return c.settings[name] == value })
		_, err = cn.driver.ExecContext(ctx, wanted.script("SET")+postgres.SetTimeouts("SET", c.options.Timeout), nil)
	}
	switch {
	case err != nil:
		return err
	case c.options.Primary && ready.readOnly:
		return postgres.ErrReadOnly
	case found.hasTables && !ready.hasTables && c.settings["search_path"] == "":
		return advise("the service's tables are in a schema that only the pooler's session has chosen; add search_path=NAME to the URL")
	}
	return nil
}

// checkToken reads the setting's default, because some poolers repeat a client's settings with SET.
func checkToken(ctx context.Context, cn *conn, token string) error {
	result, err := cn.driver.ExecContext(ctx,
		fmt.Sprintf(`SET LOCAL %[1]s TO DEFAULT; SELECT WHERE current_setting('%[1]s', true) = '%s'`, tokenSetting, token), nil)
	if err != nil {
		return err
	}
	if rows, _ := result.RowsAffected(); rows == 0 {
		return errNotOurSession
	}
	return nil
}

// durable raises a level of synchronous_commit at which a crash or a failover can lose a commit.
func durable(level string) string {
	if level == "off" || level == "local" {
		return "on"
	}
	return level
}

// explain names the URL's option that a server or a pooler refused, and marks a read-only host.
func (c *connector) explain(err error) error {
	text := err.Error()
	noTLS := errors.Is(err, pq.ErrSSLNotSupported) || strings.Contains(text, "server refused TLS connection")
	switch {
	case readOnlyHost.MatchString(text):
		return postgres.ErrReadOnly
	case strings.Contains(text, "unsupported startup parameter"), postgres.HasCode(err, "42704"):
		return advise("%w; remove that option from the URL", err)
	case c.channelBinding && (strings.Contains(text, "x509") || noTLS):
		return advise("%w; the driver has no channel binding, so channel_binding=require is met by "+
			"verifying the server's certificate: add sslrootcert=/path/to/ca.pem, or remove the option", err)
	case noTLS:
		return advise("%w; turn TLS on there, or add sslmode=disable to the URL if the network is private", err)
	}
	return err
}

// readOnlyHost matches what the drivers say when the URL has target_session_attrs.
var readOnlyHost = regexp.MustCompile(`session is read-only|is in (hot )?standby mode|read only connection`)

func advise(format string, args ...any) error {
	return postgres.OptionError{Err: fmt.Errorf(format, args...)}
}

// dialer remembers one connection's socket. Later dials are cancel requests.
type dialer struct {
	socket    net.Conn
	connected atomic.Bool
}

func (d *dialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err == nil && d.connected.Load() {
		time.AfterFunc(cancelGrace, func() { socket.Close() })
	} else if err == nil {
		d.socket = socket
	}
	return socket, err
}
