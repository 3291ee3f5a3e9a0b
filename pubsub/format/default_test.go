package format_test

import (
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/internal/formattest"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

const uuidHeader = "_watermill_message_uuid"

func structured(id, rest string) string {
	return `{"specversion":"1.0","id":"` + id + `","source":"/a","type":"Counted",` + rest + `}`
}

func gzipped(text string) string {
	var out strings.Builder
	w := gzip.NewWriter(&out)
	_, _ = io.WriteString(w, text)
	w.Close()
	return out.String()
}

func TestWhatIsReadWithNoConfiguration(t *testing.T) {
	t.Parallel()
	s := formattest.New(t, handlers.Module{})
	const ownFields = `{"shelfId":"s1","count":3,"eventId":"concert","type":7,"occurredAt":"1999-01-01"}`
	binary := func(id string) map[string]string {
		return headers("ce_id", id, "ce_source", "/a", "ce_type", "Counted")
	}
	for want, msg := range map[string]raw{
		"flat":   {Body: `{"eventId":"flat","type":"Counted","shelfId":"s1","count":3}`, Headers: binary("not this")},
		"case":   {Body: `{"eventId":"case","type":" cOUNTED ","shelfId":"s1","count":3}`},
		"plain":  {Body: `{"eventId":"plain","type":"Counted","shelfId":"s1","count":3}`, Headers: headers("content-encoding", "gzip")},
		"/a#1":   {Body: data, Headers: binary("1")},
		"/a#2":   {Body: ownFields, Headers: binary("2")},
		"/a#3":   {Body: ownFields, Headers: binary("3")},
		"/a#4":   {Body: data, Headers: headers("Ce-Id", "4", "Ce-Source", "/a", "Ce-Type", "Counted")},
		"/a#5":   {Body: data, Headers: headers("cloudEvents:id", "5", "cloudEvents:source", "/a", "cloudEvents:type", "Counted")},
		"/a#6":   {Body: structured("6", `"data":`+ownFields)},
		"/a#7":   {Body: structured("7", `"data_base64":"`+base64.StdEncoding.EncodeToString([]byte(data))+`"`)},
		"/a#8":   {Body: structured("8", `"data":`+strconv.Quote(data)), Headers: headers("Content-Type", "application/cloudevents+json")},
		"/a#9":   {Body: gzipped(structured("9", `"data":`+data)), Headers: headers("Content-Encoding", "gzip")},
		"cqrs":   {Body: `{"shelfId":"s1","count":3,"type":"bonus"}`, Headers: headers(uuidHeader, "cqrs", "name", "events.Counted")},
		"spring": {Body: `{"eventId":"spring","shelfId":"s1","count":3}`, Headers: headers("__TypeId__", "org.example.Events$Counted")},
		"dotnet": {Body: data, Headers: headers(uuidHeader, "dotnet", event.TypeProperty, "Shop.Counted, Shop.Contracts")},
	} {
		assert.Equal(t, want+" s1 3", s.Twice(msg))
	}

	// Another encoding of an event is a duplicate, and other content is a conflict.
	assert.Empty(t, s.Twice(raw{Body: structured("1", `"data":`+data), Headers: headers(uuidHeader, "resent")}))
	assert.Contains(t, s.Parks("count", raw{Body: structured("1", `"data":{"shelfId":"s1","count":4}`)}), "conflict")

	s.Ignores("count", raw{Body: data, Headers: headers(uuidHeader, "1", "name", "events.Moved")})
	s.Ignores("count", raw{Body: data, Headers: headers(uuidHeader, "1", event.TypeProperty, "visitor.counted")})
	s.Ignores("count", raw{Body: `{"type":"Counted"}`, Headers: headers("ce_id", "1", "ce_type", "Audited")})
}

func TestWhatCannotBeReadNamesItsCause(t *testing.T) {
	t.Parallel()
	s := formattest.New(t, handlers.Module{})
	gzipHeader := headers("content-encoding", "gzip")
	bomb := gzipped(strings.Repeat(" ", event.MaxDecoded+1))
	for _, c := range []struct {
		cause string
		msg   raw
	}{
		{"=confluent to TOPIC_FORMATS", raw{Body: "\x00\x00\x00\x00\x01\x02a"}},
		{"=confluent to TOPIC_FORMATS", raw{Body: "\x00\x00\x00\x00\x01\x02a", Headers: headers("ce_id", "1", "ce_type", "Counted")}},
		{"=masstransit to TOPIC_FORMATS", raw{Body: `{"messageType":["urn:message:A:Counted"],"message":{}}`}},
		{"=watermill to TOPIC_FORMATS", raw{Body: "\n\x02s1", Headers: headers(uuidHeader, "1", "name", "pb.Counted")}},
		{"=debezium to TOPIC_FORMATS", raw{Body: `{"type":"bonus"}`, Headers: headers("id", "1", "eventType", "Counted")}},
		{"=debezium to TOPIC_FORMATS", raw{Body: strconv.Quote(data)}},
		{"=debezium to TOPIC_FORMATS", raw{Key: "s1"}},
		{"has no id", raw{Body: data, Headers: headers("__TypeId__", "Counted")}},
		{"not valid JSON", raw{Body: `{"shelf`, Headers: headers("__TypeId__", "Other")}},
		{"not valid JSON", raw{Body: `{"shelf`, Headers: headers("ce_id", "1", "ce_type", "Counted")}},
		{`lacks its "id"`, raw{Body: structured("", `"data":`+data), Headers: headers(uuidHeader, "1")}},
		{"batch of CloudEvents", raw{Body: "[]", Headers: headers("content-type", "application/cloudevents-batch+json")}},
		{"too large once decoded", raw{Body: bomb, Headers: gzipHeader}},
		{"longer than it says", raw{Body: bomb[:len(bomb)-4] + "\x10\x00\x00\x00", Headers: gzipHeader}},
		{"gzip", raw{Body: gzipped(data)[:20], Headers: gzipHeader}},
	} {
		assert.Contains(t, s.Parks("count", c.msg), c.cause, "%.40q", c.msg.Body)
	}
}

func TestACloudEventsTimeProtectsItAfterPruning(t *testing.T) {
	t.Parallel()
	s := formattest.New(t, handlers.Module{})
	msg := raw{Body: structured("1", `"time":"2020-01-01T00:00:00Z","data":`+data)}
	s.Twice(msg)
	_, err := idempotency.Prune(t.Context(), s.DB, 0)
	require.NoError(t, err)
	assert.Contains(t, s.Parks("count", msg), "too old")
}

// Whole is written for the whole of a structured CloudEvent.
type Whole struct {
	Subject string
	Data    formattest.Counted
}

func (e Whole) Validate() error { return e.Data.Validate() }

// Upload is an event's data, with a field of its own that is named data.
type Upload struct{ Data string }

func (e Upload) Validate() error { return handlers.CheckID("data", e.Data) }

func TestAStructMayMapTheWholeCloudEvent(t *testing.T) {
	t.Parallel()
	var got []handlers.Event
	s := formattest.New(t, handlers.Module{Consumers: []handlers.Consumer{
		handlers.Plain("whole", "in", keep[Whole](&got), handlers.Types[Whole]("Counted")),
		handlers.Plain("upload", "in", keep[Upload](&got), handlers.Types[Upload]("Counted")),
	}})
	s.Deliver("whole", raw{Body: structured("1", `"subject":"x","data":`+data)})
	s.Deliver("upload", raw{Body: structured("1", `"data":{"data":"inner"}`)})
	assert.Equal(t, []handlers.Event{Whole{"x", formattest.Counted{ShelfID: "s1", Count: 3}}, Upload{"inner"}}, got)
}

func keep[E handlers.Event](all *[]handlers.Event) func(context.Context, *handlers.Tx, E) error {
	return func(_ context.Context, _ *handlers.Tx, e E) error {
		*all = append(*all, e)
		return nil
	}
}

// The format flat reads every message by its body alone, so it stands for a topic's earlier format too.
func TestAMessageWhoseIDIsNowReadDifferentlyIsStillADuplicate(t *testing.T) {
	t.Parallel()
	var got []handlers.Event
	s := formattest.New(t, handlers.Module{})
	former := (&consume.Runtime{DB: postgres.New(s.DB), Formats: map[string]event.Format{"in": event.Flat}}).
		Start(handlers.Plain("count", "in", keep[formattest.Counted](&got)))
	defer former.Stop()
	refund := func(id string, count int) raw {
		body := fmt.Sprintf(`{"eventId":"concert","shelfId":"s1","count":%d}`, count)
		return raw{Body: body, Headers: headers("ce_id", id, "ce_source", "/a", "ce_type", "Counted")}
	}
	formerly := func(r raw) {
		msg := event.Unpack("", []byte(r.Body))
		msg.Metadata = r.Headers
		require.NoError(t, former.Run(t.Context(), msg))
	}

	formerly(refund("1", 3))
	assert.Equal(t, "/a#2 s1 5, /a#3 s1 3", s.Twice(refund("2", 5), refund("1", 3), refund("3", 3)))
	assert.Len(t, got, 1)
}

func TestLetterCaseCountsWhereItTellsTypesApart(t *testing.T) {
	t.Parallel()
	var got []handlers.Event
	s := formattest.New(t, handlers.Module{Consumers: []handlers.Consumer{
		handlers.Group("both", "in",
			handlers.On(keep[formattest.Counted](&got), handlers.Types[formattest.Counted]("counted")),
			handlers.On(keep[Upload](&got), handlers.Types[Upload]("COUNTED"))),
	}})
	flat := func(eventType string) raw {
		return raw{Body: `{"eventId":"1","shelfId":"s1","type":"` + eventType + `"}`}
	}
	assert.Contains(t, s.Parks("both", flat("countED")), "ambiguous")
	s.Ignores("both", flat("Counted"))
	s.Ignores("count", flat("counted"))
	s.Deliver("both", flat("counted "))
	assert.Len(t, got, 1)
}

func TestAConsumerCanParkWhatItDoesNotHandleAndGoByABusinessKey(t *testing.T) {
	t.Parallel()
	var got []handlers.Event
	byShelf := handlers.KeyedBy(func(e formattest.Counted) string { return e.ShelfID })
	s := formattest.New(t, handlers.Module{Consumers: []handlers.Consumer{
		handlers.Plain("strict", "in", keep[formattest.Counted](&got), byShelf).With(handlers.Options{ParkUnhandled: true}),
	}})
	assert.Contains(t, s.Parks("strict", raw{Body: `{"eventId":"1","type":"Moved"}`}), "does not handle")
	withoutID := raw{Body: data, Headers: headers("__TypeId__", "org.example.Counted")}
	s.Deliver("strict", withoutID, withoutID)
	assert.Len(t, got, 1)
}

func FuzzDefault(f *testing.F) {
	f.Add(gzipped(structured("1", `"data":`+data)), "content-encoding", "gzip")
	formattest.Fuzz(f, event.Format{}, "content-encoding", data, structured("1", `"data":`+data), gzipped(data), "\x00\x00\x00\x00\x01")
}
