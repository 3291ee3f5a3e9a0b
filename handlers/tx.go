package handlers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/base32"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/event"
)

// SQL is database/sql without commit and rollback.
type SQL interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

func sqlOf(ctx context.Context) SQL { return idempotency.Tx(ctx) }

// Tx is a handler's transaction. All that goes through it commits with the
// marker, or not at all.
type Tx struct {
	SQL
	emitter
}

func newTx(ctx context.Context, o origin) *Tx { return &Tx{sqlOf(ctx), emitter{origin: o}} }

// BatchTx is [Tx] for a batch.
type BatchTx struct {
	SQL
	each []emitter
}

// Emit is [Tx.Emit] on behalf of the batch's event i.
func (tx *BatchTx) Emit(i int, topic, key string, e Event) error {
	return tx.each[i].Emit(topic, key, e)
}

// NewID is [Tx.NewID] on behalf of the batch's event i.
func (tx *BatchTx) NewID(i int, prefix string) string { return tx.each[i].NewID(prefix) }

// origin is the event or request that a handler works for.
type origin struct {
	seed string // the same whenever that work is repeated
	span trace.SpanContext
}

type emitter struct {
	origin
	emitted []*message.Message
	emitErr error
	minted  int
}

var idAlphabet = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// NewID returns prefix and 26 letters and digits. Each call gives another id, but
// work that is repeated, such as after a restore, gets the same ones in the same
// order. Whoever knows the incoming event can work them out, so they are no secrets.
func (em *emitter) NewID(prefix string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "id %d %s", em.minted, em.seed))
	em.minted++
	return prefix + idAlphabet.EncodeToString(sum[:16])
}

// Emit publishes e once the transaction has committed. Events with one topic
// and key keep their order; an empty key asks for none. An error fails the
// transaction for good, even if the handler ignores it.
func (em *emitter) Emit(topic, key string, e Event) error {
	// Derived, so that work repeated after a restore emits ids that others have seen.
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s", len(em.emitted), em.seed))
	msg := message.NewMessage(fmt.Sprintf("evt_%x", sum[:16]), nil)
	msg.Metadata[event.Topic], msg.Metadata[event.Key] = topic, key
	if em.span.IsValid() {
		propagation.TraceContext{}.Inject(trace.ContextWithSpanContext(context.Background(), em.span), propagation.MapCarrier(msg.Metadata))
	}
	var err error
	msg.Payload, err = encode(msg.UUID, e)
	if err = cmp.Or(err, event.CheckLimits(msg), event.CheckName(topic)); err != nil {
		em.emitErr = Permanent(fmt.Errorf("emit %T: %w", e, err))
		return em.emitErr
	}
	em.emitted = append(em.emitted, msg)
	return nil
}

// encode puts the envelope in front of e's own fields.
func encode(id string, e Event) ([]byte, error) {
	if err := e.Validate(); err != nil {
		return nil, err
	}
	t := reflect.Indirect(reflect.ValueOf(e)).Type()
	body, err := json.Marshal(e)
	if err != nil {
		return nil, err
	}
	if t.Kind() != reflect.Struct || body[0] != '{' {
		return nil, errors.New("an event must be a struct that encodes as a JSON object")
	}
	for _, f := range fieldsOf(t) {
		if f.envelope {
			return nil, errors.New("eventId, type and occurredAt are filled in for you: leave them out of an emitted struct")
		}
	}
	payload := fmt.Appendf(make([]byte, 0, len(body)+128), `{"eventId":"%s","type":"%s","occurredAt":"%s"`,
		id, t.Name(), time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
	if len(body) > len("{}") {
		payload = append(payload, ',')
	}
	return append(payload, body[1:]...), nil
}
