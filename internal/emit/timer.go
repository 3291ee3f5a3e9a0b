package emit

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/pubsub/outbox"
)

// ScheduledBy is the header that names the service whose timer an event comes from.
const ScheduledBy = "scheduled_by"

// Schedule adds an event for the named timer. It is dated when it is due, or it could be too old by then.
func (em *Emitter) Schedule(name string, at time.Time, topic, orderingKey string, e Event) error {
	if at.IsZero() || at.UTC().Year() > 9999 {
		em.err = failure.Permanent(errors.New("a timer needs a time, before the year 10000"))
		return em.err
	}
	if at != at.Round(0) { // It has a monotonic reading, so it is by time.Now, which the test kit has left behind.
		at = at.Add(em.ClockAhead)
	}
	date := em.Now()
	if at.After(date) {
		date = at
	}
	o := Options{Headers: map[string]string{ScheduledBy: em.Service}}
	if err := cmp.Or(em.checkTimer(name), em.emit(topic, orderingKey, e, o, date)); err != nil {
		return err
	}
	timers.Set(em.emitted[len(em.emitted)-1], idempotency.StoredID(name), at.Add(-em.ClockAhead)) // The database's clock does not move.
	return nil
}

// Cancel withdraws the named timer.
func (em *Emitter) Cancel(name string) error {
	if err := em.checkTimer(name); err != nil {
		return err
	}
	em.emitted = append(em.emitted, timers.Cancellation(idempotency.StoredID(name)))
	return nil
}

func (em *Emitter) checkTimer(name string) error {
	if name == "" {
		em.err = failure.Permanent(errors.New("a timer needs a name"))
		return em.err
	}
	return nil
}

// Save writes what was emitted to the timers and the outbox.
func Save(ctx context.Context, tx postgres.Execer, emitted ...*message.Message) error {
	if !slices.ContainsFunc(emitted, timers.Is) {
		return outbox.Add(ctx, tx, emitted...)
	}
	var now, later []*message.Message
	for _, msg := range emitted {
		if timers.Is(msg) {
			later = append(later, msg)
		} else {
			now = append(now, msg)
		}
	}
	if err := timers.Save(ctx, tx, later); err != nil {
		return err
	}
	return outbox.Add(ctx, tx, now...)
}
