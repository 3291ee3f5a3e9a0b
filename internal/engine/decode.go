package engine

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/event"
)

var errIgnored = errors.New("the consumer does not handle this event type")

// decode reads the event and works out its marker. Trying again would not mend
// a message that it cannot read, so that is a permanent failure.
func (p *Pipeline) decode(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		d := deliveryOf(msg)
		if d.seed != "" { // An earlier try has read it.
			return next(msg)
		}
		err := p.read(msg, d)
		if errors.Is(err, errIgnored) && d.replay == nil {
			return nil, nil
		}
		if err != nil {
			return nil, Permanent(err)
		}
		return next(msg)
	}
}

func (p *Pipeline) read(msg *message.Message, d *Delivery) (err error) {
	d.envelope, err = event.Read(msg)
	d.handler = p.consumer.handlerOf(d.envelope.Type)
	switch {
	case d.envelope.Type != "" && d.handler == nil:
		return errIgnored
	case err != nil:
		return err
	case d.envelope.ID == "":
		return errors.New(`the event has no id: give it an "eventId"`)
	}
	if d.Event, err = d.handler.Decode(msg.Payload); err != nil {
		return fmt.Errorf("invalid %s: %w", d.envelope.Type, err)
	}

	d.marker = idempotency.Marker{
		ID:          d.envelope.ID,
		OccurredAt:  d.envelope.OccurredAt,
		Fingerprint: fingerprint(d.envelope.Type, d.Event),
		Force:       d.replay != nil && d.replay.force,
	}
	if d.handler.BusinessKey != nil {
		key := d.handler.BusinessKey(d.Event)
		if key == "" || strings.ContainsRune(key, utf8.RuneError) {
			return errors.New("the event's business key is empty or not valid Unicode")
		}
		d.marker.ID = d.handler.KeyPrefix + key
		d.marker.Forever = true
	}
	d.seed = p.rt.Service + " " + p.consumer.Name + " " + d.marker.ID
	return nil
}
