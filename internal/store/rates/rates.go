// Package rates hands out the time of a named rate in turns, to the consumers and replicas that share it.
package rates

import (
	"context"
	"time"

	"example.com/millrace/internal/postgres"
)

// Request asks for a turn.
type Request struct {
	Name, Consumer string
	Holder         string        // is the same in each request of one consumer on one replica
	Interval       time.Duration // between two calls
	Wanted         int           // calls
	Most           int           // calls in one turn of each of the consumer's busy replicas, together
}

// Take books the next free turn, and returns how long it is until then, and for how many calls. Only the database's clock counts.
func Take(ctx context.Context, db *postgres.DB, r Request) (wait time.Duration, calls int, err error) {
	err = db.QueryRowContext(ctx, `
		WITH turn AS (
			SELECT calls, make_interval(secs => calls * $4::float8) AS length
			FROM (SELECT least($5::int, ceil($6::float8 / (1 + count(*)))::int) AS calls FROM millrace_rate_turns
			      WHERE name = $1 AND consumer = $2 AND holder <> $3 AND ends_at > now()) share),
		booked AS (
			INSERT INTO millrace_rates AS r SELECT $1, clock_timestamp() + length FROM turn
			ON CONFLICT (name) DO UPDATE SET free_at = greatest(r.free_at, clock_timestamp()) + (SELECT length FROM turn)
			RETURNING free_at),
		noted AS (
			INSERT INTO millrace_rate_turns SELECT $3, $1, $2, free_at FROM booked
			ON CONFLICT (holder) DO UPDATE SET ends_at = excluded.ends_at),
		forgotten AS (
			DELETE FROM millrace_rate_turns WHERE holder IN (
				SELECT holder FROM millrace_rate_turns WHERE ends_at < now() - interval '1 minute' AND holder <> $3 FOR UPDATE SKIP LOCKED))
		SELECT (extract(epoch FROM free_at - length - clock_timestamp()) * 1e9)::bigint, calls FROM booked, turn`,
		r.Name, r.Consumer, r.Holder, r.Interval.Seconds(), r.Wanted, r.Most).Scan(&wait, &calls)
	return max(wait, 0), calls, err
}
