package process_test

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

func TestNoInputStallsAConsumerOrIsAppliedTwice(t *testing.T) {
	long, deep := strings.Repeat("x", 400_000), strings.Repeat("[", 100_000)
	type headers = message.Metadata
	// Each is sent twice, in this order. N stands for its number.
	inputs := []struct {
		want, body string
		headers    headers
	}{
		{"applied", `{"eventId":"a","type":"Counted","key":"k","n":N}`, nil},
		{"skipped", "\ufeff{ \"N\": 0,\r\n\"Key\": \"\\u006b\", \"Type\": \"Counted\", \"EventId\": \"a\", \"unread\": [{}] }\r\n", nil},
		{"parked", `{"eventId":"a","type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"eventId":"a\u0000","type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"eventId":"` + long + `1","type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"eventId":"` + long + `2","type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"eventId":9007199254740992,"type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"eventId":9007199254740993,"type":"Counted","key":"k","n":N}`, nil},
		{"applied", `{"key":"k","n":N}`, headers{"ce_id": "1", "ce_source": "a", "ce_type": "Counted"}},
		{"applied", `{"key":"k","n":N}`, headers{"ce_id": "1", "ce_source": "b", "ce_type": "Counted"}},
		{"applied", `{"type":"Counted","key":"k","n":N}`, headers{"ce_id": "\x00\xff", "traceparent": "\xff", event.Topic: "elsewhere"}},
		{"applied", `{"eventId":"b","type":"Counted","key":"'); --<script>","n":N,"occurredAt":"+99999-01-01"}`, nil},
		{"parked", `{"eventId":"c","type":"Renamed","key":7}`, nil},
		{"parked", `{"type":"Counted","key":"k","n":N}`, nil},
		{"parked", `{"eventId":"d","key":"k","n":N}`, nil},
		{"parked", `{"eventId":"e","type":"Counted","key":"k","n":1.5}`, nil},
		{"parked", `{"eventId":"f","type":"Counted","key":"k","n":9999999999}`, nil}, // too large for its column
		{"parked", `{"eventId":"g","type":"Counted","key":"\u0000","n":N}`, nil},
		{"parked", `{"eventId":"h","type":"Counted","key":"k","n":N,"deep":` + deep + `}`, nil},
		{"parked", "{\"eventId\":\"i\",\"type\":\"Counted\",\"key\":\"caf\xe9\",\"n\":N}", nil},
		{"parked", "\x1f\x8b\x08\x00", nil},
		{"parked", "", nil},
		{"applied", `{"eventId":"last","type":"Counted","key":"k","n":N}`, nil},
	}
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.options.SkipParked = true // Otherwise the two that fail in SQL would hold the one key.
		f.start()
		var applied []string
		parked := 0
		for n, input := range inputs {
			msg := message.NewMessage("", []byte(strings.Replace(input.body, `"n":N`, fmt.Sprint(`"n":`, n), 1)))
			maps.Copy(msg.Metadata, input.headers)
			msg.Metadata[event.Key] = "one lane"
			require.NoError(t, f.broker.Publish("in", msg, msg))
			switch input.want {
			case "applied":
				applied = append(applied, fmt.Sprint(n))
			case "parked":
				parked++
			}
		}
		testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT 1 FROM log WHERE n = $1)`, len(inputs)-1)
		assert.Equal(t, strings.Join(applied, " "), testenv.Value[string](t, f.db, `SELECT string_agg(n::text, ' ' ORDER BY id) FROM log WHERE consumer = 'first'`))
		assert.Equal(t, parked, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))
	})
}
