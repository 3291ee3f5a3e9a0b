package consume

import (
	"context"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Rereading is a stretch of a topic that an operator has a consumer read again, in the command's own process.
type Rereading struct {
	// Read gives each message of the stretch, in the broker's order.
	Read func(ctx context.Context, each func(backend.Record)) error

	// Choose says what becomes of each, once it is decoded. An error ends the rereading.
	Choose func(Seen) (Choice, error)

	// Rebuild says that the read model has just been emptied. ResetAt is when it last was, if ever.
	Rebuild bool
	ResetAt time.Time

	// Ended hears how each message has ended that was run.
	Ended func(Outcome)
}

// Seen is a record as its consumer understands it.
type Seen struct {
	backend.Record
	Marker  idempotency.Marker // If it cannot be read, this has what its envelope tells.
	Key     string             // its ordering key, if it has one
	Digests [][]byte           // under which it would wait, be parked or be discarded
	Ignored bool
	Err     error // why it cannot be read
}

// Choice is what a [Rereading] does with a message.
type Choice int

// With RunAgain, the message was applied before its read model was emptied. So it
// emits nothing, and is a hole in the model for as long as it waits or is parked.
const (
	Skip Choice = iota
	Run
	RunAgain
)

func (d *delivery) seen(record backend.Record) Seen {
	s := Seen{Record: record, Marker: d.marker, Key: d.ownKey(), Ignored: d.isIgnored()}
	s.Digests = [][]byte{d.digest(), deadletter.UntypedDigest(d.envelope.ID, d.msg.Payload)}
	if d.err != nil {
		s.Marker = idempotency.Marker{ID: d.envelope.ID, Alias: d.ownID, OccurredAt: d.envelope.OccurredAt}
	}
	if !s.Ignored {
		s.Err = d.err
	}
	return s
}

// Reread returns once every message is applied, skipped, parked or stored to wait. It takes no
// notice of a pause, which is for the replicas. Only a rebuild, which has the consumer
// to itself, runs the waiting keys too. db is for the turns at those.
func (rt *Runtime) Reread(ctx context.Context, db *postgres.DB, spec handlers.Consumer, r Rereading) error {
	c := rt.Start(spec)
	defer c.Stop()
	c.gate.keys.paused = &latch{}
	c.resetAt.Store(&r.ResetAt)
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if r.Rebuild {
		running.Go(func() { c.Wake(ctx, db) })
	}

	// Decoding has a goroutine of its own, as it has behind a broker's window.
	window := make(slots, backend.WindowMessages)
	records := make(chan backend.Record, 16)
	var readErr error
	running.Go(func() {
		defer close(records)
		readErr = r.Read(ctx, func(record backend.Record) { records <- record })
	})
	var unfinished sync.WaitGroup
	for record := range records {
		if ctx.Err() != nil {
			continue
		}
		d := &delivery{source: fromBroker, msg: record.Message, origin: record.Origin, reread: true, rebuilding: r.Rebuild}
		c.arrive(ctx, d)
		choice, err := r.Choose(d.seen(record))
		if err != nil {
			stop(err)
			continue
		}
		if choice == Skip || window.take(ctx) != nil {
			continue
		}
		if choice == RunAgain {
			d.msg.Metadata[event.Finished] = "true"
		}
		d.replay.Force = r.Rebuild
		unfinished.Add(1)
		c.lineUp(ctx, d, func(acked bool) {
			if acked {
				r.Ended(d.result.outcome)
			}
			window.free()
			unfinished.Done()
		})
	}
	if readErr != nil {
		stop(readErr)
		return readErr
	}
	unfinished.Wait()
	return context.Cause(ctx)
}
