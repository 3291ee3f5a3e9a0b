// Package service wires the settings, the handler modules, the database and the
// brokers into one replica, and runs it.
package service

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"example.com/millrace/app/admin"
	"example.com/millrace/handlers"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub"
)

// Service is one replica. Making it connects to nothing.
type Service struct {
	Runtime  *handlers.Runtime
	Operator *admin.Operator

	// Brokers holds the current broker, then the previous one, as far as they are set.
	Brokers []*pubsub.Broker

	settings  Settings
	modules   []handlers.Module
	consumers []handlers.Consumer
	log       *slog.Logger

	// background is for the relay, the SQL backend and housekeeping, so that
	// they and the handlers cannot starve each other.
	background *sql.DB
}

// The errors for a command that lacks a setting it needs.
var (
	ErrNoDatabase = errors.New("DATABASE_URL is not set; set it like postgres://user:password@localhost:5432/db")
	ErrNoBroker   = errors.New("BROKER_URL is not set; set it like kafka://localhost:9092, amqp://guest:guest@localhost:5672 or sql://")
)

// New checks the settings and the modules. The URLs may be empty, for commands that need only one.
func New(settings Settings, modules []handlers.Module, log *slog.Logger) (_ *Service, err error) {
	if err := settings.check(); err != nil {
		return nil, err
	}
	s := &Service{settings: settings, modules: modules, log: log}
	if s.consumers, err = handlers.Consumers(modules...); err != nil {
		return nil, err
	}
	s.Runtime = &handlers.Runtime{
		Service: settings.ServiceName, MaxAttempts: settings.MaxAttempts, Timeout: settings.HandlerTimeout,
		Concurrency: settings.DatabasePool / 3, Log: log,
	}
	if url := settings.DatabaseURL; url != "" {
		s.Runtime.DB, err = postgres.Open(url, postgres.Options{Size: settings.DatabasePool, Timeout: settings.HandlerTimeout, Pooler: settings.DatabasePooler})
		if err == nil {
			s.background, err = postgres.Open(url, postgres.Options{Size: 8 + len(s.consumers), Pooler: settings.DatabasePooler})
		}
		if err != nil {
			return nil, fmt.Errorf("DATABASE_URL: %w", err)
		}
	}
	for i, url := range []string{settings.BrokerURL, settings.PreviousBrokerURL} {
		if url == "" {
			break
		}
		if url == "sql://" && s.background == nil {
			return nil, ErrNoDatabase
		}
		broker, err := pubsub.Open(pubsub.Config{URL: url, TopicPrefix: settings.TopicPrefix, DB: s.background, Log: log})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", brokerSettings[i], err)
		}
		s.Brokers = append(s.Brokers, broker)
	}
	s.Operator = &admin.Operator{Runtime: s.Runtime, Consumers: s.consumers, Brokers: s.Brokers, Group: s.Group}
	return s, nil
}

var brokerSettings = []string{"BROKER_URL", "PREVIOUS_BROKER_URL"}

// Group returns the name of a consumer's group or queue.
func (s *Service) Group(c handlers.Consumer) string { return s.settings.ServiceName + "." + c.Name }

// Migrate brings every package's tables up to date.
func (s *Service) Migrate(ctx context.Context) error {
	if s.settings.DatabaseURL == "" {
		return ErrNoDatabase
	}
	if err := postgres.Migrate(ctx, s.settings.DatabaseURL, s.settings.DatabasePooler, append(handlers.Schemas(s.modules...), admin.Schema)...); err != nil {
		return explainDatabase(err)
	}
	return nil
}

func explainDatabase(err error) error {
	switch {
	case postgres.IsRefused(err):
		return fmt.Errorf("DATABASE_URL: %w; check the user, the password, the database's name and sslmode", err)
	case postgres.IsTransient(err):
		return fmt.Errorf("DATABASE_URL: %w; check the address, and that PostgreSQL is running", err)
	}
	return err
}

// Declare creates the topics and queues of every consumer, also those that
// other replicas run. Until then RabbitMQ would drop their messages.
func (s *Service) Declare(ctx context.Context) error {
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	for _, c := range s.consumers {
		if err := s.Brokers[0].Declare(ctx, c.Topic, s.Group(c)); err != nil {
			return fmt.Errorf("BROKER_URL: %w", err)
		}
	}
	return nil
}

// selected returns the consumers that CONSUMERS names.
func (s *Service) selected() ([]handlers.Consumer, error) {
	var names []string
	for _, c := range s.consumers {
		names = append(names, c.Name)
	}
	wanted := strings.Fields(strings.Join(s.settings.Consumers, " "))
	for _, name := range wanted {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("CONSUMERS: there is no consumer %q; choose from %s", name, strings.Join(names, ","))
		}
	}
	return slices.DeleteFunc(slices.Clone(s.consumers), func(c handlers.Consumer) bool {
		return len(wanted) > 0 && !slices.Contains(wanted, c.Name)
	}), nil
}

// Close disconnects.
func (s *Service) Close() {
	for _, broker := range s.Brokers {
		broker.Close()
	}
	if s.background != nil {
		s.background.Close()
		s.Runtime.DB.Close()
	}
}
