package handlertest

import (
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/engine"
)

// CheckShared is for a consumer with the option SharedTx. It delivers the events one after another, and then
// again from the same tables in one transaction. It fails the test unless both ways leave the same rows and
// emit the same events, compared as [Kit.CheckOnce] does. It ends in that state, and returns those events.
func (k *Kit) CheckShared(consumer string, events ...handlers.Event) []Emitted {
	k.t.Helper()
	require.Greater(k.t, len(events), 1, "it takes two events to share a transaction")
	msgs := make([]*message.Message, len(events))
	for i, e := range events {
		msgs[i] = k.message(e)
		require.True(k.t, k.shares(consumer, msgs[i]), "%s has no plain or batch handler with SharedTx for a %T", consumer, e)
	}
	return k.checkShared(consumer, msgs)
}

func (k *Kit) shares(consumer string, msg *message.Message) bool {
	return engine.SharesTx(k.t.Context(), k.runtime().Pipeline(k.consumer(consumer)), msg)
}

// checkSharedWithItself gives msg a twin under another id. If the handler does not take that even alone, a copy must do.
func (k *Kit) checkSharedWithItself(consumer string, msg, twin *message.Message) {
	k.t.Helper()
	restore := k.snapshot()
	k.handled(consumer, nil, msg)
	if r := k.run(consumer, nil, twin); r.applied.Load() == 0 {
		twin = msg
	}
	restore()
	k.checkShared(consumer, []*message.Message{msg, twin})
	restore()
}

func (k *Kit) checkShared(consumer string, msgs []*message.Message) []Emitted {
	k.t.Helper()
	restore := k.snapshot()
	alone := func() state {
		defer restore()
		for _, msg := range msgs {
			k.handled(consumer, nil, msg)
		}
		return k.state(k.takeEmitted())
	}
	want := alone()
	generated := want.columnsDifferingFrom(alone())

	require.True(k.t, k.commitTogether(consumer, msgs), "the events succeed alone, but fail in one transaction. "+
		"Does the handler count on a now(), a temporary table or a setting of its own?")
	emitted := k.takeEmitted()
	require.Equal(k.t, want.lines(generated), k.state(emitted).lines(generated),
		"one transaction did not end as one for each event does. Does the handler see what the events before it wrote?")
	return emitted
}

// commitTogether stops each message in front of the transaction, and sends the next one down the
// chain from there. Once the last has arrived, the first leads them all.
func (k *Kit) commitTogether(consumer string, msgs []*message.Message) (committed bool) {
	var pipeline *engine.Pipeline
	var arrived []*message.Message
	sendNext := func() error {
		msg := msgs[len(arrived)].Copy()
		msg.SetContext(k.t.Context())
		return pipeline.Handle(msg)
	}
	rt := k.runtime()
	rt.Guard = func(_ handlers.Consumer, guard message.HandlerMiddleware) message.HandlerMiddleware {
		return func(handler message.HandlerFunc) message.HandlerFunc {
			transact := guard(handler)
			return func(msg *message.Message) ([]*message.Message, error) {
				if arrived = append(arrived, msg); len(arrived) < len(msgs) {
					return nil, sendNext()
				}
				engine.Lead(arrived[0], slices.Clone(arrived[1:]))
				_, _ = transact(arrived[0]) // The ack below tells how it went.
				select {
				case <-msg.Acked():
					committed = true
				default:
				}
				return nil, nil
			}
		}
	}
	pipeline = rt.Pipeline(k.consumer(consumer))
	require.NoError(k.t, sendNext())
	return committed
}
