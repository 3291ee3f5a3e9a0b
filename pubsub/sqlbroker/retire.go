package sqlbroker

import (
	"cmp"
	"context"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// presence names the advisory lock that each poll shares, for each row of the table "feed".
const presence = `hashtextextended(current_schema() || ' present ' || feed.topic || ' ' || feed.consumer_group, 0)`

// Retire deletes the group's offset. An idle consumer holds nothing between two polls,
// so this takes the lock that they need, and watches for one to come and wait for it.
func (d *database) Retire(ctx context.Context, topic, group string) (note string, err error) {
	tx, err := d.DB.Begin(ctx)
	if err != nil {
		return "", err
	}
	defer func() { _ = tx.Rollback() }()

	var inUse bool
	err = tx.QueryRowContext(ctx, `
		SELECT NOT pg_try_advisory_xact_lock(`+presence+`) FROM (SELECT $1::text, $2::text) AS feed (topic, consumer_group)`,
		topic, group).Scan(&inUse)
	const pollsToWatch = 20
	for polls := 0; err == nil && !inUse && polls < pollsToWatch; polls++ {
		pause.For(ctx, pollInterval)
		err = tx.QueryRowContext(ctx, `
			SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))`).Scan(&inUse)
	}
	if err != nil || inUse {
		return "", cmp.Or(err, backend.ErrInUse)
	}
	_, err = tx.ExecContext(ctx, `DELETE FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group = $2`, topic, group)
	if err != nil {
		return "", err
	}
	return "", tx.Commit()
}
