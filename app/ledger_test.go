package app_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

// Entered is the nth event of its key. Does says what it does to the process.
type Entered struct {
	Key  string `json:"key"`
	N    int    `json:"n"`
	Does string `json:"does"`
}

func (e Entered) Validate() error {
	if how, here := strings.CutSuffix(e.Does, " in Validate"); here {
		misbehave(how)
	}
	return nil
}

// ledgerModule logs each event, duplicates too. A row in obstacles makes a key's events wait, or parks them.
func ledgerModule() handlers.Module {
	options := handlers.Options{HoldKey: os.Getenv("TEST_HOLD_KEY") != ""}
	var ordering []handlers.Option[Entered]
	if os.Getenv("TEST_ORDERED_BY") != "" {
		ordering = append(ordering, handlers.OrderedBy(func(e Entered) string { return e.Key }))
	}
	return handlers.Module{
		Name: "ledger",
		Migrations: fstest.MapFS{"migrations/001_ledger.sql": {Data: []byte(`-- +goose Up
			CREATE TABLE ledger (id bigserial, key text, n int);
			CREATE TABLE obstacles (key text PRIMARY KEY, kind text);`)}},
		Consumers: []handlers.Consumer{handlers.Plain("enter", "entries", enter, ordering...).With(options)},
	}
}

func enter(ctx context.Context, tx *handlers.Tx, e Entered) error {
	var obstacle string
	err := tx.QueryRowContext(ctx, `
		WITH entered AS (INSERT INTO ledger (key, n) VALUES ($1, $2))
		SELECT coalesce((SELECT kind FROM obstacles WHERE key = $1), '')`, e.Key, e.N).Scan(&obstacle)
	switch obstacle {
	case "wait":
		return handlers.RetryAfter(1100*time.Millisecond, errors.New("not yet"))
	case "wait long":
		return handlers.RetryAfter(time.Hour, errors.New("not for a while"))
	case "park":
		return handlers.Permanent(errors.New("a bug"))
	case "hang":
		_, err = tx.ExecContext(ctx, `SELECT pg_sleep(2)`)
		<-ctx.Done()
	}
	misbehave(e.Does)
	return err
}

func misbehave(how string) {
	switch how {
	case "panic":
		go panic("in another goroutine")
		select {}
	case "recurse":
		debug.SetMaxStack(16 << 20)
		misbehave(how)
	case "allocate": // It ends as the kernel would end it, with no word.
		var kept [][]byte
		for len(kept) < 400 {
			kept = append(kept, bytes.Repeat([]byte{1}, 1<<20))
			time.Sleep(time.Millisecond)
		}
		self, _ := os.FindProcess(os.Getpid())
		_ = self.Kill()
		select {}
	case "exit":
		os.Exit(3)
	}
}

// ledger is the module's program, with what has been sent to it.
type ledger struct {
	shell
	db   *sql.DB
	sent map[string]int
	url  string
}

func newLedger(t *testing.T, brokerURL string) *ledger {
	s, db := newShell(t, brokerURL)
	l := &ledger{s.with("TEST_MODULE=ledger", "TMPDIR="+t.TempDir()), db, map[string]int{}, brokerURL}
	l.run("", "migrate")
	return l
}

// replica keeps its place in a Kafka group, so that it takes over from its dead self at once.
func (l *ledger) replica(name string) shell {
	if !strings.HasPrefix(l.url, "kafka") {
		return l.shell
	}
	separator := "?"
	if strings.Contains(l.url, separator) {
		separator = "&"
	}
	return l.with("BROKER_URL=" + l.url + separator + "instance_id=" + name)
}

// next returns the line of a key's next event.
func (l *ledger) next(key string) string {
	n := l.sent[key]
	l.sent[key]++
	return fmt.Sprintf(`{"eventId":"%s/%d","type":"Entered","key":%[1]q,"n":%[2]d}`+"\n", key, n)
}

func (l *ledger) send(lines ...string) {
	l.run(strings.Join(lines, ""), "publish", "entries", "--key-field", "key")
}

func (l *ledger) obstruct(key, kind string) {
	testenv.Exec(l.t, l.db, `INSERT INTO obstacles VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET kind = $2`, key, kind)
}

func (l *ledger) awaitOnceInOrder() {
	l.t.Helper()
	total := 0
	for _, n := range l.sent {
		total += n
	}
	testenv.AwaitValue(l.t, l.db, total, `SELECT count(DISTINCT (key, n)) FROM ledger`)
	testenv.AwaitValue(l.t, l.db, 0, `SELECT (SELECT count(*) FROM millrace_waiting_keys) + (SELECT count(*) FROM millrace_waiting_messages)`)
	assert.Empty(l.t, testenv.Value[string](l.t, l.db, `
		SELECT coalesce(min(key || '/' || n), '')
		FROM (SELECT key, n, row_number() OVER (PARTITION BY key ORDER BY id) - 1 AS place FROM ledger) entries
		WHERE n <> place`), "an event is doubled or out of order")
}
