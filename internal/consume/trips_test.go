package consume_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"math"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

type Dated struct{}

func (Dated) Validate() error { return nil }

// counted is a consumer whose handler has one statement and emits, behind a proxy that counts round trips.
type counted struct {
	*consume.Consumer
	t     *testing.T
	db    *sql.DB
	proxy *embedded.Proxy
	sent  int
}

func newCounted(t *testing.T, o handlers.Options) *counted {
	t.Parallel()
	url, db := testenv.Database(t, modules.Schemas()...)
	proxy, err := embedded.NewProxy(url)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	pool, err := pqdb.Open(proxy.URL, pqdb.Options{Size: 4})
	require.NoError(t, err)
	t.Cleanup(func() { pool.Close() })
	onCitus := testenv.HasCitus(t, db)
	hooks := postgres.Hooks{Sharded: func() bool { return onCitus }}
	rt := &consume.Runtime{DB: postgres.New(pool, hooks), Log: slog.New(slog.DiscardHandler)}
	c := rt.Start(handlers.Plain("c", "in", func(ctx context.Context, tx *handlers.Tx, e Dated) error {
		if _, err := tx.ExecContext(ctx, `SELECT $1::int`, 1); err != nil {
			return err
		}
		return tx.Emit("out", "", e)
	}).With(o))
	t.Cleanup(c.Stop)
	return &counted{Consumer: c, t: t, db: db, proxy: proxy}
}

// trips delivers n messages at once, under one key, and returns the round trips that they took.
func (c *counted) trips(origin backend.Origin, n int) int {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		c.sent++
		msgs[i] = message.NewMessage(fmt.Sprint(c.sent), fmt.Appendf(nil, `{"type":"Dated","occurredAt":%q}`, time.Now().Format(time.RFC3339)))
		msgs[i].Metadata[event.Key] = "order.created"
	}
	before := c.proxy.Requests()
	require.NoError(c.t, c.RunFrom(c.t.Context(), origin, msgs...))
	return int(c.proxy.Requests() - before)
}

// fewestTrips leaves out those that prepare a statement or open a connection.
func (c *counted) fewestTrips(origin backend.Origin, n int) int {
	fewest := math.MaxInt
	for range 10 {
		fewest = min(fewest, c.trips(origin, n))
	}
	return fewest
}

func TestTheCoreAddsFourRoundTripsToAHandlersOwn(t *testing.T) {
	assert.Equal(t, 5, newCounted(t, handlers.Options{}).trips(backend.Origin{}, 200)/200)
}

func TestMessagesThatArriveTogetherShareOneLookAtTheirKeys(t *testing.T) {
	c := newCounted(t, handlers.Options{})
	assert.Equal(t, 1+5, c.fewestTrips(backend.Origin{}, 1))
	assert.Equal(t, 1+20*5, c.fewestTrips(backend.Origin{}, 20))
}

func TestWhatWaitsOrIsParkedOrDiscardedCostsAHealthyMessageNothing(t *testing.T) {
	for name, n := range map[string]int{"one at a time": 1, "routed": 20} {
		t.Run(name, func(t *testing.T) {
			c, origin := newCounted(t, handlers.Options{SharedTx: true}), backend.Origin{OnlyRouted: n > 1}
			before := c.fewestTrips(origin, n)
			testenv.Exec(t, c.db, `
				INSERT INTO millrace_dead_letters (consumer, reason) VALUES ('c', 'a bug');
				INSERT INTO millrace_discarded_letters VALUES ('c', 'a digest', 1, 'an id', NULL, 'a bug');
				INSERT INTO millrace_waiting_keys (consumer, key, due_at) VALUES ('c', 'another key', now() + interval '1 hour')`)
			assert.Equal(t, before, c.fewestTrips(origin, n))
		})
	}
}
