// Package service is the engine as a value, to put inside a program of your own. It runs the modules' consumers,
// the relay, timers and schedules on your pool. It reads no flag or variable, sets nothing global, and listens nowhere.
//
//	import _ "example.com/millrace/pubsub/kafka" // makes kafka:// known
//
//	svc, err := service.New(service.Config{Name: "billing", Modules: modules, DB: db, BrokerURL: url})
//	err = svc.Migrate(ctx)
//	mux.Handle("/billing/", http.StripPrefix("/billing", svc.Handler()))
//	err = svc.Run(ctx)
//
// The packages beside this one are extras, which it does not know of. For a whole program with all of them, see app.Run.
package service

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/outbox"
)

// Service is one replica. Its methods may be called from any goroutine.
type Service struct {
	config    Config
	consumers []handlers.Consumer // all that the modules have
	selected  []handlers.Consumer // those that this replica runs

	pools   pools
	brokers []*pubsub.Broker // the current one, then the previous one, as far as they are set
	runtime *consume.Runtime
	relay   *outbox.Relay
	metrics *metrics
	routes  http.Handler

	admission *semaphore.Weighted
	admitted  atomic.Bool   // The build may emit.
	ran       atomic.Bool   // Run has been called.
	ready     atomic.Bool   // It may be sent requests.
	started   chan struct{} // is closed when the consumers start
	closing   sync.Once
}

// New checks the configuration and the modules. It connects to nothing.
func New(config Config) (_ *Service, err error) {
	config = config.withDefaults()
	if err := config.check(); err != nil {
		return nil, err
	}
	s := &Service{config: config, admission: semaphore.NewWeighted(1), started: make(chan struct{})}
	if s.consumers, err = modules.Consumers(config.Modules...); err != nil {
		return nil, err
	}
	if s.selected, err = selectConsumers(s.consumers, config.Consumers); err != nil {
		return nil, err
	}
	if s.pools, err = sharePool(config, s.selected); err != nil {
		return nil, err
	}
	if s.runtime, err = s.newRuntime(); err != nil {
		return nil, err
	}
	if s.metrics, err = newMetrics(config, s.consumers); err != nil {
		return nil, err
	}
	if s.routes, err = s.newRoutes(); err != nil {
		return nil, err
	}
	if err := s.openBrokers(); err != nil {
		s.Close()
		return nil, err
	}
	if config.DB != nil && len(s.brokers) > 0 {
		s.relay = outbox.NewRelay(s.pools.relay, relayRounds(config), s.brokers[0], config.Log)
	}
	return s, nil
}

func (s *Service) newRuntime() (*consume.Runtime, error) {
	formats, err := s.config.formats()
	if err != nil {
		return nil, err
	}
	emits := modules.Emits(s.config.Modules...)
	return &consume.Runtime{
		DB:          s.pools.handlers,
		OwnDB:       s.pools.consumers,
		Service:     s.config.Name,
		Consumers:   s.consumers,
		Emits:       emits,
		Ledger:      ledger.New(s.pools.chores, s.config.Name, s.consumers, emits),
		Formats:     formats,
		MaxAttempts: s.config.MaxAttempts,
		Timeout:     s.config.HandlerTimeout,
		Concurrency: s.config.Connections,
		Middleware:  s.config.Middleware,
		Hooks:       modules.Hooks(s.config.Modules...),
		Log:         s.config.Log,
		System:      pubsub.DriverOf(s.config.BrokerURL).System,
		Observe:     s.observe,
		Health:      &consume.Health{},
	}, nil
}

// observe hears of every outcome, also of an operator's replay in a service that is not running.
func (s *Service) observe(r consume.Report) {
	s.metrics.observe(r)
	if (r.Outcome == scheduler.Applied || r.Outcome == scheduler.GivenUp) && s.relay != nil {
		s.relay.Wake()
	}
}

func (c Config) formats() (map[string]event.Format, error) {
	names, own, err := modules.Formats(c.Modules...)
	if err != nil {
		return nil, err
	}
	maps.Copy(names, c.TopicFormats)
	formats, err := format.ForTopics(names, own, format.Settings{SchemaRegistryURL: c.SchemaRegistryURL, TopicPrefix: c.TopicPrefix})
	if err != nil {
		return nil, fmt.Errorf("TOPIC_FORMATS: %w", err)
	}
	return formats, nil
}

// selectConsumers returns those that are wanted, by their first or their present name, or else all.
func selectConsumers(all []handlers.Consumer, wanted []string) ([]handlers.Consumer, error) {
	for _, name := range wanted {
		if !slices.ContainsFunc(all, func(c handlers.Consumer) bool { return c.Name == name || c.PresentName == name }) {
			return nil, fmt.Errorf("CONSUMERS: there is no consumer %q; choose from %s", name, strings.Join(namesOf(all), ","))
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(c handlers.Consumer) bool {
		return len(wanted) > 0 && !slices.Contains(wanted, c.Name) && !slices.Contains(wanted, c.PresentName)
	}), nil
}

func namesOf(consumers []handlers.Consumer) []string {
	names := make([]string, len(consumers))
	for i, c := range consumers {
		names[i] = c.Name
	}
	return names
}

// Close disconnects from the brokers, and leaves the pool open. [Service.Run] does that when it returns,
// so only a service that is never run needs it.
func (s *Service) Close() {
	s.closing.Do(func() {
		for _, broker := range s.brokers {
			broker.Close()
		}
	})
}

// Parts are what an extra that acts on a whole service works with.
type Parts struct {
	// Config has its defaults filled in. Its Metrics adds the service's labels.
	Config Config

	// Consumers are all that the modules have, whichever this replica runs.
	Consumers []handlers.Consumer

	// Brokers holds the current broker, then the previous one, as far as they are set.
	Brokers []*pubsub.Broker

	// DB is the share of the pool for an operator's questions, which neither hold up handlers nor wait for them.
	DB *postgres.DB

	// Runtime runs a consumer outside its subscription, such as for a replay. It is for this project's own extras, and may change.
	Runtime *consume.Runtime

	// SaveActivity lets status count what Runtime has done. A running service does that each second.
	SaveActivity func(context.Context)
}

// Parts returns them.
func (s *Service) Parts() Parts {
	return Parts{
		Config: s.config, Consumers: s.consumers, Brokers: s.brokers, DB: s.pools.operator, Runtime: s.runtime,
		SaveActivity: func(ctx context.Context) { s.metrics.activity.save(ctx, s.pools.chores) },
	}
}
