package handlers_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/embedded/testenv"
	"example.com/millrace/handlers"
)

func TestOnlyASuccessfulRequestWritesAndEmits(t *testing.T) {
	b := newBench(t)
	module := handlers.Module{Routes: []handlers.Route{handlers.Post("/notes", func(ctx context.Context, tx *handlers.Tx, _ *http.Request, in Noted) (Noted, error) {
		if err := errors.Join(note(ctx, tx, in), tx.Emit("notes", "", in)); err != nil || in.Text == "panic" {
			panic(err)
		}
		return in, map[string]error{
			"error": errors.New("private"), "outage": handlers.Outage(errors.New("private")),
			"permanent": handlers.Permanent(errors.New("never")), "problem": handlers.Problem(http.StatusForbidden, "no"),
		}[in.Text]
	})}}
	api, err := b.API(module)
	require.NoError(t, err)

	for request, status := range map[string]int{
		`POST /notes {"text":"good"}`: 201, `POST /notes {"text":""}`: 400, `POST /notes {"text":`: 400,
		`POST /notes {"text":"problem"}`: 403, `POST /notes {"text":"permanent"}`: 422, `POST /notes {"text":"error"}`: 500,
		`POST /notes {"text":"panic"}`: 500, `POST /notes {"text":"outage"}`: 503, `GET /notes -`: 405, `GET /nowhere -`: 404,
	} {
		parts, w := strings.Fields(request), httptest.NewRecorder()
		r := httptest.NewRequestWithContext(t.Context(), parts[0], parts[1], strings.NewReader(parts[2]))
		r.Header.Set("Idempotency-Key", request)
		api.ServeHTTP(w, r)
		assert.Equal(t, status, w.Code, request)
		assert.Equal(t, status >= 400, w.Header().Get("Content-Type") == "application/problem+json", request)
		assert.NotContains(t, w.Body.String(), "private")
	}
	assert.Equal(t, "good", b.notes())
	assert.Equal(t, 1, testenv.Value[int](t, b.DB, `SELECT count(*) FROM outbox`))

	_, err = b.API(module, module)
	assert.ErrorContains(t, err, "POST /notes")
}
