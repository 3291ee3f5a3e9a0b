// Package event is the wire format: flat JSON with an id, a type and a date,
// and the metadata that travels beside it.
package event

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Envelope is what every event has.
type Envelope struct {
	ID         string
	Type       string
	OccurredAt time.Time // zero if the event is undated
}

// Read returns msg's envelope, with an empty ID if it has none. On an error
// the envelope holds what could be read.
func Read(msg *message.Message) (Envelope, error) {
	var body struct {
		ID         json.RawMessage `json:"eventId"`
		Type       string          `json:"type"`
		OccurredAt json.RawMessage `json:"occurredAt"`
	}
	bodyErr := Decode(msg.Payload, &body)
	id, idErr := readID(body.ID)
	if id == "" && idErr == nil {
		id = cmp.Or(cloudEventID(msg), msg.Metadata[MessageID], msg.UUID)
	}
	e := Envelope{ID: id, Type: body.Type, OccurredAt: readDate(string(bytes.Trim(body.OccurredAt, `"`)))}
	if e.Type == "" {
		e.Type = cloudEventHeader(msg, "type")
	}
	if e.OccurredAt.IsZero() {
		e.OccurredAt = readDate(msg.Metadata[Timestamp])
	}
	if err := cmp.Or(bodyErr, idErr); err != nil {
		return e, err
	}
	if e.Type == "" {
		return e, errors.New(`the event has no "type"`)
	}
	return e, nil
}

// Decode reads a JSON object into the struct at into. Names match in any case,
// and unknown ones are skipped.
func Decode[T any](body []byte, into *T) error {
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	switch {
	case len(body) == 0:
		return errors.New("the body is empty")
	case !utf8.Valid(body): // the decoder would replace the bad bytes, and so merge different values
		return errors.New("the body is not UTF-8")
	case body[0] != '{':
		return errors.New("the body is not a JSON object")
	}
	err := json.Unmarshal(body, into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%q must be of type %s, not %.40s", mismatch.Field, mismatch.Type.Kind(), mismatch.Value)
	} else if err != nil {
		return fmt.Errorf("the body is not valid JSON: %w", err)
	}
	return nil
}

var wholeNumber = regexp.MustCompile(`^-?[0-9]+$`)

func readID(raw json.RawMessage) (string, error) {
	var id string
	switch {
	case len(raw) == 0:
		return "", nil
	case raw[0] != '"' && wholeNumber.Match(raw): // as text: a float would merge long ones
		return string(raw), nil
	case json.Unmarshal(raw, &id) != nil:
		return "", errors.New(`"eventId" must be a string or a whole number`)
	case strings.ContainsRune(id, utf8.RuneError): // what every lone surrogate decodes to
		return "", errors.New(`"eventId" is not valid Unicode`)
	case strings.TrimSpace(id) == "":
		return "", nil
	}
	return id, nil
}

var escapeSource = strings.NewReplacer("%", "%25", "#", "%23")

// cloudEventID returns "source#id", since an id is unique only within its source.
func cloudEventID(msg *message.Message) string {
	id, source := cloudEventHeader(msg, "id"), cloudEventHeader(msg, "source")
	if id == "" || source == "" {
		return id
	}
	return escapeSource.Replace(source) + "#" + id
}

func cloudEventHeader(msg *message.Message, name string) string {
	for _, prefix := range []string{"ce_", "ce-", "cloudEvents_", "cloudEvents:"} {
		if value := msg.Metadata[prefix+name]; value != "" {
			return value
		}
	}
	return ""
}

// readDate returns zero for what is no date, or is some language's unset one.
// A date without a zone counts as UTC: it only has to read the same in each copy.
func readDate(text string) time.Time {
	if text == "" {
		return time.Time{}
	}
	var date time.Time
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05", time.DateOnly} {
		if parsed, err := time.Parse(layout, strings.Replace(text, " ", "T", 1)); err == nil {
			date = parsed
			break
		}
	}
	if date.IsZero() {
		if n, err := strconv.ParseFloat(text, 64); err == nil && n > 0 && n < 1e14 {
			if n < 1e11 { // seconds, until the year 5138
				n *= 1000
			}
			date = time.UnixMilli(int64(n))
		}
	}
	if date.Unix() <= 0 || date.UTC().Year() > 9999 {
		return time.Time{}
	}
	return date
}
