package demo

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/process"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
)

// mode is a way of handling a message. All but the last are wrong on purpose.
type mode string

const (
	atMostOnce   mode = "at-most-once"
	atLeastOnce  mode = "at-least-once"
	inMemory     mode = "in-memory"
	checkThenAct mode = "check-then-act"
	noOutbox     mode = "no-outbox"
	idempotent   mode = "idempotent"
)

var modes = []mode{atMostOnce, atLeastOnce, inMemory, checkThenAct, noOutbox, idempotent}

var modeSummaries = map[mode]string{
	atMostOnce:   "Acks first, then does the work.",
	atLeastOnce:  "Does the work, then acks. Nothing looks for duplicates.",
	inMemory:     "Remembers ids in the process, with Watermill's Deduplicator.",
	checkThenAct: "Looks the id up, does the work, then records the id, with no common transaction.",
	noOutbox:     "Commits a marker with the work, but publishes its events afterwards.",
	idempotent:   "Commits a marker, the work and its events in one transaction.",
}

// assemble builds a mode around handler. committed is a checkpoint, to be
// placed right after the transaction.
func assemble(
	m mode, s *process.Process, c handlers.Consumer,
	standard, committed message.HandlerMiddleware, handler message.HandlerFunc,
) message.HandlerFunc {
	if m != idempotent {
		handler = withRandomIDs(handler)
	}
	db := s.Runtime.DB
	unguarded := committed(inTransaction(db, toOutbox(handler)))
	switch m {
	case atMostOnce:
		return func(msg *message.Message) ([]*message.Message, error) {
			msg.SetContext(context.WithoutCancel(msg.Context()))
			ack := consume.AckOf(msg)
			(*ack)()
			*ack = func() {}
			return unguarded(msg)
		}
	case atLeastOnce:
		return unguarded
	case inMemory:
		seen, _ := middleware.NewMapExpiringKeyRepository(time.Hour) // fails only for under a millisecond
		return (&middleware.Deduplicator{
			Repository: seen, Timeout: time.Minute,
			KeyFactory: func(msg *message.Message) (string, error) { return consume.MarkerOf(msg).ID, nil },
		}).Middleware(unguarded)
	case checkThenAct:
		record := inTransaction(db, ifFresh(c, func(*message.Message) ([]*message.Message, error) { return nil, nil }))
		return func(msg *message.Message) ([]*message.Message, error) {
			var seen bool
			err := db.QueryRowContext(msg.Context(),
				`SELECT EXISTS (SELECT FROM processed_messages WHERE consumer = $1 AND message_id = $2)`,
				c.Name, consume.MarkerOf(msg).ID).Scan(&seen)
			if err != nil || seen {
				return nil, err
			}
			if _, err := unguarded(msg); err != nil {
				return nil, err
			}
			return record(msg)
		}
	case noOutbox:
		work := committed(inTransaction(db, ifFresh(c, handler)))
		return func(msg *message.Message) ([]*message.Message, error) {
			emitted, err := work(msg)
			for i := 0; i < len(emitted) && err == nil; i++ {
				err = s.Brokers[0].Publish(emitted[i].Metadata[event.Topic], emitted[i])
			}
			return nil, err
		}
	default:
		return committed(standard(handler))
	}
}

// withRandomIDs takes away the last protection. With repeatable ids, a second order would collide with the first.
func withRandomIDs(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		consume.MintAtRandom(msg)
		return next(msg)
	}
}

// The three pieces that idempotency.Middleware holds together.

func inTransaction(db *postgres.DB, next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) (emitted []*message.Message, err error) {
		defer msg.SetContext(msg.Context())
		err = db.Transact(msg.Context(), func(ctx context.Context, tx *postgres.Tx) (err error) {
			msg.SetContext(idempotency.WithTx(ctx, tx.SQL()))
			emitted, err = next(msg)
			return err
		})
		if err != nil {
			return nil, err
		}
		return emitted, nil
	}
}

func ifFresh(c handlers.Consumer, next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		fresh, err := idempotency.Claim(msg.Context(), idempotency.Tx(msg.Context()), c.Name, consume.MarkerOf(msg))
		if err != nil || !fresh[0] {
			return nil, err
		}
		return next(msg)
	}
}

func toOutbox(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		emitted, err := next(msg)
		if err != nil {
			return nil, err
		}
		return nil, outbox.Add(msg.Context(), idempotency.Tx(msg.Context()), emitted...)
	}
}
