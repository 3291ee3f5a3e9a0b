package admin

import (
	"context"
	"crypto/rand"
	"database/sql"
	"os"
	"sync/atomic"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/pause"
)

// Announcer tells the other replicas and the operator which consumers this replica runs, and what stalls them.
// It deletes its rows when it ends in good order, so rows that have stopped changing are those of a crash.
type Announcer struct {
	operator  *Operator
	db        *sql.DB
	consumers []handlers.Consumer
	names     []string
	replica   string

	begun    time.Time // by the database's clock
	crashing atomic.Bool
}

// NewAnnouncer returns an announcer that writes to db.
func (o *Operator) NewAnnouncer(db *sql.DB, consumers []handlers.Consumer) *Announcer {
	host, _ := os.Hostname()
	a := &Announcer{operator: o, db: db, consumers: consumers, replica: host + "/" + rand.Text()[:6]}
	for _, c := range consumers {
		a.names = append(a.names, c.Name)
	}
	return a
}

// Begin announces the replica before it takes a message. If its consumers may have been crashing, it returns a
// function that says whether that still seems so: at first, a replica that is alive looks like one that has just died.
func (a *Announcer) Begin(ctx context.Context) (crashing func() bool) {
	a.announce(ctx)
	if a.db.QueryRowContext(ctx, `SELECT now()`).Scan(&a.begun) != nil || !a.countCrashes(ctx) {
		return nil
	}
	return a.crashing.Load
}

// countCrashes looks for three replicas that were last heard of in the last 15 minutes, and before this one began.
func (a *Announcer) countCrashes(ctx context.Context) bool {
	var crashing bool
	err := a.db.QueryRowContext(ctx, `
		SELECT count(DISTINCT replica) >= 3 FROM millrace_consumer_replicas
		WHERE consumer = ANY($1) AND replica <> $2 AND seen_at < $3 AND seen_at > now() - interval '15 minutes'`,
		a.names, a.replica, a.begun).Scan(&crashing)
	if err == nil {
		a.crashing.Store(crashing)
	}
	return crashing
}

// Run announces each second, until ctx ends.
func (a *Announcer) Run(ctx context.Context) {
	for pause.For(ctx, time.Second) {
		a.announce(ctx)
		if a.crashing.Load() {
			a.countCrashes(ctx)
		}
	}
	a.write(ctx, `DELETE FROM millrace_consumer_replicas WHERE replica = $1 OR seen_at < now() - interval '1 hour'`, a.replica)
}

func (a *Announcer) announce(ctx context.Context) {
	problems := make([]string, len(a.consumers))
	ages := make([]float64, len(a.consumers))
	held := make([]int64, len(a.consumers))
	resets := make([]bool, len(a.consumers))
	versions := make([]int64, len(a.consumers))
	for i, c := range a.consumers {
		versions[i] = a.operator.Runtime.Ledger.VersionID(c.Name)
		resets[i] = c.Options.Reset != nil
		if p := a.operator.Health.Of(c.Name); p.Err != nil {
			problems[i] = oneLine(p.Err.Error())
			ages[i] = time.Since(p.Since).Seconds()
		}
		held[i] = a.operator.inHand(c)
	}
	a.write(ctx, `
		WITH started AS (INSERT INTO millrace_activity_start SELECT WHERE NOT EXISTS (TABLE millrace_activity_start))
		INSERT INTO millrace_consumer_replicas (consumer, replica, problem, problem_since, held, resets, version)
		SELECT consumer, $1, problem, CASE WHEN problem <> '' THEN now() - make_interval(secs => age) END, held, resets, version
		FROM unnest($2::text[], $3::text[], $4::float8[], $5::bigint[], $6::boolean[], $7::bigint[])
			AS c (consumer, problem, age, held, resets, version)
		ON CONFLICT (consumer, replica) DO UPDATE
		SET seen_at = now(), problem = excluded.problem, problem_since = excluded.problem_since, held = excluded.held`,
		a.replica, a.names, problems, ages, held, resets, versions)
}

// write ignores a failure. The row then goes stale, which status reports as a problem too.
func (a *Announcer) write(ctx context.Context, query string, args ...any) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_, _ = a.db.ExecContext(ctx, query, args...)
}
