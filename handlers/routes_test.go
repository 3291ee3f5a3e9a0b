package handlers_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/idempotency"
)

// Posted is the body of these tests' requests.
type Posted struct {
	Text string `json:"text"`
}

func (Posted) Validate() error { return nil }

func routesKit(t *testing.T, routes ...handlers.Route) *handlertest.Kit {
	return handlertest.New(t, handlers.Module{Name: "posts", Routes: routes, Migrations: fstest.MapFS{
		"migrations/001_posts.sql": {Data: []byte(`-- +goose Up
			CREATE TABLE posts (text text, once int UNIQUE DEFERRABLE INITIALLY DEFERRED);`)},
	}})
}

func savePost(ctx context.Context, tx *handlers.Tx, _ *http.Request, in Posted) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO posts VALUES ($1)`, in.Text)
	return err
}

func postSecret(ctx context.Context, tx *handlers.Tx, r *http.Request, in Posted) (handlers.Reply[string], error) {
	return handlers.Reply[string]{Body: "secret", Header: http.Header{"Set-Cookie": {"session=1"}}}, savePost(ctx, tx, r, in)
}

func countPosts(kit *handlertest.Kit) int { return int(kit.Int(`SELECT count(*) FROM posts`)) }

// namedByHeader takes the caller from the header Who, if there is one.
var namedByHeader = handlers.RouteOptions{Middleware: []func(http.Handler) http.Handler{
	func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			next.ServeHTTP(w, handlers.WithCaller(r, r.Header.Get("Who")))
		})
	},
}}

func TestNobodyGetsAnothersAnswer(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret))
	names := []string{"Authorization", "Cookie", "X-API-Key", "Apikey", "X-Auth-Token", "X-Forwarded-Client-Cert", "X-Tenant", "X-User-Id"}
	for _, name := range names {
		post := func(headers ...string) handlertest.Response {
			return kit.Request("POST /posts", `{}`, append(headers, "Idempotency-Key: "+name)...)
		}
		require.Equal(t, http.StatusCreated, post(name+": alice", "X-Request-Id: 1", "User-Agent: one").Status)
		for _, other := range []handlertest.Response{post(name + ": bob"), post()} {
			assert.Equal(t, http.StatusUnprocessableEntity, other.Status, name)
			assert.NotContains(t, other.Body, "secret", name)
		}
		again := post(name+": alice", "X-Request-Id: 2", "User-Agent: two", "Traceparent: 2")
		assert.Equal(t, `"secret"`, again.Body, name)
		assert.Equal(t, "session=1", again.Header.Get("Set-Cookie"), name)
	}
	assert.Len(t, names, countPosts(kit))
}

func TestAHeaderOfAnyNameMayBeACredential(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret).With(namedByHeader))
	post := func(headers ...string) handlertest.Response {
		return kit.Request("POST /posts", `{}`, append(headers, "Idempotency-Key: k")...)
	}
	require.Equal(t, http.StatusCreated, post("X-Badge: alice").Status)
	assert.Equal(t, []int{422, 422}, []int{post("X-Badge: bob").Status, post().Status})

	for _, name := range []string{
		"Accept", "Date", "Via", "Baggage", "X-Forwarded-For", "X-Real-Ip", "X-Correlation-Id", "X-Amzn-Trace-Id", "X-B3-Sampled",
		"Cf-Ray", "X-Azure-Ref", "X-Envoy-Attempt-Count", "X-Retry-Count", "X-Request-Start", "X-Datadog-Parent-Id",
	} {
		again := post("X-Badge: alice", name+": 2")
		assert.Equal(t, `"secret"`, again.Body, name)
		assert.Empty(t, again.Header.Get("Set-Cookie"), "the header may be one that every client sends")
	}
	assert.Equal(t, 1, countPosts(kit))

	for _, badge := range []string{"1", "2"} {
		named := kit.Request("POST /posts", `{}`, "Idempotency-Key: ann's", "Who: ann", "X-Badge: "+badge)
		assert.Equal(t, http.StatusCreated, named.Status, "a named caller may change any header")
	}
	assert.Equal(t, 2, countPosts(kit))
}

func TestAnAnswerStaysWithItsHostName(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret).With(namedByHeader))
	for _, who := range []string{"", "1"} {
		post := func(key, host string) int {
			return kit.Request("POST http://"+host+"/posts", `{"text":"`+who+`"}`, "Idempotency-Key: "+key, "Who: "+who).Status
		}
		assert.Equal(t, []int{201, 422, 201}, []int{post("k", "a.test"), post("k", "b.test"), post("k", "A.test:81")})
		assert.Equal(t, []int{201, 201}, []int{post("replicas", "127.0.0.1:1"), post("replicas", "[::1]:2")})
	}
	assert.Equal(t, 4, countPosts(kit))
}

func TestACookieIsNotReplayedToAnAnonymousRequest(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret))
	assert.NotEmpty(t, kit.Request("POST /posts", `{}`, "Idempotency-Key: k").Header.Get("Set-Cookie"))
	again := kit.Request("POST /posts", `{}`, "Idempotency-Key: k")
	assert.Equal(t, http.StatusCreated, again.Status)
	assert.Empty(t, again.Header.Get("Set-Cookie"))
}

func TestANamedCallerKeepsItsAnswerUnderANewTokenAndGetsNoOthers(t *testing.T) {
	naming := true
	nameCaller := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if naming {
				r = handlers.WithCaller(r, r.Header.Get("Who"))
			}
			next.ServeHTTP(w, r)
		})
	}
	options := handlers.RouteOptions{Middleware: []func(http.Handler) http.Handler{nameCaller}}
	kit := routesKit(t, handlers.Post("/posts", postSecret).With(options))
	post := func(key, who, token string) int {
		return kit.Request("POST /posts", `{}`, "Idempotency-Key: "+key, "Who: "+who, "Authorization: "+token).Status
	}
	assert.Equal(t, []int{201, 201}, []int{post("k", "alice", "old"), post("k", "alice", "new")})
	assert.Equal(t, 1, countPosts(kit))

	naming = false
	require.Equal(t, 201, post("before", "alice", "alice's"), "the route does not name its callers yet")
	naming = true
	assert.Equal(t, []int{422, 201}, []int{post("before", "bob", "bob's"), post("before", "alice", "alice's")})
	assert.Equal(t, 2, countPosts(kit))
}

func TestKeysThatWereStoredWithoutCredentialsStillCount(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret).With(namedByHeader))
	post := func(key string, headers ...string) int {
		return kit.Request("POST /posts", `{}`, append(headers, "Idempotency-Key: "+key)...).Status
	}
	post("bare")
	post("named", "Who: alice", "Authorization: alice's")
	kit.Int(`UPDATE millrace_idempotency_keys SET credentials = NULL RETURNING 1`)

	assert.Equal(t, 201, post("bare"))
	assert.Equal(t, 201, post("named", "Who: alice", "Authorization: alice's"))
	assert.Equal(t, 422, post("bare", "Authorization: bob's"))
	assert.Equal(t, 422, post("bare", "Who: bob", "Authorization: bob's"))
	assert.Equal(t, 2, countPosts(kit))
}

func TestTheServicesOwnFaultIsA500ThatIsNotStored(t *testing.T) {
	type reply = handlers.Reply[string]
	for name, fault := range map[string]func(context.Context, *handlers.Tx) (reply, error){
		"an invalid topic": func(_ context.Context, tx *handlers.Tx) (reply, error) {
			return reply{}, tx.Emit("no topic", "", Posted{})
		},
		"a swallowed emit": func(_ context.Context, tx *handlers.Tx) (reply, error) {
			_ = tx.Emit("no topic", "", Posted{})
			return reply{}, nil
		},
		"an emit that is blamed on the client": func(_ context.Context, tx *handlers.Tx) (reply, error) {
			return reply{}, handlers.Problem(http.StatusBadRequest, tx.Emit("no topic", "", Posted{}).Error())
		},
		"an invalid timer": func(_ context.Context, tx *handlers.Tx) (reply, error) {
			return reply{}, tx.Schedule("", time.Now(), "posts", "", Posted{})
		},
		"a swallowed SQL error": func(ctx context.Context, tx *handlers.Tx) (reply, error) {
			_, _ = tx.ExecContext(ctx, `SELECT 1/0`)
			return reply{}, nil
		},
		"a deferred constraint": func(ctx context.Context, tx *handlers.Tx) (reply, error) {
			_, err := tx.ExecContext(ctx, `INSERT INTO posts VALUES ('', 1), ('', 1)`)
			return reply{}, err
		},
		"an impossible status": func(context.Context, *handlers.Tx) (reply, error) { return reply{Status: 42}, nil },
	} {
		t.Run(name, func(t *testing.T) {
			mended := false
			kit := routesKit(t, handlers.Post("/posts", func(ctx context.Context, tx *handlers.Tx, r *http.Request, in Posted) (reply, error) {
				if err := savePost(ctx, tx, r, in); err != nil || mended {
					return reply{}, err
				}
				return fault(ctx, tx)
			}))
			failed := kit.Request("POST /posts", `{}`, "Idempotency-Key: k")
			assert.Equal(t, http.StatusInternalServerError, failed.Status)
			assert.Contains(t, failed.Body, "Nothing was changed")
			mended = true
			assert.Equal(t, http.StatusCreated, kit.Request("POST /posts", `{}`, "Idempotency-Key: k").Status)
			assert.Equal(t, 1, countPosts(kit))
		})
	}
}

func TestAnAnswerThatAsksForAnotherTryIsNotStored(t *testing.T) {
	var refusal error
	kit := routesKit(t, handlers.Post("/posts", func(context.Context, *handlers.Tx, *http.Request, Posted) (string, error) {
		return "", refusal
	}))
	for _, status := range []int{401, 408, 425, 429} {
		key := fmt.Sprint("Idempotency-Key: ", status)
		refusal = handlers.Problem(status, "Not now.")
		assert.Equal(t, status, kit.Request("POST /posts", `{}`, key).Status)
		refusal = nil
		assert.Equal(t, http.StatusCreated, kit.Request("POST /posts", `{}`, key).Status)
	}
}

func TestTheTextOfAPermanentErrorStaysInTheLog(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", func(context.Context, *handlers.Tx, *http.Request, Posted) (string, error) {
		return "", handlers.Permanent(errors.New("private"))
	}))
	refused := kit.Request("POST /posts", `{}`)
	assert.Equal(t, http.StatusUnprocessableEntity, refused.Status)
	assert.NotContains(t, refused.Body, "private")
}

func postsWebhook(path string) handlers.Route {
	verify := func(r *http.Request, _ []byte) (string, error) { return r.Header.Get("Event-Id"), nil }
	return handlers.Webhook(path, verify, func(ctx context.Context, tx *handlers.Tx, r *http.Request, in Posted) error {
		return errors.Join(savePost(ctx, tx, r, in), tx.Emit("posts", "", Posted{tx.NewID("")}))
	}).With(namedByHeader)
}

func TestWebhookIDsAreScopedByPathAndCaller(t *testing.T) {
	kit := routesKit(t, postsWebhook("/hooks/{tenant}"), postsWebhook("/tree/"), postsWebhook("/fixed"), postsWebhook("/two/{a}/{b}"))
	senders := [][2]string{
		{"/hooks/a", ""}, {"/hooks/b", ""}, {"/hooks/c", ""}, {"/hooks/c", "alice"}, {"/tree/", ""}, {"/tree/a", ""},
		{"/fixed", "alice"}, {"/fixed", "bob"}, {"/two/a%2Fb/c", ""}, {"/two/a/b%2Fc", ""},
	}
	minted := map[string]bool{}
	for range 2 {
		for _, sender := range senders {
			answer := kit.Request("POST "+sender[0], `{}`, "Event-Id: 1", "Who: "+sender[1])
			assert.Equal(t, http.StatusOK, answer.Status)
			for _, e := range answer.Emitted {
				minted[e.JSON] = true
			}
		}
	}
	assert.Equal(t, http.StatusOK, kit.Request("POST /hooks/%61", `{}`, "Event-Id: 1").Status)
	assert.Len(t, senders, countPosts(kit))
	assert.Len(t, minted, len(senders))
}

func TestOtherContentUnderAKnownWebhookIDIsAConflict(t *testing.T) {
	kit := routesKit(t, postsWebhook("/hook"))
	post := func(target, body string) int { return kit.Request("POST "+target, body, "Event-Id: 1").Status }
	assert.Equal(t, 200, post("/hook", `{"text":"a","attempt":1}`))
	assert.Equal(t, 200, post("/hook", `{ "attempt": 2, "text": "a" }`), "the handler reads the same")
	assert.Equal(t, 409, post("/hook", `{"text":"b","attempt":1}`))
	assert.Equal(t, 409, post("/hook?tenant=b", `{"text":"a","attempt":1}`))
	assert.Equal(t, 409, post("http://b.test/hook", `{"text":"a","attempt":1}`))
	assert.Equal(t, 1, countPosts(kit))
}

func TestAWebhookIsAppliedOnceAfterTheRetention(t *testing.T) {
	kit := routesKit(t, postsWebhook("/hook"))
	kit.Request("POST /hook", `{}`, "Event-Id: 1")
	kit.Int(`UPDATE processed_messages SET processed_at = now() - interval '400 days' RETURNING 1`)
	_, err := idempotency.Prune(t.Context(), kit.DB, time.Hour)
	require.NoError(t, err)
	assert.Equal(t, http.StatusOK, kit.Request("POST /hook", `{}`, "Event-Id: 1").Status)
	assert.Equal(t, 1, countPosts(kit))
}

func TestWebhookIDsThatWereStoredUnderThePatternStillCount(t *testing.T) {
	kit := routesKit(t, postsWebhook("/hooks/{tenant}"), postsWebhook("/hook"))
	kit.Int(`INSERT INTO processed_messages (consumer, message_id) VALUES ('POST /hooks/{tenant}', '1'), ('POST /hook', '1') RETURNING 1`)
	for _, sender := range [][2]string{{"/hooks/a", ""}, {"/hook", ""}, {"/hook", "alice"}} {
		assert.Equal(t, http.StatusOK, kit.Request("POST "+sender[0], `{}`, "Event-Id: 1", "Who: "+sender[1]).Status)
	}
	assert.Zero(t, countPosts(kit))

	emitted := kit.Request("POST /hook", `{}`, "Event-Id: 2").Emitted
	require.Len(t, emitted, 1)
	assert.JSONEq(t, `{"text":"qt4xfx6cytkm3qsru6q7t3fz4y"}`, emitted[0].JSON, "others have stored the id that this event mints")
}

func TestAValueThatPostgreSQLCannotHoldIsTheClientsFault(t *testing.T) {
	ask := func(query string) func(context.Context, handlers.SQL, *http.Request) (string, error) {
		return func(ctx context.Context, db handlers.SQL, r *http.Request) (answer string, err error) {
			return answer, db.QueryRowContext(ctx, query, r.PathValue("value")+r.FormValue("value")).Scan(&answer)
		}
	}
	post := func(ctx context.Context, tx *handlers.Tx, r *http.Request, in Posted) (Posted, error) {
		return in, savePost(ctx, tx, r, in)
	}
	kit := routesKit(t, handlers.Post("/posts", post), postsWebhook("/hook"),
		handlers.Get("/text/{value}", ask(`SELECT $1::text`)), handlers.Get("/number/{value}", ask(`SELECT $1::int`)),
		handlers.Get("/faulty/{value}", ask(`SELECT 1 / ($1::int - $1::int)`)))
	for request, want := range map[string]int{
		"/text/a": 200, "/text/a%00": 400, "/text/a?value=%00": 400, "/text/%ff": 400,
		"/number/1": 200, "/number/one": 400, "/number/99999999999": 400, "/faulty/1": 500,
	} {
		assert.Equal(t, want, kit.Request("GET "+request, "").Status, request)
	}
	for _, request := range []string{"POST /posts", "POST /hook"} {
		assert.Equal(t, 400, kit.Request(request, `{"text":"a\u0000"}`, "Event-Id: 1").Status, request)
	}
	assert.Zero(t, countPosts(kit))
}
