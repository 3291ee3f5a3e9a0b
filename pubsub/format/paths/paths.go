// Package paths makes a format of your own for JSON messages, from where their parts are.
package paths

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/internal/wire"
)

// Paths each name a header, as in "header:cap-msg-id", or a place in the body, as in "data.object".
// The syntax for the body is that of github.com/tidwall/gjson.
type Paths struct {
	ID   string // Without one, the consumer needs a business key.
	Type string
	Date string // Default: the broker's date.
	Data string // Default: the whole body.
}

// Format returns a format to list in a module's Formats. It can only be read.
func Format(name string, p Paths) event.Format { return event.Format{Name: name, Read: p.read} }

func (p Paths) read(_ context.Context, msg *message.Message, handled event.Handled) (d event.Decoded, err error) {
	if err := event.Decode(msg.Payload, &struct{}{}); err != nil { // gjson assumes a valid body.
		return d, err
	}
	d.Type = handled.Class(wire.String(find(msg, p.Type)))
	d.OccurredAt = wire.Date(find(msg, p.Date))
	d.Data = msg.Payload
	if p.Data != "" {
		d.Data = find(msg, p.Data)
	}
	if text := wire.String(d.Data); text != "" { // Some producers put their JSON in a string.
		d.Data = []byte(text)
	}
	d.ID, err = wire.ID(p.ID, find(msg, p.ID))
	switch {
	case d.Type == "":
		return d, fmt.Errorf("the message has no type at %q", p.Type)
	case len(d.Data) == 0:
		return d, fmt.Errorf("the message has no data at %q", p.Data)
	}
	return d, err
}

// find returns the JSON value at a path, or nil.
func find(msg *message.Message, path string) json.RawMessage {
	if name, isHeader := strings.CutPrefix(path, "header:"); isHeader {
		value, _ := json.Marshal(wire.Header(msg, name)) // A string always has a JSON form.
		return value
	}
	if path == "" {
		return nil
	}
	return []byte(gjson.GetBytes(wire.Trim(msg.Payload), path).Raw)
}
