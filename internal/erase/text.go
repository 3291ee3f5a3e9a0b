// Package erase finds a text wherever the core keeps messages and answers, and removes what the promise does not need.
// The rows are searched here and not by PostgreSQL, so the text reaches no server's log.
package erase

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/text/unicode/norm"

	"example.com/millrace/pubsub/event"
)

// Text is what is searched for. It matches in any letter case, and inside a longer word too.
type Text struct{ folded []byte }

// NewText refuses a text that is too short to be one person's.
func NewText(text string) (Text, error) {
	text = strings.TrimSpace(text)
	if utf8.RuneCountInString(text) < 4 || !utf8.ValidString(text) || strings.ContainsAny(text, "\r\n") {
		return Text{}, errors.New("give one line of text, with at least four characters")
	}
	return Text{fold([]byte(text))}, nil
}

func fold(text []byte) []byte { return bytes.ToLower(norm.NFC.Bytes(text)) }

// escapes matches a run of JSON's escapes. Go and PostgreSQL quote with the same ones.
var escapes = regexp.MustCompile(`(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+`)

// In reports whether data holds the text, plainly or quoted up to twice over.
func (t Text) In(data []byte) bool {
	for quoted := 0; !bytes.Contains(fold(data), t.folded); quoted++ {
		if quoted == 2 || !bytes.ContainsRune(data, '\\') {
			return false
		}
		data = escapes.ReplaceAllFunc(data, func(run []byte) []byte {
			var plain string
			_ = json.Unmarshal([]byte(`"`+string(run)+`"`), &plain) // The pattern matches only what is valid.
			return []byte(plain)
		})
	}
	return true
}

// InMessage also looks in the headers, in a compressed body, and in a CloudEvent's base64.
func (t Text) InMessage(ctx context.Context, msg *message.Message) bool {
	for name, value := range msg.Metadata {
		if t.In([]byte(name + " " + value)) {
			return true
		}
	}
	if plain, err := event.Inflate(msg); err == nil {
		msg = plain
	}
	if t.In([]byte(msg.UUID)) || t.In(msg.Payload) {
		return true
	}
	if !bytes.Contains(msg.Payload, []byte("data_base64")) {
		return false
	}
	decoded, _ := event.Format{}.Decode(ctx, msg, event.Everything) // What cannot be read has been searched as it is.
	return t.In(decoded.Data)
}
