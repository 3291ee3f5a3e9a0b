package process_test

import (
	"crypto/md5"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
)

// BenchmarkConsole loads each page with 100,000 dead letters, 100,000 waiting messages and 5 million markers,
// and reports the slowest of five loads. It then replays the dead letters, and reports the largest live heap.
func BenchmarkConsole(b *testing.B) {
	f := newFleet(b, "sql://")
	f.execSlowly(`
		INSERT INTO processed_messages (consumer, message_id, alias, key, correlation)
		SELECT 'first', 'ord_' || n, CASE WHEN n % 2 = 0 THEN 'placed_' || n END,
		       CASE WHEN n % 5 = 0 THEN 'busy' ELSE 'wal_' || n % 100000 END, 'cor_' || md5((n / 3)::text)
		FROM generate_series(1, 5000000) n;
		INSERT INTO millrace_dead_letters (consumer, message_id, headers, body, reason, cause, names)
		SELECT 'first', 'evt_' || n, '_key=key_' || n,
		       convert_to(format('{"eventId":"evt_%1$s","type":"Counted","key":"key_%1$s","note":"%2$s"}', n, repeat('x', 200)), 'UTF8'),
		       format('cause %s, for order ord_%s', n % 4, n), format('cause %s, for order …', n % 4), ARRAY['evt_' || n, 'key_' || n]
		FROM generate_series(1, 100000) n`, hundredThousandWaiting, `VACUUM ANALYZE`)
	f.addTimers(100_000, `now() + interval '1 day'`)
	r := f.start()

	for name, path := range map[string]string{
		"overview": "/", "letters": "/dead-letters", "filtered": "/dead-letters?cause=cause+3&after=90000",
		"letter": "/dead-letters/99999", "waiting": "/waiting", "actions": "/actions", "metrics": "/metrics",
		"find-marker": "/?id=placed_4000000", "find-letter": "/?id=key_99999", "find-waiting": "/?id=w99999",
		"find-nothing": "/?id=+unknown+", "find-key": "/?id=wal_4321", "find-busy-key": "/?id=busy",
		"find-flow": fmt.Sprintf("/?id=cor_%x", md5.Sum([]byte("1234567"))), "flow": "/flow",
	} {
		var slowest time.Duration
		for range 5 {
			started := time.Now()
			require.Regexp(b, "^200", fetch(b, "GET", r.admin+path))
			slowest = max(slowest, time.Since(started))
		}
		b.ReportMetric(float64(slowest.Milliseconds()), name+"-ms")
	}

	var peak uint64
	started := time.Now()
	done, err := r.Operator.RunBulk(b.Context(), operator.Bulk{Each: func(letter int64, _ string, _ error) {
		if letter%5000 == 0 {
			runtime.GC()
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			peak = max(peak, memory.HeapAlloc)
		}
	}})
	require.NoError(b, err)
	require.Equal(b, "finished, 100000 applied", done.Summary())
	b.ReportMetric(100_000/time.Since(started).Seconds(), "replayed/s")
	b.ReportMetric(float64(peak)/1e6, "heap-MB")
}
