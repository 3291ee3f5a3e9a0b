package adopt_test

import (
	"context"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/adopt"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/testenv"
)

// These tests do not run in parallel, since each waits for all of the database's transactions.

var byOrder = handlers.KeyedBy(func(e OrderPlaced) string { return e.OrderID })

func adoption(t *testing.T, rows ...adopt.Rows) handlers.Module {
	m, err := adopt.Module(rows...)
	require.NoError(t, err)
	return m
}

func TestWhatOlderCodeHasWrittenIsNotAppliedAgain(t *testing.T) {
	const placed, cancelled = `SELECT id FROM effects WHERE id !~ '^-';`, `SELECT substr(id, 2) FROM effects WHERE id ~ '^-' -- the rest`
	keyed := handlers.Plain("charge", "orders", place, byOrder).With(handlers.Options{Ignore: []string{"OrderCancelled"}})
	group := handlers.Group("charge", "orders",
		handlers.On(place, byOrder), handlers.On(cancel, handlers.KeyedBy(func(e OrderCancelled) string { return e.OrderID })))
	mixed := handlers.Group("accept", "orders", handlers.On(place, byOrder), handlers.On(cancel)).With(handlers.Options{RenamedFrom: "charge"})
	for name, c := range map[string]struct {
		consumer handlers.Consumer
		rows     []adopt.Rows
		want     string
	}{
		"keyed": {keyed, []adopt.Rows{adopt.Keys[OrderPlaced](keyed, placed)}, "-2 1 2 3"},
		"group": {group, []adopt.Rows{adopt.Keys[OrderPlaced](group, placed), adopt.Keys[OrderCancelled](group, cancelled)}, "-1 -2 1 2 3"},
		"mixed": {mixed, []adopt.Rows{adopt.Keys[OrderPlaced](mixed, placed), adopt.EventIDs(mixed, `SELECT 'e-2'`)}, "-1 -2 1 2 3"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "sql://")
			r.publish("1", "2", "-1", "-2", "3")
			testenv.Exec(t, r.db, `INSERT INTO effects VALUES ('1'), ('2'), ('-2')`)
			svc, _ := r.run(module(c.consumer), adoption(t, c.rows...))
			r.awaitEffects(svc, c.want)
		})
	}
}

func TestAHandlerThatHasMovedIntoAGroupGetsMarkersUnderTheKeysThatItHad(t *testing.T) {
	r := newRig(t, "sql://")
	r.publish("1")
	svc, stop := r.run(module(handlers.Plain("charge", "orders", place, byOrder)))
	r.awaitEffects(svc, "1")
	stop()

	r.publish("2", "3")
	testenv.Exec(t, r.db, `INSERT INTO effects VALUES ('2')`)
	group := handlers.Group("charge", "orders", handlers.On(place, byOrder))
	svc, _ = r.run(module(group), adoption(t, adopt.Keys[OrderPlaced](group, `TABLE effects`)))
	r.awaitEffects(svc, "1 2 3")
}

func TestManyMarkersAreMadeAgainAndAgainAndOutlastPruning(t *testing.T) {
	r := newRig(t, "sql://")
	old := adoption(t, adopt.EventIDs(charge, `SELECT 'e' || n / 2 FROM generate_series(2, 24001) n UNION ALL SELECT 'e' || repeat('x', 4000)`))
	r.publish("1", "12000", "a")
	svc, stop := r.run(module(charge), old)
	r.awaitEffects(svc, "a")
	stop()
	svc, stop = r.run(module(charge), old)
	r.publish("b")
	r.awaitEffects(svc, "a b")
	stop()

	pruned, err := idempotency.Prune(t.Context(), r.db, -time.Hour)
	require.NoError(t, err)
	assert.EqualValues(t, 2, pruned)
	assert.Equal(t, 12001, testenv.Value[int](t, r.db, `SELECT count(*) FROM processed_messages`))
}

func TestTheOlderCodesLastWriteCountsThoughItCommitsLate(t *testing.T) {
	r := newRig(t, "sql://")
	r.publish("1", "2")
	late, err := r.db.BeginTx(context.WithoutCancel(t.Context()), nil)
	require.NoError(t, err)
	defer late.Rollback()
	svc, _ := r.run(module(charge), adoption(t, adopt.EventIDs(charge, `SELECT 'e' || id FROM effects`)))

	// Behind a pooler the module's query shows only for a moment, so the server itself watches for it.
	patient, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	_, err = late.ExecContext(patient, `DO $$ BEGIN
		WHILE NOT EXISTS (TABLE effects) AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE query ~ 'array_agg\(virtualxid') LOOP
			PERFORM pg_sleep(0.001), pg_stat_clear_snapshot();
		END LOOP;
	END $$`)
	require.NoError(t, err)

	_, err = late.ExecContext(t.Context(), `INSERT INTO effects VALUES ('1')`)
	require.NoError(t, err)
	require.NoError(t, late.Commit())
	r.awaitEffects(svc, "1 2")
}

func TestOnRabbitMQTheMarkersAreMadeOnceTheOlderCodeHasLeftItsQueue(t *testing.T) {
	r := newRig(t, testenv.URL(t, "rabbitmq"))
	conn, err := amqp.Dial(r.url)
	require.NoError(t, err)
	defer conn.Close()
	channel, err := conn.Channel()
	require.NoError(t, err)
	queue := testenv.Name()
	require.NoError(t, channel.ExchangeDeclare(r.prefix+"orders", "fanout", true, false, false, false, nil))
	_, err = channel.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, channel.QueueBind(queue, "", r.prefix+"orders", false, nil))
	r.publish("1", "2")

	consumer := charge.With(handlers.Options{ConsumerGroup: "ignored", Binding: &handlers.Binding{Queue: queue}})
	modules := []handlers.Module{module(consumer), adoption(t, adopt.EventIDs(consumer, `SELECT 'e' || id FROM effects`))}
	out, err := r.check(modules...)
	require.NoError(t, err, out)
	assert.Contains(t, out, "about to read 2 old messages from the queue "+queue)

	require.NoError(t, channel.Qos(1, 0, false))
	deliveries, err := channel.Consume(queue, "", false, false, false, false, nil)
	require.NoError(t, err)
	testenv.Receive(t, deliveries)
	svc, _ := r.run(modules...)
	r.awaitProblem(svc, "still read the queue")
	testenv.Exec(t, r.db, `INSERT INTO effects VALUES ('1')`)
	require.NoError(t, conn.Close()) // It dies before its ack.
	r.publish("3")
	r.awaitEffects(svc, "1 2 3")
}

func TestRowsThatCouldNotStopARepeatAreRefused(t *testing.T) {
	keyed := handlers.Plain("charge", "orders", place, byOrder)
	group := handlers.Group("charge", "orders", handlers.On(place, byOrder), handlers.On(cancel))
	for want, rows := range map[string][]adopt.Rows{
		"give it adopt.Keys[adopt_test.OrderPlaced]": {adopt.EventIDs(keyed, `TABLE effects`)},
		"OrderPlaced by its event id":                {adopt.Keys[OrderPlaced](charge, `TABLE effects`)},
		"OrderCancelled by its event id":             {adopt.Keys[OrderPlaced](group, `TABLE effects`)},
		"remove that query":                          {adopt.Keys[OrderPlaced](keyed, `TABLE effects`), adopt.EventIDs(keyed, `TABLE effects`)},
	} {
		_, err := adopt.Module(rows...)
		assert.ErrorContains(t, err, want)
	}

	r := newRig(t, "sql://")
	for _, query := range []string{`SELECT id, id FROM effects`, `SELECT missing FROM effects`, `DELETE FROM effects RETURNING id`} {
		out, err := r.check(module(charge), adoption(t, adopt.EventIDs(charge, query)))
		assert.Error(t, err)
		assert.Contains(t, out, "must be a SELECT with one column")
	}
	r.publish("1")
	svc, _ := r.run(module(charge), adoption(t, adopt.EventIDs(charge, `SELECT NULL::uuid`)))
	r.awaitProblem(svc, "it yields a NULL")
	assert.Zero(t, testenv.Value[int](t, r.db, `SELECT count(*) FROM effects`))
}

func TestCheckSaysHowManyOldMessagesANewConsumerWillRead(t *testing.T) {
	for _, broker := range []string{"apache-kafka", "sql"} {
		t.Run(broker, func(t *testing.T) {
			r := newRig(t, testenv.URL(t, broker))
			r.publish("1", "2", "3")
			checked := func(c handlers.Consumer) string {
				out, err := r.check(module(c))
				require.NoError(t, err, out)
				return out
			}
			assert.Contains(t, checked(charge), "about to read 3 old messages")
			assert.NotContains(t, checked(charge.With(handlers.Options{StartAt: time.Now().Add(time.Hour)})), "old messages")

			svc, stop := r.run(module(charge))
			r.awaitEffects(svc, "1 2 3")
			stop()
			r.publish("4")
			assert.NotContains(t, checked(charge), "old messages")
		})
	}
}
