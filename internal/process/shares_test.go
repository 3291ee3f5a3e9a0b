package process_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/internal/testenv"
)

func TestAnOverloadedAPIStarvesNoOne(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	stuck, release := context.WithCancel(t.Context())
	f.extra.Routes = []handlers.Route{
		handlers.Post("/stuck", func(context.Context, *handlers.Tx, *http.Request, Counted) (bool, error) {
			<-stuck.Done()
			return true, nil
		}),
	}
	f.settings.HandlerTimeout = 2 * testenv.Patience
	r := f.start()
	const clients = 100
	answers := make(chan string, clients)
	var running sync.WaitGroup
	defer running.Wait()
	defer release()
	for n := range clients {
		running.Go(func() {
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.api+"/stuck", strings.NewReader(`{"key":"k"}`))
			request.Header.Set("Idempotency-Key", fmt.Sprint(n))
			if response, err := http.DefaultClient.Do(request); assert.NoError(t, err) {
				defer response.Body.Close()
				answers <- fmt.Sprint(response.StatusCode, " ", response.Header.Get("Retry-After"))
			}
		})
	}
	for range clients - f.settings.DatabasePool/3 {
		require.Equal(t, "503 1", testenv.Receive(t, answers))
	}
	f.send(100)
	f.awaitOnceInOrder()
	awaitPage(t, r.admin+"/metrics", `_dependency_up{dependency="database"} 1`)
}

func TestThirtyTopicsAreRelayedThroughTheDatabase(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.before = func(_ context.Context, tx *handlers.Tx, e Counted) (err error) {
		for n := range 30 {
			err = errors.Join(err, tx.Emit(fmt.Sprint("topic", n), "", e))
		}
		return err
	}
	f.start()
	f.send(1)
	f.awaitOnce()
	assert.Equal(t, 32, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_broker_messages`))
}

func TestAWaitingMessageIsToldAndDoesNotStopVacuum(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.DatabaseURL += "&application_name=" + f.settings.ServiceName
	f.fail.Store(new(handlers.Outage(errors.New("the provider answers 503"))))

	// A message that waits for long is stored and acked, so this keeps it on the broker until it has been looked at.
	held, release := context.WithCancel(t.Context())
	f.options.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			<-held.Done()
			return next(msg)
		}
	}}
	r := f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, true, `
		SELECT EXISTS (SELECT FROM millrace_broker_offsets JOIN millrace_broker_messages USING (topic)
		               WHERE holder IS NOT NULL AND published_at < now() - interval '3 seconds')
		   AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = $1 AND xact_start < now() - interval '2 seconds')`,
		f.settings.ServiceName)
	release()
	r.awaitStatus(t, hasProblem("the provider answers 503"))

	f.fail.Store(nil)
	f.awaitOnce()
	r.awaitStatus(t, isDrained)
}

func TestAConsumerThatNoReplicaRunsHasAProblem(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.Consumers = []string{"second"}
	f.start().awaitStatus(t, hasProblem("no replica is running"))
}

func TestTheSQLBackendMendsItsOffsets(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.start()
	for _, damage := range []string{`DELETE FROM millrace_broker_offsets`, `UPDATE millrace_broker_offsets SET position = 1000`, `DELETE FROM millrace_broker_topics`} {
		f.send(10)
		f.awaitOnce()
		testenv.Exec(t, f.db, damage)
	}
	f.send(10)
	f.awaitOnceInOrder()
}

// PostgreSQL keeps one plan for all consumers, and makes it for the one that has the rows.
func TestAConsumerDoesNotReadAnothersDeadLetters(t *testing.T) {
	t.Parallel()
	_, db := testenv.Database(t, store.Schema)
	testenv.Exec(t, db, `
		INSERT INTO millrace_dead_letters (consumer, reason) SELECT 'broken', 'a bug' FROM generate_series(1, 2000);
		INSERT INTO millrace_discarded_letters SELECT consumer, digest, id, message_id, names, reason FROM millrace_dead_letters;
		ANALYZE millrace_dead_letters, millrace_discarded_letters`)
	db.SetMaxOpenConns(1) // Its counts of rows read are then complete when it asks.
	testenv.Exec(t, db, `SET plan_cache_mode = force_generic_plan`)
	rowsRead := func() int {
		testenv.Exec(t, db, `SELECT pg_stat_force_next_flush()`)
		return testenv.Value[int](t, db, `SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE schemaname = current_schema()`)
	}

	before := rowsRead()
	view, err := waiting.Look(t.Context(), postgres.New(db), "healthy", []string{"k"}, [][]byte{{1}})
	require.NoError(t, err)
	assert.False(t, view.HasLetters)
	assert.Equal(t, before, rowsRead())
}
