package app_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"example.com/millrace/internal/testenv"
)

const twoEvents = `{"eventId":"1","type":"T","key":"é"}` + "\n" + `{"eventId":2,"type":"T","Key":7}` + "\n"

func TestPublishTakesFilesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	s, db := newShell(t, "sql://")
	s = s.with(asImporter)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(twoEvents)
	require.NoError(t, err)
	for _, input := range []string{twoEvents, "\ufeff" + strings.ReplaceAll(twoEvents, "\n", " \r\n\r\n"), strings.TrimSpace(twoEvents), utf16} {
		assert.Contains(t, s.run(input, "publish", "t", "--key-field", "key"), "Sent 2")
		assert.Equal(t, twoEvents+"%C3%A9 7", testenv.Value[string](t, db, `
			WITH sent AS (DELETE FROM millrace_broker_messages RETURNING *)
			SELECT string_agg(convert_from(body, 'UTF8') || E'\n', '' ORDER BY position) ||
			       string_agg(substring(headers FROM '_key=([^&]*)'), ' ' ORDER BY position) FROM sent`))
	}
}

func TestPublishNamesABadLineAndSendsNothing(t *testing.T) {
	t.Parallel()
	s, db := newShell(t, "sql://")
	s = s.with(asImporter)
	s.run("", "migrate")
	for line, cause := range map[string]string{
		`{"eventId":"3",`: "one whole JSON object per line", `[]`: "one whole JSON object per line", `{"type":"T"}`: `no "eventId"`,
		`{"eventId":"3"}`: `no "type"`, `{"eventId":"3","type":"T"}`: `"key" is missing`, "{\"key\":\"\xe9\"}": "not UTF-8",
		`{"eventId":"3","type":"T","key":"k","x":"` + strings.Repeat("x", 3<<20) + `"}`: "too large",
	} {
		assert.Regexp(t, `line 3: .*`+cause+`.*nothing was sent`, s.fail(twoEvents+line, "publish", "t", "--key-field", "key"))
	}
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_broker_messages`))
}

func TestPublishTakesArraysHeadersAndFormats(t *testing.T) {
	t.Parallel()
	s, db := newShell(t, "sql://")
	s = s.with(asImporter)
	const pretty = "{\r\n  \"eventId\": \"1\",\r\n  \"type\": \"T\",\r\n  \"n\": 9007199254740993\r\n}"
	sent := func() string {
		return testenv.Value[string](t, db, `WITH sent AS (DELETE FROM millrace_broker_messages RETURNING *)
			SELECT string_agg(headers || ' ' || convert_from(body, 'UTF8'), '' ORDER BY position) FROM sent`)
	}
	assert.Contains(t, s.run("[\n"+pretty+",\n"+pretty+"\n]\n", "publish", "t"), "Sent 2")
	assert.Contains(t, s.run(pretty+pretty, "publish", "t", "--header", "region=eu,us;x=y"), "Sent 2")
	assert.Contains(t, sent(), "region=eu%2Cus%3Bx%3Dy "+pretty)
	assert.Contains(t, s.fail("["+pretty+",\n{}]", "publish", "t"), "line 6")
	assert.Contains(t, s.fail("["+pretty, "publish", "t"), "nothing was sent")

	s.run(pretty, "publish", "t", "--format", "cloudevents")
	assert.Regexp(t, `cloudevents%2Bjson {"data":{"n":9007199254740993},.*"id":"1"`, sent())
	const cloudEvent = `{"specversion":"1.0","id":"1","source":"/a","type":"T"}`
	s.with("TOPIC_FORMATS=t=cloudevents").run(cloudEvent, "publish", "t")
	assert.Contains(t, sent(), cloudEvent)

	assert.Contains(t, s.fail(pretty, "publish", "t", "--format", "xml"), `no format "xml"; choose from`)
	assert.Contains(t, s.with("TOPIC_FORMATS=t").fail("", "check"), "TOPIC_FORMATS must be topic=format pairs")
}
