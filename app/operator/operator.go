// Package operator gives what an operator asks and does as methods: the status, lookups, dead letters,
// waiting keys, timers, pausing, and retiring a consumer. They are what the commands and the console call.
//
//	op := operator.New(svc)
//	status, err := op.Status(ctx)
//	action, err := op.Replay(ctx, letter.ID, false)
//
// Its tables are among the service's own, so it needs no module.
package operator

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/service"
)

// Operator answers an operator's questions. It reads the database and the
// brokers, so it speaks for all replicas and works when none is running.
type Operator struct{ svc operate.Service }

// New returns the operator of a service, which need not be running. It connects to nothing.
// It adds the gauges to the service's metrics, so that each scrape asks for the [Status].
func New(svc *service.Service) *Operator {
	o := &Operator{operate.Of(svc)}
	o.registerGauges()
	return o
}

// Service returns the service that it operates.
func (o *Operator) Service() *service.Service { return o.svc.Service }

// ErrDeclined is the error of an action that was not confirmed.
var ErrDeclined = errors.New("nothing was done")

// Ping returns within a few seconds, and names the database if it does not answer.
func (o *Operator) Ping(ctx context.Context) error {
	_, err := operate.Promptly(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, o.svc.DB.PingContext(ctx) })
	return o.svc.Explain(err)
}

// DecodedEvent is a parked message as its topic's format reads it.
type DecodedEvent struct {
	ID   string          `json:"id"`
	Type string          `json:"type"`
	Data json.RawMessage `json:"data"`
}

// Decode returns nil for a message that cannot be read, or whose body is the event as it is.
func (o *Operator) Decode(ctx context.Context, l Letter, msg *message.Message) *DecodedEvent {
	c, _ := o.svc.Consumer(l.Consumer)
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	d, err := o.svc.Runtime.Decode(ctx, c, msg)
	var data bytes.Buffer
	if err != nil || json.Compact(&data, d.Data) != nil || d.Flat && bytes.Equal(d.Data, msg.Payload) {
		return nil
	}
	return &DecodedEvent{d.ID, d.Type, data.Bytes()}
}
