package operator

import (
	"context"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
)

// findProblems fills in why each consumer is not making progress.
func (o *Operator) findProblems(ctx context.Context, consumers []ConsumerStatus) error {
	type problem struct {
		text  string
		since *time.Time
	}
	names := make([]string, len(o.svc.Consumers))
	for i, c := range o.svc.Consumers {
		names[i] = c.Name
	}
	problems, err := postgres.Select(ctx, o.svc.DB, func(p *problem) []any { return []any{&p.text, &p.since} }, `
		WITH live AS (SELECT * FROM millrace_consumer_replicas WHERE seen_at > now() - interval '10 seconds'),
		standby AS (
			SELECT min(query_start) AS since FROM pg_stat_activity
			WHERE datname = current_database() AND wait_event = 'SyncRep' AND query_start < now() - interval '2 seconds')
		SELECT coalesce(problem, ''), since
		FROM unnest($1::text[]) WITH ORDINALITY AS c (name, n)
		LEFT JOIN LATERAL (
			SELECT 1 AS rank, 'commits wait for a synchronous standby that does not answer' AS problem, since
			FROM standby WHERE since IS NOT NULL
			UNION ALL
			SELECT -1, CASE WHEN running_until > now() THEN 'its read model is being rebuilt'
			                ELSE 'its rebuild was interrupted, so its read model is incomplete; run rebuild again' END, reset_at
			FROM millrace_consumer_rebuilds WHERE consumer = name AND unfinished
			UNION ALL
			SELECT 0, 'an operator has paused this consumer', since FROM millrace_paused_consumers WHERE consumer = name
			UNION ALL
			(SELECT 4, cause, since FROM millrace_waiting_keys
			 WHERE consumer = name AND outage AND NOT EXISTS (
				SELECT FROM millrace_consumer_activity
				WHERE consumer = name AND outcome = 'applied' AND count > 0 AND at > now() - interval '10 seconds')
			 ORDER BY since LIMIT 1)
			UNION ALL
			(SELECT 5, cause || ', and none is running', since FROM millrace_waiting_keys
			 WHERE consumer = name AND needs IS NOT NULL AND since < now() - interval '1 second' ORDER BY needs LIMIT 1)
			UNION ALL
			SELECT 2, problem, problem_since FROM live WHERE consumer = name AND problem <> ''
			UNION ALL
			SELECT 3, 'no replica is running this consumer', (SELECT max(seen_at) FROM millrace_consumer_replicas WHERE consumer = name)
			WHERE NOT EXISTS (SELECT FROM live WHERE consumer = name)
			ORDER BY rank, since LIMIT 1) worst ON true
		ORDER BY n`, names)
	for i, p := range problems {
		consumers[i].Problem = printable.Line(p.text)
		consumers[i].ProblemSince = p.since
	}
	return err
}
