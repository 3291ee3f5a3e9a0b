package admin

import (
	"context"
	"crypto/rand"
	"database/sql"
	"os"
	"strings"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/postgres"
)

// Announce tells the other replicas and the operator, each second until ctx ends,
// that this replica runs the named consumers, and what stalls them.
func (o *Operator) Announce(ctx context.Context, db *sql.DB, consumers []string) {
	host, _ := os.Hostname()
	replica := host + "/" + rand.Text()[:6]
	// After a failed write the row goes stale, which status reports as a problem too.
	write := func(query string, args ...any) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		_, _ = db.ExecContext(ctx, query, args...)
	}
	defer write(`DELETE FROM consumer_replicas WHERE replica = $1 OR seen_at < now() - interval '1 hour'`, replica)

	for running := true; running; running = pause.For(ctx, time.Second) {
		problems := make([]string, len(consumers))
		ages := make([]float64, len(consumers))
		for i, name := range consumers {
			if p := o.Health.Of(name); p.Err != nil {
				problems[i] = oneLine(p.Err.Error())
				ages[i] = time.Since(p.Since).Seconds()
			}
		}
		write(`
			INSERT INTO consumer_replicas (consumer, replica, problem, problem_since)
			SELECT consumer, $1, problem, CASE WHEN problem <> '' THEN now() - make_interval(secs => age) END
			FROM unnest($2::text[], $3::text[], $4::float8[]) AS c (consumer, problem, age)
			ON CONFLICT (consumer, replica) DO UPDATE
			SET seen_at = now(), problem = excluded.problem, problem_since = excluded.problem_since`,
			replica, consumers, problems, ages)
	}
}

func oneLine(text string) string {
	return Printable(strings.ReplaceAll(text[:min(len(text), 1000)], "\n", "; "))
}

// findProblems fills in why each consumer is not making progress.
//
// A replica of the first release announces nothing, so recent work also shows that one is running.
func (o *Operator) findProblems(ctx context.Context, consumers []ConsumerStatus) error {
	type problem struct {
		text  string
		since *time.Time
	}
	names := make([]string, len(o.Consumers))
	for i, c := range o.Consumers {
		names[i] = c.Name
	}
	problems, err := postgres.Select(ctx, o.db(), func(p *problem) []any { return []any{&p.text, &p.since} }, `
		WITH live AS (SELECT * FROM consumer_replicas WHERE seen_at > now() - interval '10 seconds'),
		standby AS (
			SELECT min(query_start) AS since FROM pg_stat_activity
			WHERE datname = current_database() AND wait_event = 'SyncRep' AND query_start < now() - interval '2 seconds')
		SELECT coalesce(problem, ''), since
		FROM unnest($1::text[]) WITH ORDINALITY AS c (name, n)
		LEFT JOIN LATERAL (
			SELECT 1 AS rank, 'commits wait for a synchronous standby that does not answer' AS problem, since
			FROM standby WHERE since IS NOT NULL
			UNION ALL
			SELECT 2, problem, problem_since FROM live WHERE consumer = name AND problem <> ''
			UNION ALL
			SELECT 3, 'no replica is running this consumer', (SELECT max(seen_at) FROM consumer_replicas WHERE consumer = name)
			WHERE NOT EXISTS (SELECT FROM live WHERE consumer = name)
			  AND NOT EXISTS (SELECT FROM consumer_activity WHERE consumer = name AND at > now() - interval '10 seconds')
			ORDER BY rank, since LIMIT 1) worst ON true
		ORDER BY n`, names)
	for i, p := range problems {
		consumers[i].Problem = p.text
		consumers[i].ProblemSince = p.since
	}
	return err
}
