// Package pubsub turns a broker URL into a [Broker], which publishes and consumes. It
// loses nothing, keeps each key's order, and reconnects by itself.
//
// It links no broker. Import the one that you use, or pubsub/all:
//
//	import _ "example.com/millrace/pubsub/kafka"
package pubsub

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// Config says which broker to use.
type Config struct {
	// URL begins with kafka://, kafkas://, amqp://, amqps://, sql://, or a scheme given to [Register].
	URL string
	// TopicPrefix goes before the name of every topic and group on the broker.
	TopicPrefix string
	// DB is where sql:// keeps its messages. Each subscription then holds one of its connections,
	// so it must be neither the handlers' pool nor the relay's. Other brokers can do without
	// it. They use the core's tables to see what was lost while no replica ran.
	DB *sql.DB
	// Log gets the outages. Default: slog's default.
	Log *slog.Logger
	// Reporter, if set, hears of each group's stalls and losses.
	Reporter backend.Reporter
}

// Broker is a message.Publisher. Package subscriber makes a message.Subscriber of it.
type Broker struct {
	driver  backend.Driver
	backend backend.Backend
	name    string
	prefix  string
	env     backend.Env

	mu        sync.Mutex
	producers map[string]*producer // nil once closed
}

// Open checks the URL. It does not connect.
func Open(cfg Config) (*Broker, error) {
	b, err := open(cfg)
	if err != nil && !errors.Is(err, backend.ErrNotLinked) && !errors.Is(err, backend.ErrNoDatabase) {
		return nil, fmt.Errorf("%w; write it like kafka://localhost:9092, amqp://guest:guest@localhost:5672 or sql://", err)
	}
	return b, err
}

func open(cfg Config) (*Broker, error) {
	u, err := backend.ParseURL(cfg.URL)
	if err != nil {
		return nil, err
	}
	driver, err := driverFor(u.Scheme)
	if err != nil {
		return nil, err
	}
	b := &Broker{
		driver:    driver,
		name:      u.Scheme + "://" + strings.Join(u.Hosts, ","),
		prefix:    cfg.TopicPrefix,
		producers: map[string]*producer{},
	}
	log := cmp.Or(cfg.Log, slog.Default()).With("broker", b.name)
	b.env = backend.Env{
		Prefix:  b.prefix,
		DB:      postgres.New(cfg.DB),
		Adopted: map[string]string{},
		Starts:  map[string]time.Time{},
		Log:     log,
		Report:  reporter{cfg.Reporter, b.prefix, log},
	}
	if b.backend, err = driver.Open(u, b.env); err != nil {
		return nil, err
	}
	return b, nil
}

// InDatabase reports whether the broker keeps its messages in the service's database.
func (b *Broker) InDatabase() bool { return b.driver.Storage != nil }

// reporter logs each loss, and passes reports on under the group's name without the prefix.
type reporter struct {
	to     backend.Reporter // may be nil
	prefix string
	log    *slog.Logger
}

func (r reporter) Problem(group string, err error) {
	if r.to != nil {
		r.to.Problem(strings.TrimPrefix(group, r.prefix), err)
	}
}

func (r reporter) Lost(group string, messages int64, cause string) {
	r.log.Error("messages were lost on the broker", "group", group, "atLeast", messages, "cause", cause)
	if r.to != nil {
		r.to.Lost(strings.TrimPrefix(group, r.prefix), messages, cause)
	}
}

// Backend is for package manage. It wants [backend.Env.Prefix] before each topic and group.
func (b *Broker) Backend() (backend.Backend, backend.Env) { return b.backend, b.env }

// String returns the scheme and hosts, without credentials.
func (b *Broker) String() string { return b.name }

// Bind sets how a group is fed, on a broker that has bindings. Call it before the group is used.
func (b *Broker) Bind(group string, binding backend.Binding) {
	if bindable, ok := b.backend.(backend.Bindable); ok {
		bindable.Bind(b.prefix+group, binding)
	}
}

// Declare creates the topic and, unless group is empty, the group's queue, if they are missing.
func (b *Broker) Declare(ctx context.Context, topic, group string) error {
	if _, err := b.declare(ctx, topic, group); !errors.Is(err, backend.ErrNotYet) {
		return err
	}
	return nil
}

// declare also returns what [backend.Starter.Start] does.
func (b *Broker) declare(ctx context.Context, topic, group string) (notBefore time.Time, err error) {
	topic = b.prefix + topic
	if group == "" {
		return notBefore, b.backend.Declare(ctx, topic, "")
	}
	if at, hasStart := b.env.Starts[b.prefix+group]; hasStart {
		if err := b.backend.Declare(ctx, topic, ""); err != nil {
			return notBefore, err
		}
		if notBefore, err = b.backend.(backend.Starter).Start(ctx, topic, b.prefix+group, at); err != nil {
			return notBefore, fmt.Errorf("start %s at its time: %w", b.prefix+group, err)
		}
	}
	return notBefore, b.backend.Declare(ctx, topic, b.prefix+group)
}

// Backlog counts the messages that wait for the group. RabbitMQ leaves out
// those that a running consumer already holds.
func (b *Broker) Backlog(ctx context.Context, topic, group string) (int64, error) {
	return b.backend.Backlog(ctx, b.prefix+topic, b.prefix+group)
}

// Held counts the messages that this process has taken for the group and not finished, and that Backlog leaves out.
func (b *Broker) Held(group string) int64 {
	if holder, ok := b.backend.(backend.Holder); ok {
		return holder.Held(b.prefix + group)
	}
	return 0
}

// Ping checks that the broker answers.
func (b *Broker) Ping(ctx context.Context) error { return b.backend.Ping(ctx) }

// Close waits for running sends and disconnects. Close subscribers first.
func (b *Broker) Close() error {
	b.mu.Lock()
	producers := b.producers
	b.producers = nil
	b.mu.Unlock()
	for _, p := range producers {
		p.mu.Lock()
		p.disconnect()
		p.mu.Unlock()
	}
	return b.backend.Close()
}
