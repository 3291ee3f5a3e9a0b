package handlertest_test

import (
	"context"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

func TestTheServicesMiddlewareWrapsAGroupsCall(t *testing.T) {
	t.Parallel()
	var steps []string
	call := func(context.Context, string, Booked) (string, error) {
		steps = append(steps, "call")
		return "seat 7", nil
	}
	record := func(_ context.Context, _ *handlers.Tx, _ Booked, answer string) error {
		steps = append(steps, answer)
		return nil
	}
	kit := handlertest.New(t, handlers.Module{Name: "m", Consumers: []handlers.Consumer{handlers.Group("book", "seats", handlers.OnCall(call, record))}})
	kit.Use(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			steps = append(steps, handlers.MetaOf(msg.Context()).Type)
			return next(msg)
		}
	})
	kit.Deliver("book", Booked{})
	assert.Equal(t, []string{"Booked", "call", "seat 7"}, steps)
}

func TestAnEmitUnderAnotherKeyThanTheDeclaredOneFails(t *testing.T) {
	t.Parallel()
	emitUnder := func(key string) handlers.Consumer {
		return handlers.Plain(key, "seats", func(_ context.Context, tx *handlers.Tx, _ Booked) error { return tx.Emit("holds", key, &Reserved{}) })
	}
	kit := handlertest.New(t, handlers.Module{
		Name:      "m",
		Consumers: []handlers.Consumer{emitUnder("row"), emitUnder("seat")},
		Emits:     []handlers.Emission{handlers.EmitsBy("holds", func(Reserved) string { return "row" })},
	})
	assert.Len(t, kit.Deliver("row", Booked{}), 1)
	assert.Contains(t, kit.Parks("seat", Booked{}), "use the key that EmitsBy names")
}
