package operator

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
)

// findWaiting fills in what waits, and the timers. A consumer that is no longer registered gets a row if it has any.
func (o *Operator) findWaiting(ctx context.Context, s *Status) error {
	found, err := postgres.Select(ctx, o.svc.DB, func(c *ConsumerStatus) []any {
		return []any{&c.Name, &c.Waiting, &c.inHand, &c.OldestWaitingSeconds, &c.Paused}
	}, `
		SELECT consumer, coalesce(stored, 0), coalesce(held, 0), coalesce(age, 0), since IS NOT NULL
		FROM (SELECT consumer COLLATE "default", count(*) AS stored, extract(epoch FROM now() - min(stored_at)) AS age
		      FROM millrace_waiting_messages GROUP BY 1) m
		FULL JOIN (SELECT consumer, sum(held) AS held FROM millrace_consumer_replicas
		           WHERE held > 0 AND seen_at > now() - interval '3 seconds' GROUP BY 1) r USING (consumer)
		FULL JOIN millrace_paused_consumers USING (consumer)`)
	if err != nil {
		return err
	}
	for _, w := range found {
		i := slices.IndexFunc(s.Consumers, func(c ConsumerStatus) bool { return c.Name == w.Name })
		if i < 0 {
			w.Problem = "messages wait for this consumer, but it is not registered"
			s.Consumers = append(s.Consumers, w)
			continue
		}
		c := &s.Consumers[i]
		c.Waiting = w.Waiting
		c.inHand = w.inHand
		c.OldestWaitingSeconds = w.OldestWaitingSeconds
		c.Paused = w.Paused
	}
	if s.Keys, err = o.troubles(ctx); err != nil {
		return err
	}
	s.Timers, err = o.summariseTimers(ctx)
	return err
}

// RunKey makes a waiting key due.
func (o *Operator) RunKey(ctx context.Context, consumer, key string) (Action, error) {
	return o.Record(ctx, "run", "the waiting key "+printable.Shorten(200, key)+" of "+consumer, func() (string, error) {
		return "any replica that runs the consumer takes it up within a second", o.makeDue(ctx, o.svc.FirstName(consumer), key)
	})
}

// CancelKey ends a key's wait. Its messages become dead letters, so none is lost.
// They may yet be applied, so they hold the key as any such letter does.
func (o *Operator) CancelKey(ctx context.Context, consumer, key string) (Action, error) {
	return o.Record(ctx, "cancel", "the waiting key "+printable.Shorten(200, key)+" of "+consumer, func() (string, error) {
		if c, registered := o.svc.Consumer(consumer); registered && !consume.HoldsOnCancel(c, key) {
			parked, err := o.cancelWait(ctx, c.Name, key, false)
			return fmt.Sprint(parked, " parked"), err
		}
		parked, err := o.cancelWait(ctx, o.svc.FirstName(consumer), key, true)
		return fmt.Sprint(parked, " parked; the key is held until its dead letters are replayed or discarded"), err
	})
}

// WaitingKey is a key with some of its messages.
type WaitingKey struct {
	Key
	Line []InLine `json:"line"`
}

// ShowKey returns a waiting key.
func (o *Operator) ShowKey(ctx context.Context, consumer, key string, skip, limit int) (k WaitingKey, err error) {
	if k.Key, err = o.getKey(ctx, o.svc.FirstName(consumer), key); err == nil {
		k.Line, err = o.lineOf(ctx, k.Key, skip, limit)
	}
	return k, o.svc.Explain(err)
}

// StateOf says why one of the key's messages has not been applied.
func (k WaitingKey) StateOf(m InLine) string {
	switch {
	case m.Place > 1:
		return "waits its turn"
	case m.Failing && k.Cause != "":
		return "fails: " + k.Cause
	}
	return "is next: " + cmp.Or(k.Cause, k.State())
}
