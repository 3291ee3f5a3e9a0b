package service

import (
	"cmp"
	"database/sql"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"

	"example.com/millrace/handlers"
	"example.com/millrace/pubsub/event"
)

// Config describes a service. Name, DB and BrokerURL are required, and any other zero value means the default.
// Errors call a field by the setting that app.Run has for it, such as BROKER_URL.
type Config struct {
	// Name begins the name of every group and queue, and is part of every id that a handler emits or mints. Keep it for good.
	Name string

	// Modules are what the service runs: the owner's, and any extras.
	Modules []handlers.Module

	// DB is the owner's pool, on lib/pq or pgx. The service changes nothing on it, and does not close it.
	// Its tables are in the first schema of the pool's search path. Give each service a schema of its own.
	DB *sql.DB

	// DatabaseName is what an operator's errors call the database, such as its host and name.
	DatabaseName string

	// BrokerURL is like kafka://localhost:9092. Import the broker's package to make its scheme known.
	BrokerURL string

	// Log gets failures and outages, but no payloads. Default: slog's default.
	Log *slog.Logger

	// Metrics is where the service registers its own. Default: nowhere.
	Metrics prometheus.Registerer

	// MetricLabels are added to each of them, so that services can share a registry.
	// Default: the label "service", with the name. An empty map adds none.
	MetricLabels prometheus.Labels

	// PreviousBrokerURL is consumed from too, while the service moves off it.
	PreviousBrokerURL string

	// TopicPrefix begins the name of every topic, group and queue.
	TopicPrefix string

	// Consumers names those that this replica runs. Default: all.
	Consumers []string

	// Middleware wraps every consumer, as [handlers.Options] describes for one.
	Middleware []message.HandlerMiddleware

	// Authorize, if set, wraps every route but those with the option NoAPIToken, which authenticate themselves.
	Authorize func(http.Handler) http.Handler

	// TopicFormats names topics' formats, and goes over what the modules say. Import a format's package to make its name known.
	TopicFormats map[string]string

	// SchemaRegistryURL is for the formats that use a registry.
	SchemaRegistryURL string

	// Retention is how long markers and HTTP keys are kept. Default: 14 days.
	Retention time.Duration

	// MaxAttempts is how often a failing handler runs before its message is parked. Default: 5.
	MaxAttempts int

	// HandlerTimeout limits one call of a handler or a route. Default: 30 s.
	HandlerTimeout time.Duration

	// DrainTimeout is how long Run waits for running work once its context has ended. What is cut off is rolled back, and
	// delivered again. Default: 20 s, which leaves room in the 30 s that orchestrators allow after SIGTERM.
	DrainTimeout time.Duration

	// Connections is the most of DB's that the service uses at once. Default: DB's own limit, or 28 if it has none.
	Connections int

	// Partial lets DB or BrokerURL be missing, for a command that needs only the other. Such a service cannot run.
	Partial bool
}

// The errors for work that lacks a setting it needs.
var (
	ErrNoDatabase = errors.New("DATABASE_URL is not set; set it like postgres://user:password@localhost:5432/db")
	ErrNoBroker   = errors.New("BROKER_URL is not set; set it like " +
		"kafka://localhost:9092, amqp://guest:guest@localhost:5672 or sql://")
)

func (c Config) withDefaults() Config {
	c.Log = cmp.Or(c.Log, slog.Default())
	if c.Metrics == nil {
		c.Metrics = prometheus.NewRegistry()
	}
	if c.MetricLabels == nil {
		c.MetricLabels = prometheus.Labels{"service": c.Name}
	}
	c.Metrics = prometheus.WrapRegistererWith(c.MetricLabels, c.Metrics)
	c.Retention = cmp.Or(c.Retention, 14*24*time.Hour)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 5)
	c.HandlerTimeout = cmp.Or(c.HandlerTimeout, 30*time.Second)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 20*time.Second)
	if c.DB != nil {
		c.Connections = cmp.Or(c.Connections, c.DB.Stats().MaxOpenConnections)
	}
	c.Connections = cmp.Or(c.Connections, 28)
	return c
}

func (c Config) check() error {
	const letters = "up to 100 letters, digits, dots, dashes and underscores"
	switch {
	case event.CheckName(c.Name) != nil || strings.HasPrefix(c.Name+".", "amq."):
		return errors.New("SERVICE_NAME must be " + letters + ", and not amq, like billing; in Go it is Config.Name")
	case c.DB == nil && !c.Partial:
		return errors.New("the field DB is nil; give the service a *sql.DB for PostgreSQL")
	case c.BrokerURL == "" && !c.Partial:
		return errors.New("the field BrokerURL is empty; set it like kafka://localhost:9092, and import that broker's package")
	case c.Retention < time.Millisecond:
		return errors.New("RETENTION must be a positive duration, like 336h")
	case c.HandlerTimeout < time.Millisecond || c.HandlerTimeout > 24*time.Hour:
		return errors.New("HANDLER_TIMEOUT must be a positive duration of up to 24h, like 30s")
	case c.DrainTimeout < time.Millisecond:
		return errors.New("DRAIN_TIMEOUT must be a positive duration, like 20s")
	case c.MaxAttempts < 1:
		return errors.New("MAX_ATTEMPTS must be at least 1, like 5")
	case c.PreviousBrokerURL != "" && c.PreviousBrokerURL == c.BrokerURL:
		return errors.New("PREVIOUS_BROKER_URL is the same as BROKER_URL: name the other broker, or unset it")
	case c.TopicPrefix != "" && event.CheckName(c.TopicPrefix) != nil || strings.HasPrefix(c.TopicPrefix, "amq."):
		return errors.New("TOPIC_PREFIX must be " + letters + ", and not amq., like staging-")
	}
	return nil
}
