package consume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/fingerprint"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/event"
)

// reading is a message as one consumer understands it. With an error it holds what could be found.
type reading struct {
	envelope       event.Envelope
	ownID          string // as its producer knows it, which for a CloudEvent is without its source
	orderingKey    string // as its handler knows it
	businessKey    string
	correlationID  string // as its format found it
	keyIsFromEvent bool
	size           int    // of the decoded data
	data           []byte // is kept only while no handler has taken it

	handler *job.Handler
	event   handlers.Event
	marker  idempotency.Marker
	seed    string // of the ids that its handler makes

	// err is permanent, since trying again would not mend a message. Only a format's server can be an outage.
	err error
}

var (
	errUnhandled = errors.New(deadletter.Unhandled)
	errEndless   = errors.New("decoding or validating the event did not end within a minute")
)

// readSome stops after this much of decoded events, or of time.
const (
	bytesAtOnce = 1 << 20
	timeAtOnce  = 50 * time.Millisecond
)

// readSome decodes the first of the messages and some more, and returns those. It decides about any whose type no handler takes.
func (c *Consumer) readSome(ctx context.Context, deliveries []*delivery) []*delivery {
	step := handlers.Step{Consumer: c.spec.Name, Decoding: true}
	for _, d := range deliveries {
		step.Messages = append(step.Messages, d.Message)
	}
	var readings []reading
	err := around(ctx, c.rt.Hooks, step, func() error {
		readings = c.decode(ctx, step.Messages)
		return nil
	})
	switch {
	case err != nil && len(deliveries) > 1:
		return c.readSome(ctx, deliveries[:1])
	case err != nil:
		readings = []reading{c.unreadable(ctx, step.Messages[0], err)}
	}
	for i, r := range readings {
		d := deliveries[i]
		d.reading = r
		if d.BeforeStart { // It is ignored whatever it holds.
			d.err = errIgnored
		} else if errors.Is(d.err, errUnhandled) {
			d.err = c.decide(ctx, d)
		}
		d.data = nil
	}
	return deliveries[:len(readings)]
}

// decode has a goroutine of its own. A format, Validate and the key functions are the owner's code, and may do anything.
func (c *Consumer) decode(ctx context.Context, msgs []*message.Message) []reading {
	readings := make([]reading, len(msgs))
	var finished atomic.Int64
	patience, cancel := context.WithTimeoutCause(context.Background(), time.Minute, errEndless)
	defer cancel()
	err := contain.Do(patience, func() error {
		started, size := time.Now(), 0
		for i, msg := range msgs {
			readings[i] = c.decoder.read(ctx, msg)
			finished.Add(1)
			size += readings[i].size + len(readings[i].data)
			if c.rt.Gather == 0 && (size >= bytesAtOnce || time.Since(started) > timeAtOnce) {
				break
			}
		}
		return nil
	})
	n := int(finished.Load())
	if err == nil || n == len(msgs) {
		return readings[:n]
	}
	return append(readings[:n:n], c.unreadable(ctx, msgs[n], err))
}

// unreadable has what can be read of a message without any of the owner's code.
func (c *Consumer) unreadable(ctx context.Context, msg *message.Message, cause error) reading {
	found, _ := event.Format{}.Decode(ctx, msg, c.decoder.structOf)
	return reading{envelope: found.Envelope, err: failure.OfFormat(cause)}
}

// read takes a message from its topic's format to the handler's struct, and works out its marker.
func (dec *decoder) read(ctx context.Context, msg *message.Message) reading {
	decoded, err := dec.format.Decode(ctx, msg, dec.structOf)
	r := reading{
		envelope:      decoded.Envelope,
		ownID:         decoded.ID,
		orderingKey:   cmp.Or(decoded.Key, msg.Metadata[event.Key]),
		correlationID: decoded.CorrelationID,
	}
	if _, id, found := strings.Cut(decoded.ID, "#"); found && !decoded.Flat {
		r.ownID = id
	}
	if decoded.Type != "" {
		handler, name, matchErr := dec.match(decoded.Type)
		if err = cmp.Or(matchErr, err); matchErr == nil {
			r.handler = handler
			r.envelope.Type = name
		}
	}
	if err == nil {
		err = dec.fill(&r, decoded, msg)
	} else if errors.Is(err, errUnhandled) {
		r.data = decoded.Data
	}
	r.err = failure.OfFormat(err)
	return r
}

func (dec *decoder) fill(r *reading, decoded event.Decoded, msg *message.Message) error {
	h := r.handler
	e, err := h.Decode(r.envelope.Type, decoded.Data)
	if err != nil {
		return fmt.Errorf("invalid %s: %w", r.envelope.Type, err)
	}
	r.event = e
	r.size = len(decoded.Data)
	if h.OrderingKey != nil {
		r.orderingKey = h.OrderingKey(e)
		r.keyIsFromEvent = true
	}

	// Other systems' events often have no id, and a business key needs none.
	if decoded.ID == "" && (decoded.Flat || h.BusinessKey == nil) {
		return errors.New(`the event has no id: give it an "eventId", or a message id`)
	}
	inherited := dec.inheritance(h)
	content := fingerprint.ContentOf(r.envelope.Type, e, inherited.Past(r.envelope.Type))
	r.marker = idempotency.Marker{
		ID:          decoded.ID,
		OccurredAt:  decoded.OccurredAt,
		Fingerprint: content.Fingerprint,
		Fields:      content.Fields,
		Repeats:     content.Repeats,
		Format:      dec.format.Name,
	}
	if h.BusinessKey != nil {
		r.businessKey = h.BusinessKey(e)
		if r.businessKey == "" || strings.ContainsRune(r.businessKey, utf8.RuneError) {
			return errors.New("the event's business key is empty or not valid Unicode")
		}
		r.marker.ID = inherited.KeyPrefix + r.businessKey
		r.marker.Forever = !inherited.KeysExpire
		if r.ownID != "" {
			r.marker.Event = idempotency.EventOf(r.ownID, msg.Payload)
		}
	} else if !decoded.Flat {
		r.marker.Former = dec.formerMarker(msg, decoded.ID)
	}
	if r.ownID != r.marker.ID {
		r.marker.Alias = r.ownID
	}
	r.seed = dec.seedPrefix + r.marker.ID
	return nil
}

// formerMarker returns the marker that the message has if it is taken for a flat event, as it may have been
// before its topic had a format. It is nil if that gives the same id, or nothing to apply.
func (dec *decoder) formerMarker(msg *message.Message, id string) *idempotency.Marker {
	flat, err := event.Read(msg)
	handler := dec.handlerOf(flat.Type)
	if err != nil || handler == nil || flat.ID == "" || flat.ID == id {
		return nil
	}
	e, err := handler.Decode(flat.Type, msg.Payload)
	if err != nil {
		return nil
	}
	return &idempotency.Marker{ID: flat.ID, Fingerprint: fingerprint.Of(flat.Type, e)}
}

// flow returns the correlation id of a message, which a middleware may have set. One that has none begins a flow under its own id.
func (r *reading) flow(msg *message.Message) string {
	return emit.CorrelationID(r.seed, msg.Metadata[event.CorrelationID], r.correlationID, r.envelope.ID)
}

// isIgnored reports whether a message holds nothing for this consumer.
func (r *reading) isIgnored() bool {
	return errors.Is(r.err, errIgnored) || errors.Is(r.err, event.ErrTombstone)
}
