// Package sqlbroker makes sql:// known, which is watermill-sql over a log in the
// service's own database. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/sqlbroker"
package sqlbroker

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the log's tables.
var Schema = postgres.Schema{Name: "broker", Files: migrations}

type database struct {
	backend.Env
	poller *poller
}

func init() {
	storage := &backend.Storage{Schema: Schema, Prune: Prune}
	backend.Register(backend.Driver{Open: open, System: "postgresql", Storage: storage}, "sql")
}

func open(u backend.URL, env backend.Env) (backend.Backend, error) {
	if len(u.Hosts) > 0 || u.User != "" || u.Path != "" || len(u.Options) > 0 {
		return nil, errors.New("nothing follows sql://, which uses the service's own database")
	}
	if env.DB == nil {
		return nil, backend.ErrNoDatabase
	}
	return &database{
		Env:    env,
		poller: &poller{db: env.DB, soon: make(chan struct{}, 1), listeners: map[chan standing]feed{}},
	}, nil
}

// Declare looks before it writes, because a write would wait for whoever has locked that row.
// A group whose offset lies past the end of its topic starts again from the oldest message.
// The row under the group's former name hands its offset over, and goes, since it would hold up pruning.
func (d *database) Declare(ctx context.Context, topic, group string) error {
	_, err := d.DB.ExecContext(ctx, `
		WITH topic AS (
			INSERT INTO millrace_broker_topics
			SELECT $1, (SELECT coalesce(max(position), 0) FROM millrace_broker_messages WHERE topic = $1)
			WHERE NOT EXISTS (SELECT FROM millrace_broker_topics WHERE topic = $1)
			ON CONFLICT DO NOTHING
			RETURNING head),
		rewound AS (
			UPDATE millrace_broker_offsets SET position = 0
			WHERE topic = $1 AND position > coalesce((SELECT head FROM millrace_broker_topics WHERE topic = $1), (TABLE topic))),
		former AS (
			DELETE FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group = $3 RETURNING position)
		INSERT INTO millrace_broker_offsets SELECT $1, $2, coalesce((TABLE former), 0)
		WHERE $2 <> '' AND NOT EXISTS (SELECT FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group = $2)
		ON CONFLICT DO NOTHING`, topic, group, d.FormerName(group))
	return err
}

func (d *database) Backlog(ctx context.Context, topic, group string) (backlog int64, err error) {
	err = d.DB.QueryRowContext(ctx, `
		SELECT coalesce(max(position) - greatest(min(position) - 1,
			(SELECT max(position) FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group IN ($2, $3))), 0)
		FROM millrace_broker_messages WHERE topic = $1`, topic, group, d.FormerName(group)).Scan(&backlog)
	return backlog, err
}

func (d *database) Delete(ctx context.Context, topic string, _ []string) error {
	_, err := d.DB.ExecContext(ctx, `
		WITH messages AS (DELETE FROM millrace_broker_messages WHERE topic = $1),
			offsets AS (DELETE FROM millrace_broker_offsets WHERE topic = $1)
		DELETE FROM millrace_broker_topics WHERE topic = $1`, topic)
	return err
}

func (d *database) Ping(ctx context.Context) error { return d.DB.PingContext(ctx) }
func (*database) Close() error                     { return nil }

type producer struct {
	*wsql.Publisher
	topic     string
	published func()
}

func (d *database) Producer(_ context.Context, topic string) (backend.Producer, error) {
	publisher, err := wsql.NewPublisher(executor{d.DB}, wsql.PublisherConfig{SchemaAdapter: &schema{}}, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	return producer{publisher, topic, d.poller.wake}, nil
}

func (p producer) Send(ctx context.Context, msgs []*message.Message) []error {
	return slices.Repeat([]error{p.SendRun(ctx, msgs)}, len(msgs))
}

// SendRun is one statement, which stores all of the messages or none.
func (p producer) SendRun(ctx context.Context, msgs []*message.Message) error {
	rows := make([]*message.Message, len(msgs))
	for i, msg := range msgs {
		rows[i] = event.ForWire(msg)
		rows[i].SetContext(ctx)
		event.Received(rows[i], msg.Metadata[event.Key], "", time.Now())
	}
	defer p.published()
	return p.Publish(p.topic, rows...)
}

// Prune deletes, in short steps, the messages older than retention that every
// group of their topic has consumed. A topic without a group keeps everything.
func Prune(ctx context.Context, db *postgres.DB, retention time.Duration) error {
	for {
		result, err := db.ExecContext(ctx, `
			DELETE FROM millrace_broker_messages WHERE ctid = ANY(ARRAY(
				SELECT m.ctid
				FROM (SELECT topic, min(position) AS consumed FROM millrace_broker_offsets GROUP BY topic) o,
				LATERAL (SELECT ctid, published_at FROM millrace_broker_messages
				         WHERE topic = o.topic AND position <= o.consumed ORDER BY position LIMIT 2000) m
				WHERE m.published_at < now() - make_interval(secs => $1)
				  AND (SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' broker pruning', 0)))))`,
			retention.Seconds())
		if err != nil {
			return fmt.Errorf("prune consumed messages: %w", err)
		}
		if n, err := result.RowsAffected(); n == 0 {
			return err
		}
	}
}
