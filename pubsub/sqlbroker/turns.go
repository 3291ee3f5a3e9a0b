package sqlbroker

import (
	"context"
	"errors"
	"time"

	"example.com/millrace/internal/postgres"
)

// lease is how long a turn outlasts its last renewal, and so how long a killed or frozen replica holds its group up.
const lease = 5 * time.Second

// feed is what one group reads.
type feed struct{ topic, group string }

// turn lets one subscription at a time read a group's messages. It is a lease on the group's row, and each statement about
// it stands alone. So it holds no connection and no transaction, and leaves nothing in a session that a pooler could keep.
//
// Should a holder outlast its lease, two replicas have the same page for a moment. Each keeps the page's order, and markers skip the copies.
type turn struct {
	db *postgres.DB
	feed
	holder string // is unique to the subscription
}

// take reports whether it got the turn. If so, call release.
func (t turn) take(ctx context.Context) (bool, error) {
	return t.hold(ctx, `(holder IS NULL OR held_until < now())`)
}

// renew fails if another has taken the turn.
func (t turn) renew(ctx context.Context) error {
	held, err := t.hold(ctx, `holder = $3`)
	if err == nil && !held {
		return errors.New("the turn has ended")
	}
	return err
}

// withoutWaiting makes one statement commit without waiting for the disk or a standby. A lease need not survive a crash.
const withoutWaiting = ` AND set_config('synchronous_commit', 'off', true) = 'off'`

func (t turn) hold(ctx context.Context, condition string) (bool, error) {
	result, err := t.db.ExecContext(ctx, `
		UPDATE millrace_broker_offsets SET holder = $3, held_until = now() + make_interval(secs => $4)
		WHERE topic = $1 AND consumer_group = $2 AND `+condition+withoutWaiting, t.topic, t.group, t.holder, lease.Seconds())
	if err != nil {
		return false, err
	}
	rows, err := result.RowsAffected()
	return rows > 0, err
}

// release takes no context, since it also follows the end of the subscription. If it fails, the lease runs out.
func (t turn) release() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_, _ = t.db.ExecContext(ctx, `
		UPDATE millrace_broker_offsets SET holder = NULL
		WHERE topic = $1 AND consumer_group = $2 AND holder = $3`+withoutWaiting, t.topic, t.group, t.holder)
}
