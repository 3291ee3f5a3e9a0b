package service

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/crashwatch"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/outbox"
)

// drainTimeout leaves room in the 30 s that orchestrators allow after SIGTERM.
// Work that is cut off is rolled back and delivered again.
const drainTimeout = 20 * time.Second

// Run serves until ctx ends, and then drains. It waits for a database or broker
// that is away, and fails only on what waiting cannot mend. ready, if set, is
// called when the consumers start.
func (s *Service) Run(ctx context.Context, ready func()) error {
	if s.settings.DatabaseURL == "" {
		return ErrNoDatabase
	}
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	consumers, err := s.selected()
	if err != nil {
		return err
	}
	// The live heap is small and most of it is stacks, so the collector would run all the time.
	// It counts this, but nothing touches it, so it takes no memory itself.
	defer runtime.KeepAlive(make([]byte, 32<<20))

	relay := outbox.NewRelay(s.pools.relay, s.Brokers[0], s.log)
	metrics := s.metrics()
	s.Runtime.Observe = func(r consume.Report) {
		metrics.Observe(r)
		if r.Outcome == consume.Applied {
			relay.Wake()
		}
	}
	web, err := s.serveHTTP(metrics, relay.Wake)
	if err != nil {
		return err
	}
	defer web.close()

	databaseRefuses := func(err error) bool { return postgres.IsRefused(err) || !postgres.IsTransient(err) }
	mustNotShare := func(err error) bool { return databaseRefuses(err) && !errors.Is(err, errDevRuns) }
	if err := s.await(ctx, s.keepDevApart, mustNotShare); err != nil || ctx.Err() != nil {
		return err
	}
	if err := s.await(ctx, s.claimSchema, databaseRefuses); err != nil || ctx.Err() != nil {
		return err
	}
	var mayEmit bool
	admit := func(ctx context.Context) (err error) {
		mayEmit, err = s.Runtime.Ledger.Admit(ctx)
		return err
	}
	if err := s.await(ctx, admit, databaseRefuses); err != nil || ctx.Err() != nil {
		return err
	}
	for _, fault := range s.checkDatabase(ctx) {
		s.log.Warn("see the check command", "error", fault)
	}
	s.prepareFormats(ctx)
	web.serving.Store(mayEmit)
	brokerRefuses := func(err error) bool { return errors.Is(err, backend.ErrRefused) }
	declare := func(ctx context.Context) error {
		err := s.Declare(ctx)
		web.ready.Store(mayEmit && err != nil && !brokerRefuses(err)) // The API works while the broker is away.
		return err
	}
	if err := s.await(ctx, declare, brokerRefuses); err != nil || ctx.Err() != nil {
		return err
	}
	if err := s.await(ctx, s.Runtime.Ledger.Enter, databaseRefuses); err != nil || ctx.Err() != nil {
		return err
	}
	web.serving.Store(true)

	// These outlive ctx, to see the drain through.
	work, stop := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	announcer := s.Operator.NewAnnouncer(s.pools.chores, consumers)
	if crashing := announcer.Begin(ctx); crashing != nil {
		watch, stopWatching := crashwatch.Start(ctx, s.pools.handlers, crashing)
		defer stopWatching()
		s.Runtime.Watch = watch
	}
	running.Go(func() { announcer.Run(work) })
	var started []*consume.Consumer
	for _, spec := range consumers {
		c := s.Runtime.Start(spec)
		started = append(started, c)
		running.Go(func() { s.feed(work, c, spec) })
	}
	running.Go(func() { relay.Run(work) })
	running.Go(func() { metrics.Run(work, s.pools.chores) })
	running.Go(func() {
		timers.Run(ctx, s.pools.waking, s.log, func(fired []timers.Fired) {
			relay.Wake()
			metrics.NoteFired(fired)
		})
	})
	running.Go(func() { s.prune(ctx) })
	running.Go(func() { s.recoverCommits(ctx) })
	var background sync.WaitGroup
	for _, m := range s.modules {
		if m.Background != nil {
			background.Go(func() { s.keepRunning(ctx, m) })
		}
	}
	web.ready.Store(true)
	s.log.Info("ready",
		"broker", s.Brokers[0].String(), "api", web.api.Addr, "admin", web.admin.Addr, "settings", s.settings)
	if ready != nil {
		ready()
	}

	<-ctx.Done()
	s.log.Info("draining")
	web.ready.Store(false)
	deadline, cancel := context.WithTimeout(work, drainTimeout)
	defer cancel()
	var draining sync.WaitGroup
	draining.Go(func() { web.shutdown(deadline) })
	draining.Go(func() { contain.Wait(deadline, background.Wait) })
	for _, c := range started {
		draining.Go(func() { c.Drain(deadline) })
	}
	draining.Wait()
	return nil
}

// feed gives a consumer its messages from the brokers and from the database, until ctx ends. It then stops the consumer.
func (s *Service) feed(ctx context.Context, c *consume.Consumer, spec handlers.Consumer) {
	context.AfterFunc(ctx, c.Stop)
	defer c.Stop()
	c.BetweenRebuilds(ctx, s.pools.waking, func(ctx context.Context) {
		var sources sync.WaitGroup
		sources.Go(func() { c.Wake(ctx, s.pools.waking) })
		for _, broker := range s.Brokers {
			if spec.Schedule == nil {
				sources.Go(func() { broker.Consume(ctx, spec.Topic, s.Group(spec), c.Receive) })
			}
		}
		sources.Wait()
		<-ctx.Done()
	})
}

// await repeats step until it succeeds or ctx ends. It gives up on the third
// fatal error in a row: a connection that is cut during login looks like a refusal.
func (s *Service) await(ctx context.Context, step func(context.Context) error, fatal func(error) bool) error {
	for failures, refusals := 1, 0; ; failures++ {
		err := step(ctx)
		if err == nil || ctx.Err() != nil {
			return nil
		}
		if !fatal(err) {
			refusals = 0
			s.log.Warn("not ready, will try again", "error", err)
		} else if refusals++; refusals == 3 {
			return err
		}
		pause.Backoff(ctx, failures)
	}
}
