// Package rates hands out the time of a named rate in turns, to the consumers and replicas that share it.
package rates

import (
	"context"
	"fmt"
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

const (
	// longestTurn is how long one consumer keeps a rate before the next has it. A replica that dies wastes no more than this.
	longestTurn = 250 * time.Millisecond

	// Calls that leave evenly arrive a little bunched, so not quite all of the rate is used.
	usable = 0.96
)

// For returns a consumer's request, which lacks only the calls that it wants.
//
// Builds that give a name different rates still take turns together, since each turn is short. But a rate
// can be so slow that one call takes longer than a turn, up to an hour. Such a rate books its time apart,
// under the name and its interval, so that what it has booked holds up no build that has corrected it.
func For(name string, perSecond float64, consumer, holder string) Request {
	interval := time.Duration(float64(time.Second) / (perSecond * usable))
	if interval > longestTurn {
		name = fmt.Sprintf("%s, every %s", name, interval)
	}
	return Request{Name: name, Consumer: consumer, Holder: holder, Interval: interval, Most: max(int(longestTurn/interval), 1)}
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
