// Package ledger remembers what each build of a service was. So a replica can see
// that its build would apply something again, or that a message is for another version.
package ledger

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lib/pq"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
)

// Ledger is the ledger as one build sees it.
type Ledger struct {
	db      *postgres.DB
	service string
	build   History
	emits   []handlers.Emission

	// accepted is the build, with what it has inherited from earlier versions. It is nil until that is known.
	accepted atomic.Pointer[History]

	// recorded has the id of each of the build's versions that is in the table, by consumer.
	recorded sync.Map
}

// New describes a build. It does not connect.
func New(db *postgres.DB, service string, consumers []handlers.Consumer, emits []handlers.Emission) *Ledger {
	l := &Ledger{db: db, service: service, emits: emits}
	for _, c := range consumers {
		l.build = append(l.build, describe(service, c))
	}
	return l
}

// Check returns why the build may not start, and changes nothing. It reads the ledger through q.
func (l *Ledger) Check(ctx context.Context, q postgres.Querier) error {
	_, err := l.check(ctx, q)
	return err
}

func (l *Ledger) check(ctx context.Context, q postgres.Querier) (History, error) {
	past, err := Read(ctx, q)
	if err != nil {
		return nil, err
	}
	accepted, err := past.judge(l.build)
	if err != nil {
		return nil, err
	}
	l.accepted.Store(&accepted)
	return past, nil
}

// Admit is [Ledger.Check] for a replica that has yet to reach its broker. Its consumers do not count until they [Ledger.Enter].
//
// Its routes may emit meanwhile, unless the build gives a consumer a new type.
// The replicas that run would not know that they must keep an event of that type for it.
func (l *Ledger) Admit(ctx context.Context) (mayEmit bool, err error) {
	past, err := l.check(ctx, l.db)
	if err != nil {
		return false, err
	}
	past = past.where(func(v Version) bool { return !v.Retired && !v.isUndescribed() })
	for _, v := range l.build {
		if own := past.of(v.Consumer); len(own) > 0 && len(own.TypesBeyond(v)) > 0 {
			return false, nil
		}
	}
	return true, l.recordEmits(ctx)
}

// Enter records the build, unless it may not start. Call it once the replica can take a message.
func (l *Ledger) Enter(ctx context.Context) error {
	if err := l.enter(ctx, func(Version) bool { return true }, true); err != nil {
		return err
	}
	return l.recordEmits(ctx)
}

// EnterForCommand records one consumer before an operator's command runs it. Later builds are
// compared with it, since it applies messages. But it may never be deployed, so no message waits for it.
func (l *Ledger) EnterForCommand(ctx context.Context, consumer string) error {
	if l.VersionID(consumer) != 0 {
		return nil
	}
	return l.enter(ctx, func(v Version) bool { return v.Consumer == consumer }, false)
}

// enter judges the whole build, and records some of it. Replicas that start together take turns.
func (l *Ledger) enter(ctx context.Context, chosen func(Version) bool, deployed bool) error {
	tx, err := l.db.Begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := tx.ExecContext(ctx, `SELECT pg_advisory_xact_lock(hashtextextended(current_schema() || ' ledger', 0))`); err != nil {
		return err
	}
	past, err := Read(ctx, tx)
	if err != nil {
		return err
	}
	accepted, err := past.judge(l.build)
	if err != nil {
		return err
	}
	ids := map[string]int64{}
	for _, v := range accepted.where(chosen) {
		if ids[v.Consumer], err = record(ctx, tx, v, deployed); err != nil {
			return err
		}
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	l.accepted.Store(&accepted)
	for consumer, id := range ids {
		l.recorded.Store(consumer, id)
	}
	return nil
}

// record writes nothing for a mere restart, which so needs no standby to answer.
func record(ctx context.Context, tx postgres.SQL, v Version, deployed bool) (id int64, err error) {
	described, _ := json.Marshal(v.Handlers) // They hold only text.
	err = tx.QueryRowContext(ctx, `
		WITH undescribed AS (DELETE FROM millrace_consumer_versions WHERE consumer = $1 AND service = '' AND $6),
		known AS (
			SELECT id FROM millrace_consumer_versions WHERE consumer = $1 AND service = $2 AND topic = $3 AND cron = $4 AND handlers = $5::jsonb),
		returned AS (
			UPDATE millrace_consumer_versions SET started_at = clock_timestamp(), retired = retired AND NOT $6, forgotten = false
			WHERE id IN (TABLE known)
			  AND (forgotten OR $6 AND (retired OR started_at < (SELECT max(started_at) FROM millrace_consumer_versions WHERE consumer = $1)))),
		added AS (
			INSERT INTO millrace_consumer_versions (consumer, service, topic, cron, handlers, retired)
			SELECT $1, $2, $3, $4, $5::jsonb, NOT $6 WHERE NOT EXISTS (TABLE known) RETURNING id)
		TABLE known UNION ALL TABLE added`,
		v.Consumer, v.Service, v.Topic, v.Cron, string(described), deployed).Scan(&id)
	return id, err
}

func (l *Ledger) recordEmits(ctx context.Context) error {
	var topics, types pq.StringArray
	for _, e := range l.emits {
		topics = append(topics, e.Topic)
		types = append(types, e.Type)
	}
	_, err := l.db.ExecContext(ctx, `
		INSERT INTO millrace_consumer_emits SELECT $1, * FROM unnest($2::text[], $3::text[]) ORDER BY 2, 3 ON CONFLICT DO NOTHING`,
		l.service, topics, types)
	return err
}

// Read returns all versions. It takes the column forgotten from the row as a whole, since check runs before the migration that adds it.
func Read(ctx context.Context, db postgres.Querier) (History, error) {
	return postgres.Select(ctx, db, func(v *Version) []any {
		return []any{&v.ID, &v.Consumer, &v.Service, &v.Topic, &v.Cron, &v.Handlers, &v.Retired, &v.Forgotten}
	}, `
		SELECT id, consumer, service, topic, cron, handlers, retired, retired AND to_jsonb(v)->>'forgotten' IS DISTINCT FROM 'false'
		FROM millrace_consumer_versions v ORDER BY started_at, id`)
}

// VersionID returns the id of this build's version of a consumer, or 0 until that is recorded.
func (l *Ledger) VersionID(consumer string) int64 {
	stored, _ := l.recorded.Load(consumer)
	id, _ := stored.(int64)
	return id
}

// Handlers returns what the ledger has made of a consumer's handlers, in their order.
// It is nil for a nil Ledger, and until the build has been accepted.
func (l *Ledger) Handlers(consumer string) []Handler {
	if l == nil || l.accepted.Load() == nil {
		return nil
	}
	return l.accepted.Load().latest(consumer).Handlers
}

// Types is what the ledger knows of the types on one consumer's topic.
type Types struct {
	Own               Handlers // those of any version of the consumer
	Handled, Declared []string // by any version of the service's consumers, and by any build's Emits
}

// Types reads that afresh.
func (l *Ledger) Types(ctx context.Context, consumer, topic string) (t Types, err error) {
	err = l.db.QueryRowContext(ctx, `
		WITH h AS (
			SELECT DISTINCT consumer, handler - 'fields' AS handler FROM millrace_consumer_versions, jsonb_array_elements(handlers) handler
			WHERE service = $1 AND topic = $3 AND NOT retired)
		SELECT (SELECT coalesce(jsonb_agg(handler), '[]') FROM h WHERE consumer = $2),
		       ARRAY(SELECT jsonb_array_elements_text(handler->'types') FROM h),
		       ARRAY(SELECT type FROM millrace_consumer_emits WHERE service = $1 AND topic = $3)`,
		l.service, consumer, topic).Scan(&t.Own, pq.Array(&t.Handled), pq.Array(&t.Declared))
	return t, err
}

// Lacks reports whether v is of a consumer of this service that the build does not have.
func (l *Ledger) Lacks(v Version) bool {
	return (v.isUndescribed() || v.Service == l.service) && len(l.build.of(v.Consumer)) == 0
}

// IsRefusedFor reports whether the build may not start because it would take over a consumer's work.
func (l *Ledger) IsRefusedFor(past History, consumer string) bool {
	return slices.ContainsFunc(l.build, func(v Version) bool {
		own := past.of(v.Consumer)
		return !own.includes(v) && past.of(consumer).remembered().checkTakeover(v, own, l.build) != nil
	})
}
