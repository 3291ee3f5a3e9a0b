package process_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func TestNoReplicaPrunesForAConsumerThatIsStalledOrStopped(t *testing.T) {
	t.Parallel()
	for _, trouble := range []string{"stalled", "stopped"} {
		t.Run(trouble, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://")
			var down atomic.Bool
			f.before = func(context.Context, *handlers.Tx, Counted) error {
				if down.Load() {
					return handlers.Outage(errors.New("the bank is away"))
				}
				return nil
			}
			date := time.Now().Add(-time.Hour).Format(time.RFC3339)
			send := func() {
				body := fmt.Appendf(nil, `{"type":"Counted","occurredAt":%q,"key":"k","n":%d}`, date, f.sent)
				require.NoError(t, f.broker.Publish("in", message.NewMessage(fmt.Sprint(f.sent), body)))
				f.sent++
			}
			f.settings.Consumers = []string{"first"}
			own := f.start()
			send()
			f.awaitProgress(1)
			down.Store(true)
			if trouble == "stopped" {
				own.stop()
			}
			for range 50 {
				send()
			}
			if trouble == "stalled" {
				testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT FROM millrace_consumer_replicas WHERE problem <> '')`)
			}

			// The other replica's own marker is the later one, so it goes only once both are old enough.
			f.settings.Consumers, f.settings.Retention = []string{"second"}, time.Second
			f.start()
			const markersOf = `SELECT count(*) FROM processed_messages WHERE consumer = $1`
			testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM log WHERE consumer = 'second'`)
			testenv.AwaitValue(t, f.db, 0, markersOf, "second")
			require.Equal(t, 1, testenv.Value[int](t, f.db, markersOf, "first"))

			down.Store(false)
			if trouble == "stopped" {
				f.settings.Consumers = []string{"first"}
				f.start()
			}
			f.awaitOnce()
			testenv.AwaitValue(t, f.db, 0, markersOf, "first")
			assert.Zero(t, f.count("millrace_dead_letters"))
		})
	}
}
