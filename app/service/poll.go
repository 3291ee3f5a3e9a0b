package service

import (
	"context"

	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/due"
	"example.com/millrace/internal/store/timers"
)

// poll asks what is due, and passes that on to the consumers, the timers and the relay, until ctx ends.
func (s *Service) poll(ctx context.Context, started []*consume.Consumer) {
	for failures := 0; ctx.Err() == nil; {
		more, err := s.pollOnce(ctx, started)
		if err != nil && ctx.Err() == nil {
			s.config.Log.Warn("cannot see to waiting messages, timers and the outbox, will try again", "error", err)
			failures++
			pause.Backoff(ctx, failures)
			continue
		}
		if failures = 0; !more {
			pause.For(ctx, due.Interval)
		}
	}
}

func (s *Service) pollOnce(ctx context.Context, started []*consume.Consumer) (moreTimers bool, err error) {
	work, err := due.Ask(ctx, s.pools.chores, namesOf(s.selected))
	if err != nil {
		return false, err
	}
	for i, c := range started {
		c.Polled(work.Consumers[s.selected[i].Name])
	}
	var fired []timers.Fired
	if work.Timers {
		fired, err = timers.Fire(ctx, s.pools.chores)
		s.metrics.activity.addFired(fired)
	}
	if work.Outbox || len(fired) > 0 {
		s.relay.Wake()
	}
	return len(fired) == timers.Step, err
}
