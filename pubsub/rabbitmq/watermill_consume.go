package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// Consume ends at the subscriber's first error, which would otherwise try again for ever, unseen.
func (s watermillServer) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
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
	alarm := backend.Alarm{Raise: fail}
	conn, err := s.connect(ctx, alarm)
	if err != nil {
		return err
	}
	defer conn.Close()

	watcher := s.newWatcher(conn.plain, topic, group)
	reader := &watermillReader{watcher: watcher, ctx: ctx, ours: map[string]bool{topic: true}}
	s.held.Store(group, &reader.held)
	defer s.held.Delete(group)
	cfg := wamqp.NewDurablePubSubConfig("", wamqp.GenerateQueueNameConstant(s.queueOf(group)))
	cfg.Marshaler, cfg.TopologyBuilder = reader, declared{}
	// A subscriber that closes requeues its message, which would then come back behind any that were prefetched.
	cfg.Consume.Qos.PrefetchCount = 1
	subscriber, err := wamqp.NewSubscriberWithConnection(cfg, alarm, conn.ConnectionWrapper)
	if err != nil {
		return err
	}
	defer backend.CloseSoon(subscriber.Close) //nolint:errcheck // What was not acked comes again.
	deliveries, err := subscriber.Subscribe(context.WithoutCancel(ctx), topic)
	if err != nil {
		return explain(err)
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
	return conn.plain.explainEnd(explain(cmp.Or(context.Cause(failed), err)))
}

// watermillReader is the subscriber's marshaler. Watermill's own fails on a header that is not a string.
type watermillReader struct {
	wamqp.DefaultMarshaler
	watcher *watcher
	ctx     context.Context
	ours    map[string]bool // These are the exchanges that have been found to be this environment's.
	held    atomic.Int64
}

func (r *watermillReader) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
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
