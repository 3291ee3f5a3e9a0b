package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/internal/store/waiting"
)

// findWaiting fills in what waits, and the timers. A consumer that is no longer registered gets a row if it has any.
func (o *Operator) findWaiting(ctx context.Context, s *Status) error {
	found, err := postgres.Select(ctx, o.DB, func(c *ConsumerStatus) []any {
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
	if s.Keys, err = waiting.Troubles(ctx, o.DB); err != nil {
		return err
	}
	s.Timers, err = timers.Summarise(ctx, o.DB)
	return err
}

// SetPaused pauses or resumes a consumer on every replica. Handlers that are running finish.
func (o *Operator) SetPaused(ctx context.Context, consumer string, paused bool) (Action, error) {
	c, registered := o.consumer(consumer)
	if !registered {
		return Action{}, noConsumer(consumer)
	}
	consumer = c.Name
	a := Action{Action: "resume", Subject: "the consumer " + consumer}
	result := "it takes messages again"
	if paused {
		a.Action = "pause"
		result = "within a second no replica starts another of its messages"
	}
	err := o.record(ctx, &a, func() (string, error) { return result, waiting.SetPaused(ctx, o.DB, consumer, paused) })
	return a, err
}

// RunKey makes a waiting key due.
func (o *Operator) RunKey(ctx context.Context, consumer, key string) (Action, error) {
	a := Action{Action: "run", Subject: "the waiting key " + clip(200, key) + " of " + consumer}
	err := o.record(ctx, &a, func() (string, error) {
		return "any replica that runs the consumer takes it up within a second", waiting.RunNow(ctx, o.DB, o.FirstName(consumer), key)
	})
	return a, err
}

// CancelKey ends a key's wait. Its messages become dead letters, so none is lost.
// They may yet be applied, so they hold the key as any such letter does.
func (o *Operator) CancelKey(ctx context.Context, consumer, key string) (Action, error) {
	a := Action{Action: "cancel", Subject: "the waiting key " + clip(200, key) + " of " + consumer}
	err := o.record(ctx, &a, func() (string, error) {
		if c, registered := o.consumer(consumer); registered && !consume.HoldsOnCancel(c, key) {
			parked, err := waiting.Cancel(ctx, o.DB, c.Name, key)
			return fmt.Sprint(parked, " parked"), err
		}
		parked, err := waiting.CancelAndHold(ctx, o.DB, o.FirstName(consumer), key)
		return fmt.Sprint(parked, " parked; the key is held until its dead letters are replayed or discarded"), err
	})
	return a, err
}

// RunTimer makes a timer due.
func (o *Operator) RunTimer(ctx context.Context, t timers.Timer) (Action, error) {
	a := Action{Action: "run", Subject: "the timer " + clip(200, t.Name)}
	err := o.record(ctx, &a, func() (string, error) { return "any running replica fires it within a second", t.RunNow(ctx, o.DB) })
	return a, err
}

// CancelTimer withdraws a timer.
func (o *Operator) CancelTimer(ctx context.Context, t timers.Timer) (Action, error) {
	a := Action{Action: "cancel", Subject: "the timer " + clip(200, t.Name)}
	err := o.record(ctx, &a, func() (string, error) { return "it will not fire", t.Cancel(ctx, o.DB) })
	return a, err
}

// WaitingKey is a key with some of its messages.
type WaitingKey struct {
	waiting.Key
	Line []waiting.InLine `json:"line"`
}

// ShowKey returns a waiting key.
func (o *Operator) ShowKey(ctx context.Context, consumer, key string, skip, limit int) (k WaitingKey, err error) {
	if k.Key, err = waiting.Get(ctx, o.DB, o.FirstName(consumer), key); err == nil {
		k.Line, err = k.Key.Line(ctx, o.DB, skip, limit)
	}
	return k, err
}

// StateOf says why one of the key's messages has not been applied.
func (k WaitingKey) StateOf(m waiting.InLine) string {
	switch {
	case m.Place > 1:
		return "waits its turn"
	case m.Failing && k.Cause != "":
		return "fails: " + k.Cause
	}
	return "is next: " + cmp.Or(k.Cause, k.State())
}
