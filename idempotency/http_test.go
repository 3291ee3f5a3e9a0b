package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// post sends a request to a handler that writes a row, and answers with status and the row count.
func (b *bench) post(key, path, body string, status func() int) *httptest.ResponseRecorder {
	r, w := httptest.NewRequestWithContext(b.t.Context(), http.MethodPost, path, strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	idempotency.HTTP(b.DB, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var n int
		assert.NoError(b.t, idempotency.Tx(r.Context()).QueryRowContext(r.Context(),
			`INSERT INTO effects VALUES ('') RETURNING (SELECT count(*) + 1 FROM effects)`).Scan(&n))
		w.Header().Set("Location", fmt.Sprint("/", n))
		w.WriteHeader(status())
		fmt.Fprint(w, n)
	})).ServeHTTP(w, r)
	return w
}

func created() int { return http.StatusCreated }

func TestARepeatedRequestGetsTheFirstAnswer(t *testing.T) {
	b := newBench(t)
	for _, again := range [][2]string{{`k"1`, `{"a":1,"b":2}`}, {`k"1`, `{"a":1,"b":2}`}, {`"k\"1"`, "{ \"b\": 2,\r\n\"a\": 1 }"}} {
		w := b.post(again[0], "/", again[1], created)
		assert.Equal(t, "201 /1 1", fmt.Sprint(w.Code, " ", w.Header().Get("Location"), " ", w.Body))
	}
	assert.Equal(t, 1, b.rows("effects"))
}

func TestBadRequestsAreRefusedUnrun(t *testing.T) {
	b := newBench(t)
	b.post("k", "/", `{"a":9007199254740992}`, created)
	for _, c := range []struct {
		key, path, body string
		status          int
	}{
		{"", "/", "", 400}, {`""`, "/", "", 400}, {"é", "/", "", 400}, {strings.Repeat("k", 256), "/", "", 400},
		{"k", "/", `{"a":9007199254740993}`, 422}, {"k", "/other", `{"a":9007199254740992}`, 422},
		{"large", "/", strings.Repeat(" ", 1<<20+1), 413},
	} {
		w := b.post(c.key, c.path, c.body, created)
		assert.Equal(t, c.status, w.Code, "%.20q", c.key)
		assert.Equal(t, "application/problem+json", w.Header().Get("Content-Type"))
	}
	assert.Equal(t, 1, b.rows("effects"))
}

func TestARequestThatIsStillRunningIsAConflict(t *testing.T) {
	b := newBench(t)
	first := b.post("k", "/", "", func() int {
		assert.Equal(t, http.StatusConflict, b.post("k", "/", "", created).Code)
		assert.Equal(t, http.StatusCreated, b.post("another", "/", "", created).Code)
		return http.StatusCreated
	})
	assert.Equal(t, http.StatusCreated, first.Code)
	assert.Equal(t, 2, b.rows("effects"))
}

func TestAClientErrorIsStoredAndAServerErrorIsNot(t *testing.T) {
	b := newBench(t)
	for key, status := range map[string]int{"client": 402, "server": 500} {
		assert.Equal(t, status, b.post(key, "/", "", func() int { return status }).Code)
	}
	assert.Zero(t, b.rows("effects"))
	assert.Equal(t, 402, b.post("client", "/", "", created).Code)
	assert.Equal(t, 201, b.post("server", "/", "", created).Code)
}

func TestOldKeysArePruned(t *testing.T) {
	b := newBench(t)
	b.post("old", "/", "", created)
	testenv.Exec(t, b.DB, `UPDATE millrace_idempotency_keys SET created_at = now() - interval '2 hours'`)
	b.post("new", "/", "", created)
	_, err := idempotency.Prune(t.Context(), b.DB, time.Hour)
	require.NoError(t, err)
	assert.Equal(t, "new", testenv.Value[string](t, b.DB, `SELECT string_agg(key, ',') FROM millrace_idempotency_keys`))
}

func TestNoAnswerComesBeforeTheStandbyHasIt(t *testing.T) {
	t.Parallel()
	primary, standby := testenv.Replicated(t)
	require.NoError(t, testenv.Migrate(t.Context(), primary.URL, false, postgres.Schema{Name: "i", Files: idempotency.Migrations}))
	b := &bench{Config: idempotency.Config{DB: testenv.Open(t, primary.URL)}, t: t}
	testenv.Exec(t, b.DB, `CREATE TABLE effects (id bytea)`)
	standby.Crash()

	const waiting = `FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND backend_type = 'client backend'`
	statuses := make(chan int, 1)
	postAndWait := func() {
		go func() { statuses <- b.post("k", "/", "", created).Code }()
		testenv.AwaitValue(t, b.DB, true, `SELECT count(*) > 0 `+waiting)
	}
	postAndWait()
	testenv.Exec(t, b.DB, `SELECT pg_cancel_backend(pid) `+waiting) // The commit can now be seen, on the primary alone.
	require.Equal(t, http.StatusServiceUnavailable, testenv.Receive(t, statuses))

	postAndWait()
	require.Empty(t, statuses, "the answer was replayed before the standby had it")
	require.NoError(t, standby.Restart(t.Context()))
	assert.Equal(t, http.StatusCreated, testenv.Receive(t, statuses))
	assert.Equal(t, 1, b.rows("effects"))
}

func TestKeysThatWereStoredBeforeTheirRouteKnewItsCallersStillReplay(t *testing.T) {
	b := newBench(t)
	b.post("k", "/", `"first"`, created)
	scoped := idempotency.Requests{DB: b.DB, Caller: func(context.Context) string { return "someone" }}
	post := func(body string) int {
		w := httptest.NewRecorder()
		r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", strings.NewReader(body))
		r.Header.Set("Idempotency-Key", "k")
		accept := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) }
		scoped.Middleware(http.HandlerFunc(accept)).ServeHTTP(w, r)
		return w.Code
	}
	assert.Equal(t, http.StatusCreated, post(`"first"`))
	assert.Equal(t, http.StatusAccepted, post(`"of another client"`))
}
