package consume

import (
	"context"
	"database/sql"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Rereading is a stretch of a topic that an operator has a consumer read again, in the command's own process.
type Rereading struct {
	// Read gives each message of the stretch, in the broker's order.
	Read func(ctx context.Context, each func(backend.Record)) error

	// Rebuild says that the read model has just been emptied. ResetAt is when it last was, if ever.
	Rebuild bool
	ResetAt time.Time

	// Ended hears how each message has ended.
	Ended func(Outcome)
}

// Reread returns once every message is applied, skipped, parked or stored to wait. It takes no
// notice of a pause, which is for the replicas. db is for the turns at waiting keys.
func (rt *Runtime) Reread(ctx context.Context, db *sql.DB, spec handlers.Consumer, r Rereading) error {
	c := rt.Start(spec)
	defer c.Stop()
	c.gate.keys.paused = &latch{}
	c.resetAt.Store(&r.ResetAt)
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	running.Go(func() { c.Wake(ctx, db) })

	// Decoding has a goroutine of its own, as it has behind a broker's window.
	window := make(slots, backend.WindowMessages)
	records := make(chan backend.Record, 16)
	var err error
	running.Go(func() {
		defer close(records)
		err = r.Read(ctx, func(record backend.Record) { records <- record })
	})
	var unfinished sync.WaitGroup
	for record := range records {
		if window.take(ctx) != nil {
			continue
		}
		if r.Rebuild && record.Finished {
			record.Message.Metadata[event.Finished] = "true"
		}
		d := &delivery{source: fromBroker, msg: record.Message, origin: record.Origin, reread: true, replay: Replay{Force: r.Rebuild}}
		unfinished.Add(1)
		c.accept(ctx, d, func(acked bool) {
			if acked {
				r.Ended(d.result.outcome)
			}
			window.free()
			unfinished.Done()
		})
	}
	if err != nil {
		stop()
		return err
	}
	unfinished.Wait()
	return context.Cause(ctx)
}
