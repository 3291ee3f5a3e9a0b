package consume

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/due"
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
	Ended func(scheduler.Outcome)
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
	s := Seen{Record: record, Marker: d.marker, Key: d.ownKey(), Digests: d.digests(), Ignored: d.isIgnored()}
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
// to itself, runs the waiting keys too. db is for asking which are due.
func (rt *Runtime) Reread(ctx context.Context, db *postgres.DB, spec handlers.Consumer, r Rereading) error {
	c := rt.Start(spec)
	defer c.Stop()
	c.store.ignoresPause, c.store.rebuilding = true, r.Rebuild
	c.resetAt.Store(&r.ResetAt)
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	running.Go(func() {
		for r.Rebuild && pause.For(ctx, due.Interval) {
			work, _ := due.Ask(ctx, db, []string{spec.Name}) // The next poll may succeed.
			c.post(scheduler.Polled{KeysDue: work.Consumers[spec.Name].KeysDue})
		}
	})

	// Decoding has a goroutine of its own, as it has behind a broker's window.
	records := make(chan backend.Record, 16)
	running.Go(func() {
		defer close(records)
		if err := r.Read(ctx, func(record backend.Record) { records <- record }); err != nil {
			stop(err)
		}
	})
	size := int64(c.options.Window)
	window := semaphore.NewWeighted(size)
	for record := range records {
		d := &delivery{Delivery: backend.Delivery{Message: record.Message, At: time.Now(), Origin: record.Origin}, reread: true}
		d.replay.Force = r.Rebuild
		d.ended = func(result scheduler.Result) {
			if result.Outcome != scheduler.Unfinished {
				r.Ended(result.Outcome)
			}
			window.Release(1)
		}
		c.accept(ctx, []*delivery{d}, func(ctx context.Context, one []*delivery) {
			choice, err := r.Choose(d.seen(record))
			if err != nil {
				stop(err)
			}
			if choice == RunAgain {
				d.Message.Metadata[event.Finished] = "true"
			}
			if choice != Skip && window.Acquire(ctx, 1) == nil {
				c.submit(ctx, one)
			}
		})
	}
	_ = window.Acquire(ctx, size) // It fails only if ctx ends.
	return context.Cause(ctx)
}
