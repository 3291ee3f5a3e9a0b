package pubsub_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/sqlbroker"
	"example.com/millrace/pubsub/subscriber"
)

func TestRetireRemovesOneGroupsPlaceAndNothingElse(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		testenv.Slow(t)
		ctx := t.Context()
		_, db := testenv.Database(t, store.Schema, sqlbroker.Schema)
		broker, err := pubsub.Open(pubsub.Config{URL: url, TopicPrefix: testenv.Name() + ".", DB: db, Log: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		t.Cleanup(func() { broker.Close() })
		old, kept := testenv.Name(), testenv.Name()
		t.Cleanup(func() { _ = manage.Of(broker).Delete(context.Background(), "t", old, kept) })
		require.NoError(t, broker.Declare(ctx, "t", old))
		require.NoError(t, broker.Declare(ctx, "t", kept))
		require.NoError(t, broker.Publish("t", keyed("1", "k")))
		const remembered = `
			SELECT EXISTS (SELECT FROM millrace_broker_offsets WHERE consumer_group LIKE '%' || $1)
			    OR EXISTS (SELECT FROM millrace_broker_positions WHERE consumer_group LIKE '%' || $1)
			    OR EXISTS (SELECT FROM millrace_broker_queues WHERE queue LIKE '%' || $1)`

		retire := func(group string) error {
			_, err := manage.Of(broker).Retire(ctx, "t", group)
			return err
		}
		sub := subscriber.New(broker, old)
		defer sub.Close()
		messages, err := sub.Subscribe(ctx, "t")
		require.NoError(t, err)
		first := testenv.Receive(t, messages)
		require.ErrorIs(t, retire(old), backend.ErrInUse, "while it is busy")
		first.Ack()
		testenv.Await(t, func() error {
			if backlog, err := broker.Backlog(ctx, "t", old); err != nil || backlog > 0 {
				return errors.Join(fmt.Errorf("the backlog is %d", backlog), err)
			}
			return nil
		})
		testenv.AwaitValue(t, db, true, remembered, old)
		require.ErrorIs(t, retire(old), backend.ErrInUse, "while it is idle")

		require.NoError(t, sub.Close())
		testenv.Await(t, func() error { return retire(old) })
		require.NoError(t, retire(old), "when it is gone already")
		assert.False(t, testenv.Value[bool](t, db, remembered, old))
		backlog, err := broker.Backlog(ctx, "t", old)
		if url[0] == 'a' {
			assert.ErrorContains(t, err, "NOT_FOUND")
		} else {
			assert.EqualValues(t, 1, backlog, "a group of that name starts again from the oldest message")
		}
		backlog, err = broker.Backlog(ctx, "t", kept)
		require.NoError(t, err)
		assert.EqualValues(t, 1, backlog)

		if url[0] == 'a' {
			broker.Bind(kept, backend.Binding{Queue: kept, Keys: []string{"#"}})
			require.NoError(t, retire(kept))
			_, err = broker.Backlog(ctx, "t", kept)
			assert.NoError(t, err, "a queue that a Binding names stays")
		}
	})
}
