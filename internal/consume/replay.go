package consume

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/backend"
)

// Replay is an operator's request to run a parked message again.
type Replay struct {
	Digest []byte // of its dead letter,
	Reason string // and why that was parked
	Force  bool   // accepts a message that is too old to be proved new, or whose call has an unknown outcome
}

// Replay gives a parked message one attempt, in this process. Success deletes its
// dead letter in the handler's transaction, and a failure is recorded on it.
func (rt *Runtime) Replay(ctx context.Context, spec handlers.Consumer, msg *message.Message, r Replay) (scheduler.Outcome, error) {
	state, err := readmodel.Get(ctx, rt.DB, spec.Name)
	if err != nil {
		return scheduler.Parked, err
	}
	if state.Unfinished {
		return scheduler.Parked, readmodel.ErrReset
	}
	c := rt.Start(spec)
	defer c.Stop()
	c.resetAt.Store(&state.ResetAt)
	ended := make(chan scheduler.Result, 1)
	d := &delivery{Delivery: backend.Delivery{Message: msg.Copy(), At: time.Now()}, replay: r}
	d.state.Replayed = true
	d.state.Overdue = strings.HasPrefix(r.Reason, scheduler.ErrGiveUpFailed.Error())
	d.ended = func(r scheduler.Result) { ended <- r }
	c.accept(ctx, []*delivery{d}, c.submit)

	var result scheduler.Result
	select {
	case result = <-ended:
	case <-ctx.Done():
		if c.Stop(); len(ended) > 0 { // It may have committed just then.
			result = <-ended
		}
	}
	if result.Outcome == scheduler.Parked || result.Outcome == scheduler.Unfinished {
		return scheduler.Parked, cmp.Or(result.Cause, ctx.Err())
	}
	return result.Outcome, nil
}

// ReplayTime returns how long a replay may take: a provider's call, the transaction after it, and some slack.
func (rt *Runtime) ReplayTime(spec handlers.Consumer) time.Duration {
	return 2*rt.withDefaults(spec).Timeout + 10*time.Second
}
