package service

import (
	"context"
	"errors"
	"sync"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/contain"
)

// Run consumes, relays and keeps time until ctx ends. It then drains for up to Config.DrainTimeout, and returns nil.
// It waits for a database or broker that is away, and fails only on what waiting cannot mend.
// The tables must be up to date, by [Service.Migrate] or by your own tool. A Service runs once.
func (s *Service) Run(ctx context.Context) error {
	switch {
	case s.config.DB == nil:
		return ErrNoDatabase
	case len(s.brokers) == 0:
		return ErrNoBroker
	case s.ran.Swap(true):
		return errors.New("this service has been run already; make another with New")
	}
	defer s.Close()
	defer s.ready.Store(false)
	if err := s.start(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	for _, hooks := range s.runtime.Hooks {
		if hooks.Start != nil {
			stop := hooks.Start(ctx, s.config.DB, namesOf(s.selected))
			defer stop()
		}
	}

	// These outlive ctx, to see the drain through.
	work, stop := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	replica := s.announce(ctx)
	running.Go(func() { s.keepAnnouncing(work, replica) })
	var started []*consume.Consumer
	for _, spec := range s.selected {
		c := s.runtime.Start(spec)
		started = append(started, c)
		running.Go(func() { s.feed(work, c, spec) })
	}
	running.Go(func() { s.relay.Run(work) })
	running.Go(func() { s.metrics.activity.keepSaving(work, s.pools.chores) })
	running.Go(func() { s.poll(work, started) })
	running.Go(func() { s.prune(ctx) })
	var background sync.WaitGroup
	for _, m := range s.config.Modules {
		if m.Background != nil {
			background.Go(func() { s.keepRunning(ctx, m) })
		}
	}
	s.ready.Store(true)
	close(s.started)

	<-ctx.Done()
	s.config.Log.Info("draining")
	s.ready.Store(false)
	deadline, cancel := context.WithTimeout(work, s.config.DrainTimeout)
	defer cancel()
	var draining sync.WaitGroup
	draining.Go(func() { contain.Wait(deadline, background.Wait) })
	for _, c := range started {
		draining.Go(func() { c.Drain(deadline) })
	}
	draining.Wait()
	return nil
}

// Started is closed once [Service.Run] has started the consumers.
func (s *Service) Started() <-chan struct{} { return s.started }

// feed gives a consumer its messages from the brokers or from its schedule, until ctx ends. It then stops the consumer.
func (s *Service) feed(ctx context.Context, c *consume.Consumer, spec handlers.Consumer) {
	context.AfterFunc(ctx, c.Stop)
	defer c.Stop()
	c.BetweenRebuilds(ctx, func(ctx context.Context) {
		if schedule := c.Schedule(); schedule != nil {
			schedule.Run(ctx, s.pools.chores)
			return
		}
		var sources sync.WaitGroup
		for _, broker := range s.brokers {
			sources.Go(func() { s.subscribe(ctx, broker, spec, c.Receive) })
		}
		sources.Wait()
	})
}
