package app

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/process"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

type publishCmd struct {
	Topic    string            `arg:"" help:"The topic, without TOPIC_PREFIX."`
	File     string            `arg:"" optional:"" help:"JSON objects, or an array of them; standard input if absent or -."`
	KeyField string            `placeholder:"NAME" help:"The field that holds the ordering key; without it the events have no order."`
	Header   map[string]string `short:"H" mapsep:"none" placeholder:"NAME=VALUE" help:"A header for every message. Repeat it for more."`
	Format   string            `placeholder:"NAME" help:"Write flat events in this format; default: the topic's."`
}

func (p publishCmd) Run(ctx context.Context, c *cli) error {
	if err := cmp.Or(event.CheckTopic(p.Topic), event.CheckHeaders(p.Header)); err != nil {
		return err
	}
	if c.Settings.BrokerURL == "" {
		return service.ErrNoBroker
	}
	if p.Format != "" {
		c.Settings.TopicFormats = append(c.Settings.TopicFormats, p.Topic+"="+p.Format)
	}
	return c.with(func(s *process.Process) error {
		consumed := slices.ContainsFunc(s.Runtime.Consumers, func(c handlers.Consumer) bool { return c.Topic == p.Topic })
		if _, named := s.Runtime.Formats[p.Topic]; !named && !consumed {
			if err := event.CheckName(p.Topic); err != nil {
				return fmt.Errorf("the topic %w, or give --format", err)
			}
		}
		msgs, err := p.messages(ctx, s)
		if err != nil {
			return fmt.Errorf("%w; nothing was sent", err)
		}
		if err := p.send(ctx, s, msgs); err != nil {
			return err
		}
		fmt.Printf("Sent %d to %s.\n", len(msgs), c.Settings.TopicPrefix+p.Topic)
		return nil
	})
}

// messages checks every event before one is sent.
func (p publishCmd) messages(ctx context.Context, s *process.Process) (msgs []*message.Message, err error) {
	input := os.Stdin
	if p.File != "" && p.File != "-" {
		if input, err = os.Open(p.File); err != nil {
			return nil, err
		}
		defer input.Close()
	}
	defer context.AfterFunc(ctx, func() { input.Close() })()
	err = eachObject(input, func(object []byte) error {
		msg, err := p.message(ctx, s, object)
		msgs = append(msgs, msg)
		return err
	})
	return msgs, err
}

// message sends an object that is in the topic's format as it is, and writes a flat event in that format.
func (p publishCmd) message(ctx context.Context, s *process.Process, object []byte) (*message.Message, error) {
	msg := message.NewMessage("", object)
	maps.Copy(msg.Metadata, p.Header)
	topicFormat := s.Runtime.Formats[p.Topic]
	e, err := topicFormat.Decode(ctx, msg, event.Everything)
	convert := false
	if err != nil || e.ID == "" {
		if flat, flatErr := event.Flat.Decode(ctx, msg, event.Everything); flatErr == nil && topicFormat.Write != nil {
			e, err = flat, nil
			convert = true
		}
	}
	if err != nil {
		return nil, err
	}
	if e.ID == "" {
		return nil, errors.New(`the event has no "eventId"`)
	}
	if e.Flat {
		msg.UUID = e.ID
	}
	if p.KeyField != "" {
		if msg.Metadata[event.Key], err = keyIn(e.Data, p.KeyField); err != nil {
			return nil, err
		}
	}
	if convert {
		if err := p.convert(ctx, s, e, msg); err != nil {
			return nil, err
		}
	}
	return msg, event.CheckLimits(msg)
}

func (p publishCmd) convert(ctx context.Context, s *process.Process, flat event.Decoded, msg *message.Message) error {
	var fields map[string]json.RawMessage
	if err := event.Decode(flat.Data, &fields); err != nil {
		return err
	}
	maps.DeleteFunc(fields, func(name string, _ json.RawMessage) bool {
		return slices.Contains([]string{"eventid", "type", "occurredat"}, strings.ToLower(name))
	})
	data, err := json.Marshal(fields)
	if err != nil {
		return err
	}
	e := event.Outgoing{Envelope: flat.Envelope, Data: data, Service: s.Runtime.Service, Topic: p.Topic}
	if e.OccurredAt.IsZero() {
		e.OccurredAt = time.Now()
	}
	topicFormat := s.Runtime.Formats[p.Topic]
	if err = topicFormat.Encode(e, msg); !errors.Is(err, event.ErrUnprepared) {
		return err
	}
	if err := topicFormat.Prepare(ctx, p.Topic); err != nil {
		return err
	}
	return topicFormat.Encode(e, msg)
}

func keyIn(data []byte, field string) (key string, err error) {
	var fields map[string]json.RawMessage
	if err := event.Decode(data, &fields); err != nil {
		return "", err
	}
	value := fields[field]
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if value == nil && strings.EqualFold(name, field) {
			value = fields[name]
		}
	}
	if json.Unmarshal(value, &key) != nil && json.Unmarshal(value, new(json.Number)) == nil {
		key = string(value)
	}
	if key == "" {
		return "", fmt.Errorf("the key field %q is missing, or not a string or number", field)
	}
	return key, nil
}

// send makes the tables and queues first, so that it works before the first serve.
func (p publishCmd) send(ctx context.Context, s *process.Process, msgs []*message.Message) error {
	broker := s.Brokers[0]
	if broker.InDatabase() {
		if err := s.Migrate(ctx); err != nil {
			return err
		}
	}
	for _, consumer := range s.Runtime.Consumers {
		if consumer.Topic == p.Topic {
			if err := broker.Declare(ctx, p.Topic, s.Group(consumer)); err != nil {
				return fmt.Errorf("BROKER_URL: %w", err)
			}
		}
	}
	sent := 0
	for chunk := range slices.Chunk(msgs, backend.MaxSend/10) {
		if err := cmp.Or(broker.Send(ctx, p.Topic, chunk)...); err != nil {
			return fmt.Errorf("stopped after %d of %d events: %w; "+
				"it is safe to send them all again, though some may then be out of order", sent, len(msgs), err)
		}
		sent += len(chunk)
	}
	return nil
}
