package outbox_test

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
)

func TestARowGivesBackItsMessageWhateverItLeavesOut(t *testing.T) {
	t.Parallel()
	_, db := testenv.Database(t, store.Schema)
	for _, c := range []struct{ id, body, headers string }{
		{"evt_1", `{"eventId":"evt_1","n":1}`, "_key=k"},
		{"evt_1", `{"eventId":"evt_10"}`, "_key=k&_topic=out&_watermill_message_uuid=evt_1"},
		{"evt_1", `{"n":1}`, "_key=k&_topic=out&_watermill_message_uuid=evt_1"},
		{`a"b`, `{"eventId":"a\"b"}`, "_key=k&_topic=out&_watermill_message_uuid=a%22b"},
		{"", `{"eventId":"evt_1"}`, "_key=k&_topic=out"},
		{"", `{"eventId":""}`, "_key=k&_topic=out"},
	} {
		msg := message.NewMessage(c.id, []byte(c.body))
		msg.Metadata = message.Metadata{event.Topic: "out", event.Key: "k"}
		require.NoError(t, outbox.Add(t.Context(), db, msg))
		headers := testenv.Value[string](t, db, `DELETE FROM millrace_outbox RETURNING headers`)
		assert.Equal(t, c.headers, headers)
		assert.True(t, msg.Equals(outbox.Unpack("out", headers, msg.Payload)), c.body)
	}
}
