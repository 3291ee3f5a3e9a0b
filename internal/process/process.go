// Package process is the whole process: one replica of the core with every broker, format and
// extra in it, made from flags and the environment, with its own pool and its two listeners.
package process

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"example.com/millrace/app/check"
	"example.com/millrace/app/citus"
	"example.com/millrace/app/console"
	"example.com/millrace/app/crashwatch"
	"example.com/millrace/app/erase"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/connect"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub"
	_ "example.com/millrace/pubsub/all" // A setting can name any broker or format.
)

// Process is the service and its listeners. Making it connects to nothing.
type Process struct {
	*service.Service

	Runtime  *consume.Runtime
	Operator *operator.Operator
	Brokers  []*pubsub.Broker

	// Dev is nil unless the dev command runs the replica.
	Dev *Dev

	settings Settings
	db       *sql.DB // nil without DATABASE_URL
	setAside int     // how many of the connections are in other pools than db
	registry *prometheus.Registry
	log      *slog.Logger
}

// extras returns the modules that every process has besides its owner's.
func extras() []handlers.Module {
	return []handlers.Module{
		citus.Module(),
		crashwatch.Module(),
		erase.Module(),
		console.Module(),
	}
}

// New checks the settings and the modules. The URLs may be empty, for commands that need only one.
func New(settings Settings, owned []handlers.Module, log *slog.Logger, middleware ...message.HandlerMiddleware) (_ *Process, err error) {
	if err := settings.check(); err != nil {
		return nil, err
	}
	topicFormats, err := settings.topicFormats(owned)
	if err != nil {
		return nil, err
	}
	s := &Process{settings: settings, log: log, registry: prometheus.NewRegistry()}
	if settings.DatabaseURL != "" {
		if s.db, err = s.openPool(settings.DatabasePool); err != nil {
			return nil, fmt.Errorf("DATABASE_URL: %w", err)
		}
	}
	s.Service, err = service.New(service.Config{
		Name:              settings.ServiceName,
		Modules:           s.withOwnPools(slices.Concat(extras(), owned)),
		DB:                s.db,
		DatabaseName:      connect.Name(settings.DatabaseURL),
		BrokerURL:         settings.BrokerURL,
		Log:               log,
		Metrics:           s.registry,
		MetricLabels:      prometheus.Labels{},
		PreviousBrokerURL: settings.PreviousBrokerURL,
		TopicPrefix:       settings.TopicPrefix,
		Consumers:         strings.Fields(strings.Join(settings.Consumers, " ")),
		Middleware:        middleware,
		Authorize:         s.requireToken,
		TopicFormats:      topicFormats,
		SchemaRegistryURL: settings.SchemaRegistryURL,
		Retention:         settings.Retention,
		MaxAttempts:       settings.MaxAttempts,
		HandlerTimeout:    settings.HandlerTimeout,
		DrainTimeout:      settings.DrainTimeout,
		Connections:       settings.DatabasePool,
		Partial:           true,
	})
	if err != nil {
		s.Close()
		return nil, err
	}
	if s.db != nil {
		s.db.SetMaxOpenConns(settings.DatabasePool - s.setAside)
	}
	parts := s.Parts()
	s.Runtime, s.Brokers = parts.Runtime, parts.Brokers
	s.Operator = operator.New(s.Service)
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return s, nil
}

// Run migrates and serves until ctx ends, and then drains. ready, if set, is called when the consumers start.
func (s *Process) Run(ctx context.Context, ready func()) error {
	if s.db == nil {
		return service.ErrNoDatabase
	}
	if len(s.Brokers) == 0 {
		return service.ErrNoBroker
	}
	listeners, err := s.serveHTTP()
	if err != nil {
		return err
	}
	defer listeners.close()

	mustNotShare := func(err error) bool { return postgres.IsFinal(err) && !errors.Is(err, errDevRuns) }
	if err := pause.Await(ctx, s.log, s.keepDevApart, mustNotShare); err != nil || ctx.Err() != nil {
		return err
	}
	if err := pause.Await(ctx, s.log, s.Migrate, postgres.IsFinal); err != nil || ctx.Err() != nil {
		return err
	}
	for _, fault := range check.Database(ctx, s.Service) {
		s.log.Warn("see the check command", "error", fault)
	}
	listeners.migrated.Store(true)

	ended := make(chan error, 1)
	go func() { ended <- s.Service.Run(ctx) }()
	select {
	case err := <-ended:
		return err
	case <-s.Started():
	}
	s.log.Info("ready", "broker", s.Brokers[0].String(), "api", listeners.api.Addr, "admin", listeners.admin.Addr, "settings", s.settings)
	if ready != nil {
		ready()
	}
	<-ctx.Done()
	listeners.shutdown(ctx, s.settings.DrainTimeout)
	return <-ended
}

// Close disconnects.
func (s *Process) Close() {
	if s.Service != nil {
		s.Service.Close()
	}
	if s.db != nil {
		s.db.Close()
	}
}
