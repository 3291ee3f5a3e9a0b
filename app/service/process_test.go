package service_test

import (
	"context"
	"database/sql"
	"errors"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func TestBusinessKeysExpireOnlyWhileTheLatestBuildSaysSo(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	start := func(keyRetention, retention time.Duration) (*service.Service, func()) {
		c := config(t, db, "billing")
		c.Retention = retention
		charge := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO billing VALUES ($1)`, e.OrderID)
			return err
		}
		byOrder := handlers.KeyedBy(func(e OrderPlaced) string { return e.OrderID })
		c.Modules[0].Consumers = []handlers.Consumer{
			handlers.Plain("billing.charge", "billing.orders", charge, byOrder).With(handlers.Options{KeyRetention: keyRetention}),
		}
		svc := migrated(t, c)
		return svc, run(t, svc)
	}
	send := func(svc *service.Service, orderID string, date time.Time) {
		body := `{"eventId":"` + orderID + `","type":"OrderPlaced","orderId":"` + orderID + `","occurredAt":"` + date.Format(time.RFC3339Nano) + `"}`
		require.NoError(t, svc.Parts().Brokers[0].Publish("billing.orders", message.NewMessage("", []byte(body))))
	}
	const markers = `SELECT coalesce(string_agg(message_id, ' ' ORDER BY message_id), '') FROM processed_messages`
	awaitPruning := func() { // Consumers are pruned in the order of their names.
		testenv.Exec(t, db, `INSERT INTO processed_messages (consumer, message_id, processed_at) VALUES ('last', 'x', '2001-01-01')`)
		testenv.AwaitValue(t, db, 0, `SELECT count(*) FROM processed_messages WHERE consumer = 'last'`)
	}

	svc, stop := start(time.Second, time.Hour)
	first := time.Now()
	send(svc, "a", first)
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM billing`)
	testenv.AwaitValue(t, db, "", markers)
	stop()

	for i, keyRetention := range []time.Duration{time.Hour, 0} {
		svc, stop = start(keyRetention, time.Second)
		send(svc, []string{"b", "c"}[i], time.Now().Add(-time.Millisecond))
		testenv.AwaitValue(t, db, 2+i, `SELECT count(*) FROM billing`)
		testenv.Exec(t, db, `UPDATE processed_messages SET processed_at = now() - interval '1 minute', occurred_at = NULL`)
		awaitPruning()
		assert.Equal(t, []string{"b", "b c"}[i], testenv.Value[string](t, db, markers))
		if keyRetention == 0 {
			send(svc, "a", first)
			testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_dead_letters WHERE starts_with(reason, 'too old')`)
		}
		stop()
	}
}

func TestAnOperatorSeesWhatWasGivenUp(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	c := config(t, db, "billing")
	registry := prometheus.NewRegistry()
	c.Metrics = registry
	refuse := func(context.Context, *handlers.Tx, OrderPlaced) error {
		return handlers.Permanent(errors.New("the card is stolen"))
	}
	undo := func(context.Context, *handlers.Tx, OrderPlaced, error) error { return nil }
	c.Modules[0].Consumers = []handlers.Consumer{handlers.Plain("billing.charge", "billing.orders", refuse, handlers.OnGiveUp(undo))}
	svc := migrated(t, c)
	run(t, svc)
	emit(t, db, svc, "order", (*sql.Tx).Commit)
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_consumer_activity WHERE outcome = 'given up'`)

	op := operator.New(svc)
	found, err := op.Lookup(t.Context(), "one key")
	require.NoError(t, err)
	story := found.Story()
	assert.Equal(t, "given up", story[len(story)-1].State)
	assert.Contains(t, story[len(story)-1].Detail, "the card is stolen")

	status, err := op.Status(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, status.Consumers[0].GivenUp)
	assert.Len(t, status.GivenUp, 1)

	metrics := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(metrics, httptest.NewRequestWithContext(t.Context(), "GET", "/", nil))
	assert.Contains(t, metrics.Body.String(), `outcome="given up",service="billing"} 1`)
}

func TestAReplayGivesUpOnlyWhatOnGiveUpHasFailedFor(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	c := config(t, db, "billing")
	var mended atomic.Bool
	charge := func(context.Context, *handlers.Tx, OrderPlaced) error {
		return handlers.Outage(errors.New("the bank is closed"))
	}
	undo := func(context.Context, *handlers.Tx, OrderPlaced, error) error {
		if !mended.Load() {
			return errors.New("the undo is broken")
		}
		return nil
	}
	inASecond := handlers.Options{Retry: handlers.Retry{MaxAge: time.Second}}
	c.Modules[0].Consumers = []handlers.Consumer{handlers.Plain("billing.charge", "billing.orders", charge, handlers.OnGiveUp(undo)).With(inASecond)}
	svc := migrated(t, c)
	run(t, svc)
	emit(t, db, svc, "order", (*sql.Tx).Commit)
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	id := testenv.Value[int64](t, db, `SELECT id FROM millrace_dead_letters`)
	op := operator.New(svc)
	_, err := op.Replay(t.Context(), id, false)
	require.ErrorContains(t, err, "the undo is broken")

	mended.Store(true)
	testenv.Exec(t, db, `UPDATE millrace_dead_letters SET reason = 'another cause. ' || reason`)
	_, err = op.Replay(t.Context(), id, false)
	require.ErrorContains(t, err, "the bank is closed")

	testenv.Exec(t, db, `UPDATE millrace_dead_letters SET reason = replace(reason, 'another cause. ', '')`)
	action, err := op.Replay(t.Context(), id, false)
	require.NoError(t, err)
	assert.Equal(t, "given up", action.Result)
}
