package handlertest_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
)

// pgx reports a lost connection with the same error.
func TestADecodersUnexpectedEOFIsNoOutage(t *testing.T) {
	t.Parallel()
	decode := func() error { return json.NewDecoder(strings.NewReader(`{"cut`)).Decode(new(any)) }
	kit := newKit(t, func(context.Context, *handlers.Tx, Visited) error { return decode() })
	assert.Contains(t, kit.Parks("count", Visited{"in the handler"}), "unexpected EOF")

	kit.Use(func(message.HandlerFunc) message.HandlerFunc {
		return func(*message.Message) ([]*message.Message, error) { return nil, decode() }
	})
	assert.Contains(t, kit.Parks("count", Visited{"in a middleware"}), "unexpected EOF")
}
