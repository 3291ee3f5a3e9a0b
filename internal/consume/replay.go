package consume

import (
	"cmp"
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/store/readmodel"
)

// Replay is an operator's request to run a parked message again.
type Replay struct {
	Digest []byte // of its dead letter
	Force  bool   // accepts a message that is too old to be proved new, or whose call has an unknown outcome
}

// Replay gives a parked message one attempt, in this process. Success deletes its
// dead letter in the handler's transaction, and a failure is recorded on it.
func (rt *Runtime) Replay(ctx context.Context, spec handlers.Consumer, msg *message.Message, r Replay) (Outcome, error) {
	state, err := readmodel.Get(ctx, rt.DB, spec.Name)
	if err != nil {
		return Parked, err
	}
	if state.Unfinished {
		return Parked, readmodel.ErrReset
	}
	c := rt.Start(spec)
	defer c.Stop()
	c.resetAt.Store(&state.ResetAt)
	d := &delivery{source: fromOperator, msg: msg.Copy(), replay: r}
	ended := make(chan bool, 1)
	c.accept(ctx, d, func(acked bool) { ended <- acked })
	switch {
	case !<-ended:
		return Parked, cmp.Or(ctx.Err(), context.Canceled)
	case d.result.outcome == Parked:
		return Parked, d.result.cause
	}
	return d.result.outcome, nil
}

// ReplayTime returns how long a replay may take: a provider's call, the transaction after it, and some slack.
func (rt *Runtime) ReplayTime(spec handlers.Consumer) time.Duration {
	return 2*rt.withDefaults(spec).Timeout + 10*time.Second
}
