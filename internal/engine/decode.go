package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// decode reads the event and works out its marker. Trying again would not mend
// a message that it cannot read, so that is a permanent failure.
func (p *Pipeline) decode(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		d := deliveryOf(msg)
		if d.seed != "" { // An earlier try has read it.
			return next(msg)
		}
		var err error
		d.reading, err = p.read(msg.Context(), msg)
		if err == nil {
			err = p.identify(d)
		}
		switch {
		case err == nil:
			return next(msg)
		case errors.Is(err, event.ErrTombstone) && d.replay != nil:
			return nil, p.forget(msg.Context(), d)
		case errors.Is(err, event.ErrTombstone):
			p.ignore(d, "(tombstone)")
			return nil, nil
		case errors.Is(err, errUnhandled) && d.replay == nil && !p.options.ParkUnhandled:
			p.ignore(d, d.decoded.Type)
			return nil, nil
		}
		return nil, asFormatError(err)
	}
}

var errUnhandled = errors.New("the consumer does not handle this event type")

// reading is a message as one consumer understands it.
type reading struct {
	Event   Event
	decoded event.Decoded
	handler *Handler
}

// read takes a message from its topic's format to the handler's struct. With an error it returns what it has found.
func (p *Pipeline) read(ctx context.Context, msg *message.Message) (r reading, err error) {
	r.decoded, err = p.format.Decode(ctx, msg, p.handled)
	if r.decoded.Type == "" {
		return r, err
	}
	handler, name, matchErr := p.consumer.match(r.decoded.Type)
	if matchErr != nil || err != nil {
		return r, cmp.Or(matchErr, err)
	}
	r.handler = handler
	r.decoded.Type = name
	if r.Event, err = handler.Decode(r.decoded.Data); err != nil {
		return r, fmt.Errorf("invalid %s: %w", name, err)
	}
	return r, nil
}

// asFormatError makes an error permanent, unless it says that a format's server is away.
func asFormatError(err error) error {
	decided, _ := errors.AsType[classified](err)
	if errors.Is(err, event.ErrUnavailable) || decided.class == outage {
		return Outage(err)
	}
	return Permanent(err)
}
