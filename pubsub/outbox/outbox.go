// Package outbox stores events in the transaction that caused them, and relays
// them to the broker afterwards: at least once, and each key's in order.
package outbox

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Add stores msgs, each for the topic in its metadata under event.Topic. Call
// it after the transaction's other writes.
func Add(ctx context.Context, tx postgres.Execer, msgs ...*message.Message) error {
	if len(msgs) == 0 {
		return nil
	}
	topics := make([]string, len(msgs))
	headers := make([]string, len(msgs))
	for i, msg := range msgs {
		topics[i] = msg.Metadata[event.Topic]
		headers[i] = packHeaders(msg)
		if i == 0 || topics[i] != topics[i-1] {
			if err := event.CheckTopic(topics[i]); err != nil {
				return fmt.Errorf("topic: %w", err)
			}
		}
		if err := event.CheckLimits(msg); err != nil {
			return err
		}
	}
	const into = `INSERT INTO millrace_outbox (topic, headers, payload) `
	var err error
	if len(msgs) == 1 { // a statement over arrays is planned anew each time
		_, err = tx.ExecContext(ctx, into+`VALUES ($1, $2, $3)`, topics[0], headers[0], append([]byte{}, msgs[0].Payload...))
	} else { // Arrays would be escaped byte by byte. Neither a topic nor packed headers can hold a line break.
		payloads, starts, sizes := joinPayloads(msgs)
		_, err = tx.ExecContext(ctx, into+`
			SELECT topic, headers, substring($3::bytea FROM start FOR size)
			FROM unnest(string_to_array($1, E'\n'), string_to_array($2, E'\n'), $4::int[], $5::int[]) AS m (topic, headers, start, size)`,
			strings.Join(topics, "\n"), strings.Join(headers, "\n"), payloads, starts, sizes)
	}
	if err != nil {
		return fmt.Errorf("write to the outbox: %w", err)
	}
	return nil
}

// joinPayloads returns them in one piece, and where each starts in it, counted from 1.
func joinPayloads(msgs []*message.Message) (joined []byte, starts, sizes []int32) {
	total := 0
	for _, msg := range msgs {
		starts = append(starts, int32(total+1))
		sizes = append(sizes, int32(len(msg.Payload)))
		total += len(msg.Payload)
	}
	joined = make([]byte, 0, total)
	for _, msg := range msgs {
		joined = append(joined, msg.Payload...)
	}
	return joined, starts, sizes
}

// A flat event begins with its id, and its row has its topic. So its headers leave both out, which saves a fifth of the row.
// Any other row has its topic among its headers, and is known by that.
const beforeID = `{"eventId":"`

func packHeaders(msg *message.Message) string {
	if id := leadingID(msg.Payload); id == "" || id != msg.UUID {
		return event.PackHeaders(msg)
	}
	return event.PackHeaders(msg, event.Topic, event.UUIDHeader)
}

// Unpack returns the message in a row.
func Unpack(topic, headers string, payload []byte) *message.Message {
	msg := event.Unpack(headers, payload)
	if _, whole := msg.Metadata[event.Topic]; !whole {
		msg.Metadata[event.Topic] = topic
		msg.UUID = cmp.Or(msg.UUID, leadingID(payload))
	}
	return msg
}

func leadingID(payload []byte) string {
	rest, isFlat := bytes.CutPrefix(payload, []byte(beforeID))
	if id, _, ends := bytes.Cut(rest, []byte(`"`)); isFlat && ends {
		return string(id)
	}
	return ""
}
