package debezium_test

import (
	"reflect"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/format/debezium"
)

func TestAnEmptyEventOfAnUndecidedTypeIsNoTombstone(t *testing.T) {
	t.Parallel()
	msg := message.NewMessage("", []byte("null"))
	msg.Metadata = headers("id", "1", "eventType", "Closed")
	d, err := debezium.Format.Decode(t.Context(), msg, func(string) reflect.Type { return nil })
	require.NoError(t, err)
	assert.Equal(t, "Closed", d.Type)
}

func TestAStructWithAFieldNamedPayloadGetsIt(t *testing.T) {
	t.Parallel()
	type forwarded struct {
		Payload struct{ Note string }
		Count   int
	}
	const own = `{"eventType":"Forwarded","payload":{"note":"own"},"count":3}`
	for _, body := range []string{own, `{"eventType":"Forwarded","payload":` + own + `}`} {
		msg := message.NewMessage("", []byte(body))
		msg.Metadata["id"] = "1"
		d, err := debezium.Format.Decode(t.Context(), msg, func(string) reflect.Type { return reflect.TypeFor[forwarded]() })
		require.NoError(t, err)
		assert.JSONEq(t, own, string(d.Data))
	}
}
