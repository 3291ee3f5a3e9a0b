package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// This file has the parts of sending and consuming that are the same whichever client carries the messages.

// Subscriber is another client's connection, over which it reads one queue.
type Subscriber interface {
	Plain() *Connection
	Subscribe(ctx context.Context, queue string, read func(amqp.Delivery) (*message.Message, error)) (<-chan *message.Message, error)
	Close() error
}

// ConsumeWith ends when the subscriber first calls fail. It would otherwise try again for ever, unseen.
func (s *Server) ConsumeWith(
	ctx context.Context, topic, group string, out chan<- backend.Delivery,
	connect func(ctx context.Context, fail func(error)) (Subscriber, error),
) error {
	tookOver, err := s.takeOver(ctx, topic, group, out)
	if err != nil && !errors.Is(err, errNotOurs) {
		return err
	}
	awaitsFormer := !tookOver && err == nil
	go s.remember(ctx, group, tookOver)

	failed, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	context.AfterFunc(failed, func() { stop(backend.ErrTakenBack) })
	subscriber, err := connect(ctx, fail)
	if err != nil {
		return err
	}
	defer subscriber.Close()

	watcher := s.newWatcher(subscriber.Plain(), topic, group)
	reader := &otherReader{watcher: watcher, ctx: ctx, ours: map[string]bool{topic: true}}
	s.held.Store(group, &reader.held)
	defer s.held.Delete(group)
	deliveries, err := subscriber.Subscribe(context.WithoutCancel(ctx), s.queueOf(group), reader.read)
	if err != nil {
		return Explain(err)
	}

	go func() {
		watcher.run(ctx, func(ctx context.Context, problem error) {
			s.Report.Problem(group, problem)
			if awaitsFormer && s.formerIsFree(ctx, group) {
				fail(errPassEnded)
			}
		})
		if ctx.Err() == nil { // The subscriber may be waiting for the node, and not notice.
			fail(errUnanswered)
		}
	}()
	err = backend.Feed(ctx, deliveries, out)
	return subscriber.Plain().explainEnd(Explain(cmp.Or(context.Cause(failed), err)))
}

// otherReader makes messages of another client's deliveries.
type otherReader struct {
	watcher *watcher
	ctx     context.Context
	ours    map[string]bool // These are the exchanges that have been found to be this environment's.
	held    atomic.Int64
}

func (r *otherReader) read(delivery amqp.Delivery) (*message.Message, error) {
	if delivery.DeliveryTag == 0 { // The subscriber takes its closed channel for an empty message.
		return nil, errors.New("the broker ended the subscription; its queue may have been deleted")
	}
	if !r.ours[delivery.Exchange] {
		foreign, err := r.watcher.isAnotherEnvironments(r.ctx, delivery.Exchange, r.watcher.topic, r.watcher.group)
		if err != nil {
			return nil, err
		}
		if foreign {
			return nil, fmt.Errorf("%w: the queue has a message from %s, which is another environment's exchange; "+
				"start that environment, which takes it away, or leave out client=watermill", backend.ErrRefused, delivery.Exchange)
		}
		r.ours[delivery.Exchange] = true
	}
	r.watcher.delivered.Store(true)
	msg := unmarshal(delivery)
	r.held.Add(1)
	go func() {
		defer r.held.Add(-1)
		select {
		case <-msg.Acked():
		case <-r.ctx.Done():
		}
	}()
	return msg, nil
}

// Binder keeps an exchange's queues bound for another client's publisher.
type Binder struct{ producer producer }

// NewBinder returns one that uses the publisher's connection.
func (s *Server) NewBinder(conn *Connection, exchange string) *Binder {
	return &Binder{producer{server: s, exchange: exchange, conn: conn}}
}

// Send is [backend.Producer.Send] for a publisher that sends one message at a time.
func (b *Binder) Send(ctx context.Context, msgs []*message.Message, publish func(*message.Message) error) []error {
	p := &b.producer
	defer p.conn.passOverIfLate(ctx)
	defer func() { p.binder.sent = time.Now() }()
	if err := p.restoreBindings(ctx); err != nil {
		return slices.Repeat([]error{err}, len(msgs))
	}
	return backend.SendEach(ctx, msgs, publish)
}
