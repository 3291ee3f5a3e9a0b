// Package postgres opens connection pools that survive outages, tells an outage
// from a mistake, and applies migrations.
package postgres

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/lib/pq"
)

// Options shape a pool.
type Options struct {
	// Size is the most connections that the pool opens. Default 4.
	Size int

	// Timeout is the longest that a caller spends in one transaction. Default
	// 10 s. The server ends a statement, or an idle transaction, 5 s after
	// that, which frees the locks of a frozen process.
	Timeout time.Duration

	// Pooler keeps no state in the session, for PgBouncer in transaction mode.
	// Statements are planned each time, and the timeouts are set in each
	// transaction. A []byte argument is then sent as binary: pass JSON as a string.
	Pooler bool
}

// Open returns a pool. It does not connect.
func Open(url string, o Options) (*sql.DB, error) {
	cfg, err := pq.NewConfig(url)
	// The driver's error can quote the password, and so can the address of a
	// URL that was split at a "/" inside the password.
	if err != nil || url == "" || strings.Contains(cfg.Database, "@") {
		return nil, errors.New("not a PostgreSQL URL; write it like postgres://user:password@localhost:5432/db, with special characters percent-encoded")
	}
	cfg.SSLMode = cmp.Or(cfg.SSLMode, pq.SSLModePrefer) // as psql does
	cfg.ConnectTimeout = cmp.Or(cfg.ConnectTimeout, promptly)
	cfg.BinaryParameters = o.Pooler

	timeout := cmp.Or(o.Timeout, 10*time.Second)
	c := &connector{cfg: cfg, pooler: o.Pooler, limit: timeout + 5*time.Second}
	if c.cfg.Runtime == nil {
		c.cfg.Runtime = map[string]string{}
	}
	for name, d := range map[string]time.Duration{
		"statement_timeout":                   c.limit,
		"idle_in_transaction_session_timeout": c.limit,
		// Below the caller's timeout, so that a lock wait is never taken for a slow handler.
		"lock_timeout": min(timeout/2, 5*time.Second),
	} {
		ms := strconv.FormatInt(max(d.Milliseconds(), 1), 10)
		if o.Pooler {
			c.setLocal += fmt.Sprintf("SET LOCAL %s = %s;", name, ms)
		} else {
			c.cfg.Runtime[name] = ms
		}
	}

	db := sql.OpenDB(c)
	db.SetMaxOpenConns(cmp.Or(o.Size, 4))
	db.SetMaxIdleConns(cmp.Or(o.Size, 4))
	db.SetConnMaxIdleTime(time.Minute)
	return db, nil
}
