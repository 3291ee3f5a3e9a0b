package process_test

import (
	"database/sql"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

func onEachBroker(b *testing.B, run func(b *testing.B, url string)) {
	for _, name := range []string{"apache-kafka", "rabbitmq", "sql"} {
		b.Run(name, func(b *testing.B) { run(b, testenv.URL(b, name)) })
	}
}

// addTimers sets n timers for the second consumer. due is an SQL expression of the timer's number, n.
func (f *fleet) addTimers(n int, due string) {
	f.execSlowly(fmt.Sprintf(`
		INSERT INTO millrace_timers SELECT 'timer ' || n, %s, 'out', '_topic=out&_key=' || n,
			convert_to(format('{"eventId":"t%%1$s","type":"Counted","key":"timer","n":%%1$s}', n), 'UTF8')
		FROM generate_series(1, %d) n`, due, n))
}

func (f *fleet) execSlowly(statements ...string) {
	db, err := sql.Open("postgres", f.settings.DatabaseURL)
	require.NoError(f.t, err)
	defer db.Close()
	for _, statement := range statements {
		testenv.Exec(f.t, db, statement)
	}
}

// awaitLog polls seldom, so as not to take the machine from what is measured.
func (f *fleet) awaitLog(rows int) {
	for testenv.Value[int](f.t, f.db, `SELECT last_value FROM log_id_seq`) < rows {
		time.Sleep(100 * time.Millisecond)
	}
}

const hundredThousandWaiting = `
	INSERT INTO millrace_waiting_keys (consumer, key, due_at) SELECT 'first', 'w' || n, now() + interval '1 day' FROM generate_series(0, 49999) n;
	INSERT INTO millrace_waiting_messages (consumer, key, digest, event_id, headers, body)
	SELECT 'first', 'w' || n / 2, int4send(n), 'w' || n, '', repeat('x', 200)::bytea FROM generate_series(0, 99999) n`

// BenchmarkDrainBesideWaiting drains 10,000 events over 1,000 keys through both consumers: alone,
// and with a million timers pending and 100,000 messages of the first consumer waiting.
func BenchmarkDrainBesideWaiting(b *testing.B) {
	const events, rounds = 10_000, 3
	onEachBroker(b, func(b *testing.B, url string) {
		alone, beside := newFleet(b, url), newFleet(b, url)
		beside.addTimers(1_000_000, `now() + interval '1 day' + n * interval '1 s'`)
		beside.execSlowly(hundredThousandWaiting, `VACUUM ANALYZE`, `CHECKPOINT`)

		var rates, heaps [2][]float64
		for range rounds {
			for i, f := range []*fleet{alone, beside} {
				rate, heap := f.drain(events)
				rates[i] = append(rates[i], rate)
				heaps[i] = append(heaps[i], heap)
			}
		}
		median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
		b.ReportMetric(median(rates[0]), "alone/s")
		b.ReportMetric(median(rates[1])/median(rates[0]), "ratio")
		b.ReportMetric(median(heaps[0]), "alone-MB")
		b.ReportMetric(median(heaps[1]), "beside-MB")
	})
}

// drain returns the events per second, and the live heap at the end.
func (f *fleet) drain(events int) (rate, heapMB float64) {
	msgs := make([]*message.Message, events)
	for i := range msgs {
		msgs[i] = message.NewMessage(fmt.Sprint(f.sent), fmt.Appendf(nil, `{"type":"Counted","key":"%d"}`, f.sent%1000))
		msgs[i].Metadata[event.Key] = fmt.Sprint(f.sent % 1000)
		f.sent++
	}
	require.NoError(f.t, f.broker.Publish("in", msgs...))
	f.settings.DatabasePool = 24
	r := f.launch()
	defer r.stop()
	f.awaitLog(2*(f.sent-events) + 2)
	started := time.Now()
	f.awaitLog(2 * f.sent)
	rate = float64(events) / time.Since(started).Seconds()
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return rate, float64(memory.HeapAlloc) / 1e6
}

// BenchmarkTimers fires 500 timers over five seconds on an idle service, and then 100,000 at once.
func BenchmarkTimers(b *testing.B) {
	onEachBroker(b, func(b *testing.B, url string) {
		f := newFleet(b, url)
		f.settings.DatabasePool = 24
		testenv.Exec(b, f.db, `ALTER TABLE log ADD at timestamptz DEFAULT clock_timestamp()`)
		f.start()
		f.send(1)
		f.awaitOnce()
		testenv.Exec(b, f.db, `TRUNCATE log RESTART IDENTITY`)

		start := testenv.Value[string](b, f.db, `SELECT quote_literal(now() + interval '1 s') || '::timestamptz'`)
		due := start + ` + n * interval '10 ms'`
		f.addTimers(500, due)
		testenv.AwaitValue(b, f.db, 500, `SELECT count(*) FROM log`)
		b.ReportMetric(testenv.Value[float64](b, f.db, `
			SELECT percentile_disc(0.99) WITHIN GROUP (ORDER BY extract(epoch FROM at - (`+due+`)) * 1000) FROM log`), "p99-ms")

		const together = 100_000
		testenv.Exec(b, f.db, `TRUNCATE log, processed_messages RESTART IDENTITY`)
		started := time.Now()
		f.addTimers(together, `now()`)
		f.awaitLog(together)
		b.ReportMetric(together/time.Since(started).Seconds(), "together/s")
		testenv.AwaitValue(b, f.db, 0, `SELECT (SELECT count(*) FROM millrace_timers) + (SELECT count(*) FROM millrace_outbox)`)
		testenv.AwaitValue(b, f.db, together, `SELECT count(DISTINCT n) FROM log`)
		assert.Equal(b, together, testenv.Value[int](b, f.db, `SELECT count(*) FROM log`))
	})
}
