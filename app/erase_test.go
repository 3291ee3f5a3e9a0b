package app_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
)

// SignedUp says what its handler is to do.
type SignedUp struct {
	Email string `json:"email"`
	Do    string `json:"do"`
}

func (SignedUp) Validate() error { return nil }

// signUpsModule keeps no address in a table of its own.
func signUpsModule() handlers.Module {
	take := func(_ context.Context, tx *handlers.Tx, e SignedUp) error {
		switch e.Do {
		case "fail":
			return fmt.Errorf("no mailbox %q", e.Email)
		case "wait":
			return handlers.RetryAfter(time.Hour, errors.New("later, "+e.Email))
		case "remind":
			return tx.Schedule("reminder", time.Now().Add(time.Hour), "welcomes", e.Email, e)
		}
		return tx.Emit("welcomes", e.Email, e)
	}
	post := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, e SignedUp) (SignedUp, error) {
		_, err := tx.ExecContext(ctx, `INSERT INTO posts DEFAULT VALUES`)
		return e, errors.Join(err, tx.Emit("sign-ups", e.Email, e))
	}
	return handlers.Module{
		Name:       "signups",
		Migrations: fstest.MapFS{"migrations/001_posts.sql": {Data: []byte("-- +goose Up\nCREATE TABLE posts (id serial);")}},
		Consumers:  []handlers.Consumer{handlers.Plain("take", "sign-ups", take).With(handlers.Options{MaxAttempts: 2, SkipParked: true})},
		Routes:     []handlers.Route{handlers.Post("/sign-ups", post)},
		Emits:      []handlers.Emission{handlers.Emits[SignedUp]("sign-ups"), handlers.Emits[SignedUp]("welcomes")},
	}
}

func init() { programs["sign-ups"] = signUpsModule }

func TestAnErasedTextIsNotInADump(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	server := testenv.Own(t, embedded.Postgres)
	db := testenv.Open(t, server.URL)
	s := shell{t, []string{"DATABASE_URL=" + server.URL, "BROKER_URL=sql://", "TEST_MODULE=sign-ups"}}
	running := s.serve()
	dump := func() string {
		bin, err := embedded.PostgresBin(t.Context())
		require.NoError(t, err)
		return strings.ToLower(string(mustRun(t, exec.Command(filepath.Join(bin, "pg_dump"), server.URL+"&options=-cbytea_output%3Descape"))))
	}
	post := func(key, email string) (int, string) {
		return call(t, "POST", running.url+"/sign-ups", key, `{"email":"`+email+`"}`)
	}
	post("hers", "Ada@Example.com")
	_, his := post("his", "bob@example.com")
	s.run(`
		{"eventId":"1","type":"SignedUp","email":"ada@example.com","do":"remind"}
		{"eventId":"2","type":"SignedUp","email":"ada@example.com","do":"fail"}
		{"eventId":"3","type":"SignedUp","email":"ada\u0040example.com","do":"wait"}`, "publish", "sign-ups", "--key-field", "email")
	var zipped bytes.Buffer
	zip := gzip.NewWriter(&zipped)
	fmt.Fprint(zip, `{"eventId":"4","type":"SignedUp","email":"bob@example.com","friend":"ada@example.com"}`)
	require.NoError(t, zip.Close())
	compressed := message.NewMessage("", zipped.Bytes())
	compressed.Metadata["content-encoding"] = "gzip"
	broker, err := pubsub.Open(pubsub.Config{URL: "sql://", DB: db})
	require.NoError(t, err)
	require.NoError(t, errors.Join(broker.Publish("sign-ups", compressed), broker.Close()))
	testenv.AwaitValue(t, db, "1 1 1 t", `SELECT concat_ws(' ', (SELECT count(*) FROM millrace_dead_letters), (SELECT count(*) FROM millrace_waiting_messages),
		(SELECT count(*) FROM millrace_timers), (SELECT count(*) >= 2 FROM millrace_consumer_activity WHERE names IS NOT NULL))`)
	s.awaitDrained("take")

	testenv.Exec(t, db, `INSERT INTO processed_messages (consumer, message_id, outcome) VALUES ('other', '5', 'given up: ada@example.com has left')`)

	before := dump()
	assert.Contains(t, s.run("", "erase", "--dry-run", "ada@example.com"), "Can be erased from stored HTTP answers: 1.")
	assert.Equal(t, strings.Count(before, "ada"), strings.Count(dump(), "ada"))
	report := s.followDocs("erasure.md", "Erasing a text")
	for _, line := range []string{
		"Erased from stored HTTP answers: 1.", "Erased from consumed messages on sql://: 5.", "Erased from what markers keep for lookups: 2.",
		"Left in topics on sql:// that have no consumer: 1 (welcomes).", "Left in dead letters: 1 (1).",
		"Left in waiting messages: 1.", "Left in timers: 1 (reminder).", "Erased from causes of giving up: 1.",
	} {
		assert.Contains(t, report, line)
	}

	s.run("", "timers", "cancel", "reminder")
	s.run("", "waiting", "cancel", "take", "ada@example.com")
	s.run("", "dead-letters", "discard", "--consumer", "take")
	report += s.run("", "erase", "--also-unread", "ADA@example.com")
	assert.NotRegexp(t, `ada(@|%40|\\+u0040)`, dump())
	assert.Contains(t, s.run("ada@example.com\r\n", "erase"), "The text was not found.")

	status, answer := post("hers", "Ada@Example.com")
	assert.Equal(t, http.StatusGone, status)
	assert.Contains(t, answer, "answered with 201")
	_, answer = post("his", "bob@example.com")
	assert.Equal(t, his, answer)
	assert.Equal(t, 2, testenv.Value[int](t, db, `SELECT count(*) FROM posts`))
	assert.Contains(t, s.run("", "reprocess", "take", "--since", "1h"), "0 applied, 1 applied already, 5 left out as erased.")

	log, err := running.stop(syscall.SIGTERM)
	require.NoError(t, err)
	assert.NotContains(t, strings.ToLower(log+report+s.run("", "actions")), "ada@")
	assert.Contains(t, s.fail("", "erase", "a"), "at least four characters")
}

func TestErasingListsWhatIsOnTheBroker(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]string{
		"apache-kafka": `Left in kafka://.*: 2 \(sign-ups partition \d offset 0, welcomes partition \d offset 0\)`,
		"rabbitmq":     "Its queues cannot be searched",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, db := newShell(t, testenv.URL(t, name))
			s = s.with("TEST_MODULE=sign-ups")
			s.serve()
			s.run(`{"eventId":"1","type":"SignedUp","email":"ada@example.com"}`, "publish", "sign-ups")
			testenv.AwaitValue(t, db, true, `SELECT EXISTS (TABLE processed_messages)`)
			if name != "rabbitmq" { // No queue takes its welcome there.
				s.awaitDrained("take")
			}
			assert.Regexp(t, want, s.run("", "erase", "ada@example.com"))
		})
	}
}
