// Package service is the whole process: one replica of the core with every broker, format and
// extra in it, made from flags and the environment, with its own pool and its two listeners.
package service

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"example.com/millrace/app/check"
	"example.com/millrace/app/crashwatch"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/admin"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/erase"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub"
	_ "example.com/millrace/pubsub/all" // A setting can name any broker or format.
)

// Service is one process. Making it connects to nothing.
type Service struct {
	*service.Service

	Runtime  *consume.Runtime
	Operator *admin.Operator
	Brokers  []*pubsub.Broker

	// Dev is nil unless the dev command runs the replica.
	Dev *Dev

	settings Settings
	db       *sql.DB // nil without DATABASE_URL
	registry *prometheus.Registry
	log      *slog.Logger
}

// The errors for a command that lacks a setting it needs.
var ErrNoDatabase, ErrNoBroker = service.ErrNoDatabase, service.ErrNoBroker

// extras returns the modules that every process has besides its owner's.
func extras() []handlers.Module {
	return []handlers.Module{
		crashwatch.Module(),
		{Name: "millrace_erase", Migrations: erase.Schema.Files},
		{Name: "millrace_admin", Migrations: admin.Schema.Files},
	}
}

// New checks the settings and the modules. The URLs may be empty, for commands that need only one.
func New(settings Settings, owned []handlers.Module, log *slog.Logger, middleware ...message.HandlerMiddleware) (_ *Service, err error) {
	if err := settings.check(); err != nil {
		return nil, err
	}
	topicFormats, err := settings.topicFormats(owned)
	if err != nil {
		return nil, err
	}
	s := &Service{settings: settings, log: log, registry: prometheus.NewRegistry()}
	if settings.DatabaseURL != "" {
		if s.db, err = postgres.Open(settings.DatabaseURL, postgres.Options{
			Size: settings.DatabasePool, Timeout: settings.HandlerTimeout, Pooler: settings.DatabasePooler, Primary: true,
		}); err != nil {
			return nil, fmt.Errorf("DATABASE_URL: %w", err)
		}
	}
	s.Service, err = service.New(service.Config{
		Name:              settings.ServiceName,
		Modules:           slices.Concat(extras(), owned),
		DB:                s.db,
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
		Connections:       settings.DatabasePool,
		Partial:           true,
	})
	if err != nil {
		s.Close()
		return nil, err
	}
	parts := s.Parts()
	s.Runtime, s.Brokers = parts.Runtime, parts.Brokers
	s.Operator = &admin.Operator{
		Runtime:      parts.Runtime,
		Consumers:    parts.Consumers,
		Brokers:      parts.Brokers,
		Group:        s.Group,
		Modules:      owned,
		DB:           parts.DB,
		DatabaseName: postgres.Name(settings.DatabaseURL),
		Health:       parts.Runtime.Health,
	}
	s.registry.MustRegister(admin.Gauges(s.Operator), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return s, nil
}

// Migrate brings every table up to date, on connections of its own that wait for as long as that takes.
func (s *Service) Migrate(ctx context.Context) error {
	if s.db == nil {
		return ErrNoDatabase
	}
	return postgres.ExplainSetting(postgres.Migrate(ctx, s.settings.DatabaseURL, s.settings.DatabasePooler, s.schemas()...))
}

// Run migrates and serves until ctx ends, and then drains. ready, if set, is called when the consumers start.
func (s *Service) Run(ctx context.Context, ready func()) error {
	if s.db == nil {
		return ErrNoDatabase
	}
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	web, err := s.serveHTTP()
	if err != nil {
		return err
	}
	defer web.close()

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
	web.migrated.Store(true)

	ended := make(chan error, 1)
	go func() { ended <- s.Service.Run(ctx) }()
	select {
	case err := <-ended:
		return err
	case <-s.Started():
	}
	s.log.Info("ready", "broker", s.Brokers[0].String(), "api", web.api.Addr, "admin", web.admin.Addr, "settings", s.settings)
	if ready != nil {
		ready()
	}
	go s.recoverCommits(ctx)
	<-ctx.Done()
	web.shutdown(ctx)
	return <-ended
}

// Check prints what the check command does. ofProcess are further checks of the settings.
func (s *Service) Check(ctx context.Context, out io.Writer, ofProcess ...func() error) error {
	return check.Run(ctx, s.Service, out, ofProcess...)
}

// CheckEnvironment fails unless both URLs are set, and the database answers and belongs to this TOPIC_PREFIX.
// Under another prefix, a command would look at other topics than the service's.
func (s *Service) CheckEnvironment(ctx context.Context) error {
	if s.db == nil {
		return ErrNoDatabase
	}
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	if err := s.Operator.Ping(ctx); err != nil {
		return err
	}
	return s.CheckPrefix(ctx)
}

// Close disconnects.
func (s *Service) Close() {
	if s.Service != nil {
		s.Service.Close()
	}
	if s.db != nil {
		s.db.Close()
	}
}
