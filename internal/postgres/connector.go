package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"maps"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/lib/pq"
)

// connector opens one pool's connections.
type connector struct {
	address
	primary   bool
	migrating bool
	timeout   time.Duration
	timeouts  settings

	// fussy is set once a pooler has refused the settings of a start-up message.
	fussy atomic.Bool

	// citus is set if the server that took the last connection has loaded Citus.
	citus     atomic.Bool
	lastAwait await

	// first is the host that took the last connection. It is tried first, so that
	// a dead host costs its timeout once after a failover, and not each time.
	first atomic.Int64

	// era grows when a connection proves silent or read-only, or its statements
	// stale. Older connections are then dropped together, not found out one by one.
	era atomic.Int64
}

func (c *connector) Driver() driver.Driver { return ownDriver{connector: c} }

func (c *connector) Connect(ctx context.Context) (driver.Conn, error) { return c.connectAny(ctx) }

// connectAny connects to the first host that will do.
func (c *connector) connectAny(ctx context.Context) (*conn, error) {
	var failures connectError
	first := int(c.first.Load())
	for i := range c.hosts {
		host := (first + i) % len(c.hosts)
		opened, err := c.connect(ctx, c.hosts[host].Clone())
		if err != nil && strings.Contains(err.Error(), "unsupported startup parameter") {
			c.fussy.Store(true)
			opened, err = c.connect(ctx, c.hosts[host].Clone())
		}
		if err == nil {
			c.first.Store(int64(host))
			return opened, nil
		}
		failures = append(failures, c.explain(err))
	}
	return nil, failures
}

func (c *connector) connect(ctx context.Context, cfg pq.Config) (*conn, error) {
	if !c.fussy.Load() { // A RESET comes back to what the start-up message said.
		maps.Copy(cfg.Runtime, c.settings)
		if !c.pooler {
			maps.Copy(cfg.Runtime, c.timeouts)
		}
	}
	inner, err := pq.NewConnectorConfig(cfg)
	if err != nil {
		return nil, err
	}
	d := &dialer{}
	inner.Dialer(d)
	opened, err := inner.Connect(ctx)
	if err != nil {
		return nil, err
	}
	d.connected = true

	cn := &conn{
		pqConn: opened.(pqConn), pool: c, socket: d.socket,
		pipeline: insertPipeline(opened.(pqConn)), serverInTx: transactionStatus(opened.(pqConn)),
		era: c.era.Load(), timeout: c.timeout, limit: c.timeout + serverGrace, prepared: map[string]pqStmt{},
	}
	pq.SetNoticeHandler(opened, cn.hear)
	if err := c.setUp(ctx, cn); err != nil {
		cn.Close()
		return nil, err
	}
	return cn, nil
}

// session is what a new connection finds. Its defaults are those of the server, the role and the
// start-up message, whatever another client of a pooler has set since.
type session struct {
	pid               int64
	readOnly          bool
	hasTables         bool
	searchPath        string
	synchronousCommit string
	citus             bool
}

func inspect(ctx context.Context, cn *conn, first string) (session, error) {
	rows, err := cn.pqConn.QueryContext(ctx, first+`
		SELECT pg_backend_pid(), 'on' IN (current_setting('transaction_read_only'), current_setting('default_transaction_read_only')),
			to_regclass('processed_messages') IS NOT NULL, path.reset_val, sync.reset_val,
			current_setting('citus.version', true) IS NOT NULL
		FROM pg_settings path, pg_settings sync WHERE path.name = 'search_path' AND sync.name = 'synchronous_commit'`, nil)
	if err != nil {
		return session{}, err
	}
	defer rows.Close()
	row := make([]driver.Value, 6)
	if err := rows.Next(row); err != nil {
		return session{}, err
	}
	return session{row[0].(int64), row[1].(bool), row[2].(bool), row[3].(string), row[4].(string), row[5].(bool)}, nil
}

// setUp finds out whether the session is shared, and sees to it that the settings hold, though
// some hosts drop those of the start-up message. Then it checks that the session is the one that was asked for.
func (c *connector) setUp(ctx context.Context, cn *conn) error {
	cn.allow(ctx, promptly)
	found, err := inspect(ctx, cn, "")
	if err != nil {
		return err
	}
	cn.shared = c.pooler || found.pid != greetedBy(cn.pqConn)

	wanted := maps.Clone(c.timeouts)
	wanted["search_path"] = cmp.Or(c.settings["search_path"], found.searchPath)
	wanted["synchronous_commit"] = cmp.Or(c.settings["synchronous_commit"], durable(found.synchronousCommit))
	if cn.citus = found.citus; cn.citus {
		maps.Copy(wanted, citusSettings)
	}
	c.citus.Store(cn.citus)
	cn.settings = maps.Clone(c.settings)
	maps.Copy(cn.settings, wanted)
	cn.planSetLocal()
	apply := script(wanted.statements("SET"))
	if cn.shared {
		apply = cn.setLocalInText()
		cn.ownSchema = schemaList(wanted["search_path"]) != schemaList(found.searchPath)
	}
	ready, err := inspect(ctx, cn, apply)
	switch {
	case err != nil:
		return err
	case c.primary && ready.readOnly:
		return ErrReadOnly
	case found.hasTables && !ready.hasTables && c.settings["search_path"] == "":
		return optionError{errors.New("the service's tables are in a schema that only the pooler's session has chosen; " +
			"add search_path=NAME to the URL")}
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
	switch {
	case strings.Contains(text, "session is read-only"), strings.Contains(text, "is in hot standby mode"):
		return ErrReadOnly // The driver says these when the URL has target_session_attrs.
	case strings.Contains(text, "unsupported startup parameter"), pq.As(err, "42704") != nil:
		return optionError{fmt.Errorf("%w; remove that option from the URL", err)}
	case c.channelBinding && (strings.Contains(text, "x509") || errors.Is(err, pq.ErrSSLNotSupported)):
		return optionError{fmt.Errorf("%w; the driver has no channel binding, so channel_binding=require is met by "+
			"verifying the server's certificate: add sslrootcert=/path/to/ca.pem, or remove the option", err)}
	case errors.Is(err, pq.ErrSSLNotSupported):
		return optionError{fmt.Errorf("%w; turn TLS on there, or add sslmode=disable to the URL if the network is private", err)}
	}
	return err
}

// dialer remembers one connection's socket. Later dials are cancel requests.
type dialer struct {
	socket    net.Conn
	connected bool
}

func (d *dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialTimeout(network, address, promptly)
}

func (d *dialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	socket, err := net.DialTimeout(network, address, timeout)
	if err == nil && d.connected {
		time.AfterFunc(cancelGrace, func() { socket.Close() })
	} else if err == nil {
		d.socket = socket
	}
	return socket, err
}
