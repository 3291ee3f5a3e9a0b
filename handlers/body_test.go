package handlers_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

func TestBytesGoInAndOutAsTheyAre(t *testing.T) {
	echo := func(_ context.Context, _ *handlers.Tx, r *http.Request, in handlers.RawBody) (handlers.Reply[[]byte], error) {
		return handlers.Reply[[]byte]{Header: http.Header{"Content-Type": r.Header["Content-Type"]}, Body: in}, nil
	}
	text := func(context.Context, handlers.SQL, *http.Request) (handlers.Reply[string], error) {
		return handlers.Reply[string]{Header: http.Header{"Content-Type": {"text/plain"}}, Body: `"a"`}, nil
	}
	kit := routesKit(t, handlers.Post("/echo", echo), handlers.Get("/text", text))
	for range 2 { // The second is the stored answer.
		answer := kit.Request("POST /echo", "a,b\n\xff,\x00", "Content-Type: text/csv", "Idempotency-Key: k")
		assert.Equal(t, "a,b\n\xff,\x00", answer.Body)
		assert.Equal(t, "text/csv", answer.Header.Get("Content-Type"))
	}
	assert.Equal(t, `"a"`, kit.Request("GET /text", "").Body)
}

// Posts is a webhook's list.
type Posts []Posted

func (Posts) Validate() error { return nil }

// Form is a webhook's form.
type Form struct {
	Text string   `json:"text"`
	N    int      `json:"n"`
	Paid bool     `json:"paid"`
	Tags []string `json:"tag"`
}

func (Form) Validate() error { return nil }

func TestAWebhookThatIsAListOrAFormIsAppliedOnce(t *testing.T) {
	verify := func(r *http.Request, _ []byte) (string, error) { return r.Header.Get("Id"), nil }
	kit := routesKit(t,
		handlers.Webhook("/list", verify, func(ctx context.Context, tx *handlers.Tx, r *http.Request, in Posts) error {
			return savePost(ctx, tx, r, Posted{fmt.Sprint(in)})
		}),
		handlers.Webhook("/form", verify, func(ctx context.Context, tx *handlers.Tx, r *http.Request, in Form) error {
			return savePost(ctx, tx, r, Posted{fmt.Sprint(in)})
		}))
	for _, c := range []struct {
		path, id, body string
		status         int
	}{
		{"/list", "1", `[{"text":"a=b"},{"text":"c"}]`, 200},
		{"/list", "1", `[{"text":"a=b"}, {"text":"c","try":2}]`, 200},
		{"/list", "1", `[{"text":"a=b"}]`, 409},
		{"/list", "2", `{"text":"a"}`, 400},
		{"/list", "2", `text=a`, 400},
		{"/form", "1", `Text=%7B%C3%A9+1&n=2&paid=true&tag=x&tag=y`, 200},
		{"/form", "1", `n=2&paid=true&tag=x&tag=y&Text=%7B%C3%A9+1&try=2`, 200},
		{"/form", "1", `text=other`, 409},
		{"/form", "2", `{"text":"curl=calls this a form"}`, 200},
		{"/form", "3", `text=a&text=b`, 400},
		{"/form", "3", `text=%ff`, 400},
		{"/form", "3", `text=%zz`, 400},
		{"/form", "3", `n=many`, 400},
	} {
		answer := kit.Request("POST "+c.path, c.body, "Id: "+c.id, "Content-Type: application/x-www-form-urlencoded")
		assert.Equal(t, c.status, answer.Status, c.body)
	}
	assert.Equal(t, "[{a=b} {c}]|{curl=calls this a form 0 false []}|{{é 1 2 true [x y]}",
		kit.Text(`SELECT string_agg(text, '|' ORDER BY text COLLATE "C") FROM posts`))
}

func TestMiddlewareAroundAllRoutesSeesAPreflightAndReadsTheDatabase(t *testing.T) {
	cors := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var known bool
			err := handlers.Query(r, func(ctx context.Context, db handlers.SQL) error {
				return db.QueryRowContext(ctx, `SELECT count(*) > 0 FROM subscriptions WHERE customer = $1`, r.Header.Get("Origin")).Scan(&known)
			})
			if err == nil && known {
				w.Header().Set("Access-Control-Allow-Origin", r.Header.Get("Origin"))
			}
			if r.Method != http.MethodOptions {
				next.ServeHTTP(w, r)
			}
		})
	}
	extra := handlers.Module{Name: "cors", Hooks: handlers.Hooks{AroundRoutes: cors}}

	get := func(context.Context, handlers.SQL, *http.Request) (int, error) { return 1, nil }
	kit := handlertest.New(t, extra, handlers.Module{Name: "m", Migrations: tables, Routes: []handlers.Route{handlers.Get("/n", get)}})
	kit.Int(`INSERT INTO subscriptions VALUES ('https://shop.test') RETURNING 1`)
	for target, status := range map[string]int{"OPTIONS /n": 200, "GET /n": 200, "GET /none": 404, "PUT /n": 405} {
		answer := kit.Request(target, "", "Origin: https://shop.test")
		assert.Equal(t, status, answer.Status, target)
		assert.Equal(t, "https://shop.test", answer.Header.Get("Access-Control-Allow-Origin"), target)
	}
	assert.Empty(t, kit.Request("OPTIONS /n", "", "Origin: https://other.test").Header.Get("Access-Control-Allow-Origin"))
}

func TestParametersAndCredentialsCanBeDeclared(t *testing.T) {
	search := func(_ context.Context, _ handlers.SQL, r *http.Request) (string, error) {
		return r.URL.Query().Get("month"), nil
	}
	route := handlers.Get("/invoices", search).With(handlers.RouteOptions{
		NoAPIToken: true,
		Auth:       &handlers.Auth{Header: "X-API-Key"},
		Parameters: []handlers.Parameter{{Name: "month", Required: true, Description: "like 2027-01"}},
	})

	kit := routesKit(t, route)
	assert.Equal(t, `"2027-01"`, kit.Request("GET /invoices?month=2027-01", "").Body)
	assert.Contains(t, kit.Request("GET /invoices", "").Body, "lacks its month")

	document, err := contract.Service{Name: "s", Modules: []handlers.Module{{Name: "m", Routes: []handlers.Route{route}}}}.OpenAPI()
	require.NoError(t, err)
	compact := strings.Join(strings.Fields(string(document)), "")
	assert.Contains(t, compact, `"security":[{"header.X-API-Key":[]}]`)
	assert.Contains(t, compact, `"header.X-API-Key":{"in":"header","name":"X-API-Key","type":"apiKey"}`)
	assert.Contains(t, compact, `{"name":"month","in":"query","description":"like2027-01","required":true`)
}
