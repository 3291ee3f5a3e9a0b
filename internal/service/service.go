// Package service wires the settings, the handler modules, the database and the
// brokers into one replica, and runs it.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/admin"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/health"
	"example.com/millrace/internal/ledger"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
)

// Service is one replica. Making it connects to nothing.
type Service struct {
	Runtime  *consume.Runtime
	Operator *admin.Operator

	// Brokers holds the current broker, then the previous one, as far as they are set.
	Brokers []*pubsub.Broker

	// Dev is nil unless the dev command runs the replica.
	Dev *Dev

	settings  Settings
	modules   []handlers.Module
	consumers []handlers.Consumer
	log       *slog.Logger

	pools   pools
	metrics func() *admin.Metrics
}

// The errors for a command that lacks a setting it needs.
var (
	ErrNoDatabase = errors.New("DATABASE_URL is not set; set it like postgres://user:password@localhost:5432/db")
	ErrNoBroker   = errors.New("BROKER_URL is not set; set it like " +
		"kafka://localhost:9092, amqp://guest:guest@localhost:5672 or sql://")
)

// New checks the settings and the modules. The URLs may be empty, for commands that need only one.
func New(settings Settings, owned []handlers.Module, log *slog.Logger) (_ *Service, err error) {
	if err := cmp.Or(settings.check(), checkPoolSize(settings.DatabasePool, owned)); err != nil {
		return nil, err
	}
	s := &Service{settings: settings, modules: owned, log: log}
	if s.consumers, err = modules.Consumers(owned...); err != nil {
		return nil, err
	}
	board := &health.Board{}
	s.Runtime = &consume.Runtime{
		Service:     settings.ServiceName,
		Consumers:   s.consumers,
		MaxAttempts: settings.MaxAttempts,
		Timeout:     settings.HandlerTimeout,
		Concurrency: settings.DatabasePool,
		Log:         log,
		System:      messagingSystem(settings.BrokerURL),
		Health:      board,
	}
	if s.Runtime.Formats, err = s.formats(); err != nil {
		return nil, err
	}
	if settings.DatabaseURL != "" {
		if s.pools, err = openPools(settings, owned, s.consumers); err != nil {
			return nil, err
		}
	}
	s.Runtime.DB = s.pools.handlers
	s.Runtime.OwnDB = s.pools.consumers
	s.Runtime.Emits = modules.Emits(owned...)
	s.Runtime.Ledger = ledger.New(s.pools.waking, settings.ServiceName, s.consumers, s.Runtime.Emits)
	s.metrics = sync.OnceValue(func() *admin.Metrics { return admin.NewMetrics(s.Operator) })

	for i, url := range []string{settings.BrokerURL, settings.PreviousBrokerURL} {
		if url == "" {
			break
		}
		if isSQL(url) && settings.DatabaseURL == "" {
			return nil, ErrNoDatabase
		}
		broker, err := pubsub.Open(pubsub.Config{
			URL: url, TopicPrefix: settings.TopicPrefix, DB: s.pools.broker, Log: log,
			Reporter: brokerReports{brokerSettings[i], settings.ServiceName, board, s.metrics},
		})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", brokerSettings[i], err)
		}
		for _, c := range s.consumers {
			if binding := c.Options.Binding; binding != nil {
				broker.Bind(s.Group(c), backend.Binding(*binding))
			}
			if at := c.Options.StartAt; !at.IsZero() && broker.StartAt(s.Group(c), at) != nil && i == 0 {
				return nil, fmt.Errorf("the consumer %s has the option StartAt, but %w. Remove the option: "+
					"a new consumer gets what is published once its queue is made", c.PresentName, backend.ErrNoHistory)
			}
		}
		s.Brokers = append(s.Brokers, broker)
	}
	s.Operator = &admin.Operator{
		Runtime:      s.Runtime,
		Consumers:    s.consumers,
		Brokers:      s.Brokers,
		Group:        s.Group,
		Modules:      owned,
		DB:           s.pools.operator,
		DatabaseName: postgres.Name(settings.DatabaseURL),
		Budget:       s.pools.budget,
		Health:       board,
	}
	return s, nil
}

// messagingSystem returns OpenTelemetry's name for a broker.
func messagingSystem(url string) string {
	scheme, _, _ := strings.Cut(url, "://")
	names := map[string]string{"kafkas": "kafka", "amqp": "rabbitmq", "amqps": "rabbitmq", "sql": "postgresql"}
	return cmp.Or(names[scheme], scheme)
}

var brokerSettings = []string{"BROKER_URL", "PREVIOUS_BROKER_URL"}

// Group returns the name of a consumer's group or queue. A broker puts TOPIC_PREFIX before it, as before a topic.
func (s *Service) Group(c handlers.Consumer) string { return s.settings.ServiceName + "." + c.Name }

// Migrate brings every package's tables up to date.
func (s *Service) Migrate(ctx context.Context) error {
	if s.settings.DatabaseURL == "" {
		return ErrNoDatabase
	}
	return explainDatabase(postgres.Migrate(ctx, s.settings.DatabaseURL, s.settings.DatabasePooler, s.schemas()...))
}

func (s *Service) schemas() []postgres.Schema {
	return append(modules.Schemas(s.modules...), admin.Schema, backend.Schema)
}

func explainDatabase(err error) error {
	if postgres.IsTransient(err) {
		return fmt.Errorf("DATABASE_URL: %w", postgres.Explain(err))
	}
	return err
}

// Declare creates the topics and queues of every consumer, also those that
// other replicas run. Until then RabbitMQ would drop their messages.
func (s *Service) Declare(ctx context.Context) error {
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	for _, c := range s.subscribers() {
		if err := s.Brokers[0].Declare(ctx, c.Topic, s.Group(c)); err != nil {
			return fmt.Errorf("BROKER_URL: %w", err)
		}
	}
	return nil
}

// subscribers returns the consumers that have a topic, and not a schedule.
func (s *Service) subscribers() []handlers.Consumer {
	return slices.DeleteFunc(slices.Clone(s.consumers), func(c handlers.Consumer) bool { return c.Topic == "" })
}

// selected returns the consumers that CONSUMERS names.
func (s *Service) selected() ([]handlers.Consumer, error) {
	names := namesOf(s.consumers)
	wanted := strings.Fields(strings.Join(s.settings.Consumers, " "))
	for _, name := range wanted {
		if !slices.Contains(names, s.Operator.FirstName(name)) {
			return nil, fmt.Errorf("CONSUMERS: there is no consumer %q; choose from %s", name, strings.Join(names, ","))
		}
	}
	return slices.DeleteFunc(slices.Clone(s.consumers), func(c handlers.Consumer) bool {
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

// Close disconnects.
func (s *Service) Close() {
	for _, broker := range s.Brokers {
		broker.Close()
	}
	s.pools.close()
}

// CheckEnvironment fails unless both URLs are set, and the database answers and belongs to this TOPIC_PREFIX.
// Under another prefix, a command would look at other topics than the service's.
func (s *Service) CheckEnvironment(ctx context.Context) error {
	if s.settings.DatabaseURL == "" {
		return ErrNoDatabase
	}
	if len(s.Brokers) == 0 {
		return ErrNoBroker
	}
	if err := s.Operator.Ping(ctx); err != nil {
		return err
	}
	return s.checkPrefix(ctx)
}
