// Package pubsub turns a broker URL into a Watermill publisher and subscribers
// that lose nothing, keep each key's order, and reconnect by themselves.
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

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/kafka"
	"example.com/millrace/pubsub/rabbitmq"
	"example.com/millrace/pubsub/sqlbroker"
)

// Config says which broker to use.
type Config struct {
	// URL begins with kafka://, kafkas://, amqp://, amqps://, sql://, or a scheme given to [Register].
	URL string
	// TopicPrefix goes before every topic's name on the broker.
	TopicPrefix string
	// DB is for sql:// only. Each subscription holds one of its connections, so
	// it must be neither the handlers' pool nor the relay's.
	DB *sql.DB
	// Log gets the outages. Default: slog's default.
	Log *slog.Logger
	// Reporter, if set, hears of each group's stalls and losses.
	Reporter backend.Reporter
}

// Broker is a message.Publisher, and the source of subscribers.
type Broker struct {
	backend backend.Backend
	name    string
	prefix  string
	log     *slog.Logger
	report  backend.Reporter

	mu        sync.Mutex
	producers map[string]*producer // nil once closed
}

// Open checks the URL. It does not connect.
func Open(cfg Config) (*Broker, error) {
	b := &Broker{prefix: cfg.TopicPrefix, log: cfg.Log, producers: map[string]*producer{}}
	if b.log == nil {
		b.log = slog.Default()
	}
	u, err := backend.ParseURL(cfg.URL)
	if err == nil {
		b.name = u.Scheme + "://" + strings.Join(u.Hosts, ",")
		b.log = b.log.With("broker", b.name)
		switch u.Scheme {
		case "kafka", "kafkas":
			b.backend, err = kafka.New(u, b.log)
		case "amqp", "amqps":
			b.backend, err = rabbitmq.New(u)
		case "sql":
			b.backend, err = sqlbroker.New(u, cfg.DB)
		default:
			if plugin, ok := plugins.Load(u.Scheme); ok {
				b.backend = &plugged{Plugin: plugin.(Plugin), url: strings.TrimSpace(cfg.URL)}
			} else {
				err = errors.New("the scheme is unknown")
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w; write it like kafka://localhost:9092, amqp://guest:guest@localhost:5672 or sql://", err)
	}
	b.report = logged{cmp.Or[backend.Reporter](cfg.Reporter, backend.Unreported{}), b.log}
	if supervised, ok := b.backend.(backend.Supervised); ok {
		supervised.ReportTo(b.report)
	}
	return b, nil
}

// logged writes each loss to the log, whoever else hears of it.
type logged struct {
	backend.Reporter
	log *slog.Logger
}

func (l logged) Lost(group string, messages int64, cause string) {
	l.log.Error("messages were lost on the broker", "group", group, "atLeast", messages, "cause", cause)
	l.Reporter.Lost(group, messages, cause)
}

// String returns the scheme and hosts, without credentials.
func (b *Broker) String() string { return b.name }

// Bind sets how a group is fed, on a broker that has bindings. Call it before the group is used.
func (b *Broker) Bind(group string, binding backend.Binding) {
	if bindable, ok := b.backend.(backend.Bindable); ok {
		bindable.Bind(group, binding)
	}
}

// Declare creates the topic and, unless group is empty, the group's queue, if they are missing.
func (b *Broker) Declare(ctx context.Context, topic, group string) error {
	return b.backend.Declare(ctx, b.prefix+topic, group)
}

// Check finds what would keep the group from consuming, and changes nothing.
// The note is for what may be intended, such as a topic that has yet to be created.
func (b *Broker) Check(ctx context.Context, topic, group string) (note string, err error) {
	if supervised, ok := b.backend.(backend.Supervised); ok {
		return supervised.Check(ctx, b.prefix+topic, group)
	}
	return "", nil
}

// Backlog counts the messages that wait for the group. RabbitMQ leaves out
// those that a running consumer already holds.
func (b *Broker) Backlog(ctx context.Context, topic, group string) (int64, error) {
	return b.backend.Backlog(ctx, b.prefix+topic, group)
}

// Held counts the messages that this process has taken for the group and not finished, and that Backlog leaves out.
func (b *Broker) Held(group string) int64 {
	if holder, ok := b.backend.(backend.Holder); ok {
		return holder.Held(group)
	}
	return 0
}

// Delete removes a topic, its messages and its groups.
func (b *Broker) Delete(ctx context.Context, topic string, groups ...string) error {
	return b.backend.Delete(ctx, b.prefix+topic, groups)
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
