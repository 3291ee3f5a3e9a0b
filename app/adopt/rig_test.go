package adopt_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/check"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/all"
	"example.com/millrace/pubsub/event"
)

type (
	OrderPlaced    struct{ OrderID string }
	OrderCancelled struct{ OrderID string }
)

func (OrderPlaced) Validate() error    { return nil }
func (OrderCancelled) Validate() error { return nil }

func place(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO effects VALUES ($1)`, e.OrderID)
	return err
}

func cancel(ctx context.Context, tx *handlers.Tx, e OrderCancelled) error {
	return place(ctx, tx, OrderPlaced{"-" + e.OrderID})
}

var charge = handlers.Plain("charge", "orders", place)

// rig is one environment, through several builds of its service.
type rig struct {
	t           *testing.T
	db          *sql.DB
	url, prefix string
}

func newRig(t *testing.T, url string) rig {
	_, db := testenv.Database(t)
	testenv.Exec(t, db, `CREATE TABLE effects (id text)`)
	r := rig{t, db, url, testenv.Name() + "."}
	require.NoError(t, r.build(module()).Migrate(t.Context()))
	return r
}

func module(consumers ...handlers.Consumer) handlers.Module {
	return handlers.Module{Name: "billing", Consumers: consumers}
}

func (r rig) config(modules ...handlers.Module) service.Config {
	log := slog.New(slog.NewTextHandler(r.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	return service.Config{Name: "billing", Modules: modules, DB: r.db, BrokerURL: r.url, TopicPrefix: r.prefix, Log: log}
}

func (r rig) build(modules ...handlers.Module) *service.Service {
	svc, err := service.New(r.config(modules...))
	require.NoError(r.t, err)
	r.t.Cleanup(svc.Close)
	return svc
}

func (r rig) run(modules ...handlers.Module) (svc *service.Service, stop func()) {
	svc = r.build(modules...)
	ctx, end := context.WithCancel(r.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- svc.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		end()
		assert.NoError(r.t, testenv.Receive(r.t, ended))
	})
	r.t.Cleanup(stop)
	return svc, stop
}

// check returns what the check command prints.
func (r rig) check(modules ...handlers.Module) (string, error) {
	var out strings.Builder
	err := check.Run(r.t.Context(), r.build(modules...), &out)
	return out.String(), err
}

// body is that of an order's event. With a minus before the order's id, it is the cancellation.
func body(id string) []byte {
	eventType := "OrderPlaced"
	orderID, cancelled := strings.CutPrefix(id, "-")
	if cancelled {
		eventType = "OrderCancelled"
	}
	return fmt.Appendf(nil, `{"eventId":"e%s","type":%q,"OrderID":%q}`, id, eventType, orderID)
}

// publish gives all one key, so the last is handled last.
func (r rig) publish(ids ...string) {
	broker := r.build(module()).Parts().Brokers[0]
	for _, id := range ids {
		msg := message.NewMessage(id, body(id))
		msg.Metadata[event.Key] = "key"
		require.NoError(r.t, broker.Publish("orders", msg))
	}
}

// awaitEffects waits until the consumer has nothing left, and has had these.
func (r rig) awaitEffects(svc *service.Service, want string) {
	r.t.Helper()
	const effects = `SELECT coalesce(string_agg(id, ' ' ORDER BY id COLLATE "C"), '') FROM effects`
	testenv.AwaitValue(r.t, r.db, true, `SELECT count(*) >= $1 FROM effects`, len(strings.Fields(want)))
	testenv.Await(r.t, func() error {
		c := svc.Parts().Consumers[0]
		backlog, err := svc.Parts().Brokers[0].Backlog(r.t.Context(), c.Topic, svc.Group(c))
		if err == nil && backlog > 0 {
			return fmt.Errorf("the backlog is %d", backlog)
		}
		return err
	})
	require.Equal(r.t, want, testenv.Value[string](r.t, r.db, effects))
}

func (r rig) awaitProblem(svc *service.Service, text string) {
	r.t.Helper()
	testenv.Await(r.t, func() error {
		if problem := fmt.Sprint(svc.Parts().Runtime.Health.Of("charge").Err); !strings.Contains(problem, text) {
			return fmt.Errorf("the problem is %s", problem)
		}
		return nil
	})
}
