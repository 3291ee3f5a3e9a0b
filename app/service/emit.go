package service

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"reflect"

	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/outbox"
)

// Emit adds an event to the outbox in a transaction of your own, on the service's database. It is published if that
// commits, by whichever replica runs. Call it after the transaction's other writes, and roll back if it fails.
// Events with one topic and key keep their order; an empty key asks for none.
//
// The transaction's commit is made durable, if your sessions have synchronous_commit turned down.
// Each call makes a new event. A handler should use its own Tx.Emit, which gives repeated work the same id.
func (s *Service) Emit(ctx context.Context, tx *sql.Tx, topic, key string, e handlers.Event) error {
	if tx == nil {
		return errors.New("emit: the transaction is nil")
	}
	return s.EmitThrough(ctx, tx, topic, key, e)
}

// Execer runs statements in a transaction, of whichever library.
type Execer = handlers.Execer

// EmitThrough is [Service.Emit] for any other kind of transaction, such as GORM's or pgx's.
func (s *Service) EmitThrough(ctx context.Context, tx Execer, topic, key string, e handlers.Event) error {
	if v := reflect.ValueOf(e); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return errors.New("emit: the event is nil")
	}
	if err := s.admitPromptly(ctx); err != nil {
		return err
	}
	emitter := s.emitterFor(ctx, topic, e)
	err := emitter.Emit(topic, key, e, emit.Options{})
	if missing, ok := errors.AsType[emit.Unprepared](err); ok {
		if err := missing.Prepare(ctx); err != nil {
			return err
		}
		emitter = s.emitterFor(ctx, topic, e)
		err = emitter.Emit(topic, key, e, emit.Options{})
	}
	emitted, err := emitter.Result(err)
	if err != nil {
		return err
	}
	// The relay sends what it can see. With synchronous_commit off, that is before a crash can no longer undo it.
	if _, err := tx.ExecContext(ctx, postgres.Durable); err != nil {
		return err
	}
	if err := outbox.Add(ctx, tx, emitted...); err != nil {
		return err
	}
	for _, hooks := range s.runtime.Hooks {
		if hooks.AfterEmit == nil {
			continue
		}
		if err := hooks.AfterEmit(ctx, tx); err != nil {
			return err
		}
	}
	return nil
}

// emitterFor holds an event to its declaration, if a module has one for it. It belongs to no module, so it need not have.
func (s *Service) emitterFor(ctx context.Context, topic string, e handlers.Event) *emit.Emitter {
	var declared []handlers.Emission
	for _, emission := range s.runtime.Emits {
		if emission.Topic == topic && emission.Type == emit.WireName(reflect.TypeOf(e)) {
			declared = append(declared, emission)
		}
	}
	seed := rand.Text()
	return &emit.Emitter{
		Service:       s.config.Name,
		Formats:       s.runtime.Formats,
		Declared:      emit.Declare(declared),
		Seed:          seed,
		Span:          trace.SpanContextFromContext(ctx),
		CorrelationID: emit.CorrelationID(seed),
	}
}
