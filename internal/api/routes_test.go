package api_test

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/api"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

type Noted struct {
	Text string `json:"text"`
}

func (e Noted) Validate() error { return handlers.CheckID("text", e.Text) }

func note(ctx context.Context, tx *handlers.Tx, e Noted) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO notes VALUES ($1)`, e.Text)
	return err
}

func newConfig(t *testing.T) api.Config {
	t.Parallel()
	_, db := testenv.Database(t, modules.Schemas()...)
	testenv.Exec(t, db, `CREATE TABLE notes (text text)`)
	return api.Config{DB: postgres.New(db), Service: "test", Log: slog.New(slog.NewTextHandler(t.Output(), nil))}
}

func TestOnlyASuccessfulRequestWritesAndEmits(t *testing.T) {
	cfg := newConfig(t)
	module := handlers.Module{Routes: []handlers.Route{handlers.Post("/notes", func(ctx context.Context, tx *handlers.Tx, _ *http.Request, in Noted) (Noted, error) {
		if err := errors.Join(note(ctx, tx, in), tx.Emit("notes", "", in)); err != nil || in.Text == "panic" {
			panic(err)
		}
		return in, map[string]error{
			"error": errors.New("private"), "outage": handlers.Outage(errors.New("private")),
			"permanent": handlers.Permanent(errors.New("never")), "problem": handlers.Problem(http.StatusForbidden, "no"),
		}[in.Text]
	})}}
	routes, err := api.New(cfg, module)
	require.NoError(t, err)

	for request, status := range map[string]int{
		`POST /notes {"text":"good"}`: 201, `POST /notes {"text":""}`: 400, `POST /notes {"text":`: 400,
		`POST /notes {"text":"problem"}`: 403, `POST /notes {"text":"permanent"}`: 422, `POST /notes {"text":"error"}`: 500,
		`POST /notes {"text":"panic"}`: 500, `POST /notes {"text":"outage"}`: 503, `GET /notes -`: 405, `GET /nowhere -`: 404,
	} {
		parts, w := strings.Fields(request), httptest.NewRecorder()
		r := httptest.NewRequestWithContext(t.Context(), parts[0], parts[1], strings.NewReader(parts[2]))
		r.Header.Set("Idempotency-Key", request)
		routes.ServeHTTP(w, r)
		assert.Equal(t, status, w.Code, request)
		assert.Equal(t, status >= 400, w.Header().Get("Content-Type") == "application/problem+json", request)
		assert.NotContains(t, w.Body.String(), "private")
	}
	assert.Equal(t, "good", testenv.Value[string](t, cfg.DB, `SELECT string_agg(text, ' ') FROM notes`))
	assert.Equal(t, 1, testenv.Value[int](t, cfg.DB, `SELECT count(*) FROM millrace_outbox`))

	_, err = api.New(cfg, module, module)
	assert.ErrorContains(t, err, "POST /notes")
}

func TestARequestThatTheDatabaseForgotMintsTheSameID(t *testing.T) {
	cfg := newConfig(t)
	cfg.Retention = 100 * 365 * 24 * time.Hour
	mint := func(_ context.Context, tx *handlers.Tx, _ *http.Request, _ Noted) (string, error) {
		return tx.NewID(""), nil
	}
	module := handlers.Module{Routes: []handlers.Route{handlers.Post("/notes", mint)}}
	routes, err := api.New(cfg, module)
	require.NoError(t, err)
	post := func(key, text string) string {
		testenv.Exec(t, cfg.DB, `TRUNCATE millrace_idempotency_keys`)
		w := httptest.NewRecorder()
		r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/notes", strings.NewReader(`{"text":"`+text+`"}`))
		r.Header.Set("Idempotency-Key", key)
		routes.ServeHTTP(w, r)
		return w.Body.String()
	}
	first := post("k", "a")
	assert.Equal(t, first, post("k", "a"))
	assert.NotEqual(t, first, post("k", "b"))
	assert.NotEqual(t, first, post("other", "a"))

	cfg.Retention = time.Nanosecond
	routes, err = api.New(cfg, module)
	require.NoError(t, err)
	assert.NotEqual(t, post("k", "a"), post("k", "a"), "a key that was pruned is a new request")
}
