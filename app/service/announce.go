package service

import (
	"context"
	"crypto/rand"
	"os"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
)

// A replica tells the others and the operator which consumers it runs, and what stalls them.
// It deletes its rows when it ends in good order, so rows that have stopped changing are those of a crash.

// announce writes the replica's first rows, before it takes a message, and returns its name.
func (s *Service) announce(ctx context.Context) (replica string) {
	host, _ := os.Hostname()
	replica = host + "/" + rand.Text()[:6]
	s.report(ctx, replica)
	return replica
}

// keepAnnouncing renews the rows each second, until ctx ends.
func (s *Service) keepAnnouncing(ctx context.Context, replica string) {
	for pause.For(ctx, time.Second) {
		s.report(ctx, replica)
	}
	writeReport(ctx, s.pools.chores, `DELETE FROM millrace_consumer_replicas WHERE replica = $1 OR seen_at < now() - interval '1 hour'`, replica)
}

func (s *Service) report(ctx context.Context, replica string) {
	problems := make([]string, len(s.selected))
	ages := make([]float64, len(s.selected))
	held := make([]int64, len(s.selected))
	resets := make([]bool, len(s.selected))
	versions := make([]int64, len(s.selected))
	for i, c := range s.selected {
		versions[i] = s.runtime.Ledger.VersionID(c.Name)
		resets[i] = c.Options.Reset != nil
		if p := s.runtime.Health.Of(c.Name); p.Err != nil {
			problems[i] = printable.Line(p.Err.Error())
			ages[i] = time.Since(p.Since).Seconds()
		}
		for _, broker := range s.brokers {
			held[i] += broker.Held(s.Group(c))
		}
	}
	writeReport(ctx, s.pools.chores, `
		WITH started AS (INSERT INTO millrace_consumer_activity (id, consumer, outcome, count) VALUES (0, '', '', 0) ON CONFLICT DO NOTHING)
		INSERT INTO millrace_consumer_replicas (consumer, replica, problem, problem_since, held, resets, version)
		SELECT consumer, $1, problem, CASE WHEN problem <> '' THEN now() - make_interval(secs => age) END, held, resets, version
		FROM unnest($2::text[], $3::text[], $4::float8[], $5::bigint[], $6::boolean[], $7::bigint[])
			AS c (consumer, problem, age, held, resets, version)
		ON CONFLICT (consumer, replica) DO UPDATE
		SET seen_at = now(), problem = excluded.problem, problem_since = excluded.problem_since, held = excluded.held`,
		replica, namesOf(s.selected), problems, ages, held, resets, versions)
}

// writeReport ignores a failure. The replica's rows then go stale, which status reports
// as a problem too, and its activity has a gap. Prometheus has the full counts.
func writeReport(ctx context.Context, db *postgres.DB, query string, args ...any) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	_, _ = db.ExecContext(ctx, query, args...)
}
