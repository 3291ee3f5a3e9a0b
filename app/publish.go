package app

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"example.com/millrace/app/service"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// maxInput bounds what publish holds in memory: it checks every line before it sends one.
const maxInput = 256 << 20

type publishCmd struct {
	Topic    string `arg:"" help:"The topic, without TOPIC_PREFIX."`
	File     string `arg:"" optional:"" help:"One JSON event per line; standard input if absent or -."`
	KeyField string `placeholder:"NAME" help:"The field that holds the ordering key; without it the events have no order."`
}

func (p publishCmd) Run(ctx context.Context, c *cli) error {
	if err := event.CheckName(p.Topic); err != nil {
		return fmt.Errorf("the topic %w", err)
	}
	if c.Settings.BrokerURL == "" {
		return service.ErrNoBroker
	}
	input := os.Stdin
	if p.File != "" && p.File != "-" {
		var err error
		if input, err = os.Open(p.File); err != nil {
			return err
		}
		defer input.Close()
	}
	defer context.AfterFunc(ctx, func() { input.Close() })()
	msgs, err := readEvents(input, p.KeyField)
	if err != nil {
		return fmt.Errorf("%w; nothing was sent", err)
	}
	return c.with(func(s *service.Service) error {
		broker := s.Brokers[0]
		if broker.String() == "sql://" {
			if err := s.Migrate(ctx); err != nil {
				return err
			}
		}
		for _, consumer := range s.Operator.Consumers { // so that it works before the first serve
			if consumer.Topic == p.Topic {
				if err := broker.Declare(ctx, p.Topic, s.Group(consumer)); err != nil {
					return fmt.Errorf("BROKER_URL: %w", err)
				}
			}
		}
		sent := 0
		for chunk := range slices.Chunk(msgs, backend.MaxSend/10) {
			if err := cmp.Or(broker.Send(ctx, p.Topic, chunk)...); err != nil {
				return fmt.Errorf("stopped after %d of %d events: %w; it is safe to send them all again, though some may then be out of order", sent, len(msgs), err)
			}
			sent += len(chunk)
		}
		fmt.Printf("Sent %d to %s.\n", sent, c.Settings.TopicPrefix+p.Topic)
		return nil
	})
}

func readEvents(input io.Reader, keyField string) (msgs []*message.Message, err error) {
	lines := bufio.NewScanner(transform.NewReader(input, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, 2*event.MaxSize)
	number, size := 1, 0
	for ; lines.Scan(); number++ {
		if size += len(lines.Bytes()); size > maxInput {
			return nil, fmt.Errorf("line %d: the input is larger than %d MiB: split it", number, maxInput>>20)
		}
		line := bytes.TrimSpace(lines.Bytes())
		if len(line) == 0 {
			continue
		}
		msg, err := readEvent(bytes.Clone(line), keyField)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
		msgs = append(msgs, msg)
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return nil, fmt.Errorf("line %d: the event is larger than %d bytes", number, event.MaxSize)
	}
	return msgs, lines.Err()
}

func readEvent(line []byte, keyField string) (*message.Message, error) {
	msg := message.NewMessage("", line)
	envelope, err := event.Read(msg)
	if err != nil && !json.Valid(line) || line[0] == '[' {
		return nil, fmt.Errorf("%w (write one whole JSON object per line, in UTF-8)", err)
	} else if err != nil {
		return nil, err
	}
	if msg.UUID = envelope.ID; msg.UUID == "" {
		return nil, errors.New(`the event has no "eventId"`)
	}
	if keyField != "" {
		var fields map[string]json.RawMessage
		if err := event.Decode(line, &fields); err != nil {
			return nil, err
		}
		value, exact := fields[keyField]
		for name := range fields {
			if !exact && strings.EqualFold(name, keyField) {
				value = fields[name]
			}
		}
		var key string
		if json.Unmarshal(value, &key) != nil && json.Unmarshal(value, new(json.Number)) == nil {
			key = string(value)
		}
		if key == "" {
			return nil, fmt.Errorf("the key field %q is missing, or not a string or number", keyField)
		}
		msg.Metadata[event.Key] = key
	}
	return msg, event.CheckLimits(msg)
}
