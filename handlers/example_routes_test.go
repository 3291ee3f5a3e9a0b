package handlers_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	"example.com/millrace/handlers"
)

func ExampleHandle() {
	put := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, in Subscribed) (handlers.Reply[Subscribed], error) {
		reply := handlers.Reply[Subscribed]{Status: http.StatusAccepted, Header: http.Header{"Location": {"/soon"}}, Body: in}
		return reply, subscribe(ctx, tx, in)
	}
	remove := func(ctx context.Context, tx *handlers.Tx, r *http.Request, _ handlers.NoBody) (handlers.NoBody, error) {
		return handlers.NoBody{}, cancel(ctx, tx, Cancelled{Subscribed{r.PathValue("customer")}})
	}
	get := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, _ handlers.NoBody) (state string, err error) {
		err = tx.QueryRowContext(ctx, `SELECT state FROM subscriptions`).Scan(&state)
		return state, err
	}
	kit, stop := start(serving(
		handlers.Handle(http.MethodPut, "/subscriptions", put),
		handlers.Handle(http.MethodDelete, "/subscriptions/{customer}", remove),
		handlers.Handle(http.MethodGet, "/state", get),
	))
	defer stop()

	accepted := kit.Request("PUT /subscriptions", `{"customer":"cus_1"}`)
	fmt.Println(accepted.Status, accepted.Header.Get("Location"), accepted.Body)
	fmt.Println(kit.Request("DELETE /subscriptions/cus_1", "").Status)
	fmt.Println(kit.Request("GET /state", "").Body)
	// Output:
	// 202 /soon {"customer":"cus_1"}
	// 204
	// "cancelled"
}

// The middleware runs before a stored answer is replayed, and each caller has keys of its own.
func ExampleWithCaller() {
	customers := map[string]string{"Bearer one": "cus_1", "Bearer two": "cus_2"}
	authenticate := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			customer, known := customers[r.Header.Get("Authorization")]
			if !known {
				http.Error(w, "unknown token", http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, handlers.WithCaller(r, customer))
		})
	}
	post := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, _ handlers.NoBody) (string, error) {
		return handlers.CallerOf(ctx), subscribe(ctx, tx, Subscribed{handlers.CallerOf(ctx)})
	}
	route := handlers.Post("/subscriptions", post).With(handlers.RouteOptions{
		NoAPIToken: true,
		Middleware: []func(http.Handler) http.Handler{authenticate},
	})
	kit, stop := start(serving(route))
	defer stop()

	for _, token := range []string{"one", "two", "one", "stolen"} {
		r := kit.Request("POST /subscriptions", "", "Idempotency-Key: same", "Authorization: Bearer "+token)
		fmt.Println(r.Status, r.Body)
	}
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`), "subscriptions")
	// Output:
	// 201 "cus_1"
	// 201 "cus_2"
	// 201 "cus_1"
	// 401 unknown token
	// 2 subscriptions
}

func ExampleWebhook() {
	sign := func(id string, body []byte) string {
		mac := hmac.New(sha256.New, []byte("a shared secret"))
		fmt.Fprintf(mac, "%s.%s", id, body)
		return fmt.Sprintf("%x", mac.Sum(nil))
	}
	verify := func(r *http.Request, body []byte) (id string, err error) {
		id = r.Header.Get("Event-Id")
		if !hmac.Equal([]byte(r.Header.Get("Signature")), []byte(sign(id, body))) {
			return "", errors.New("wrong signature")
		}
		return id, nil
	}
	handle := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, e Subscribed) error {
		return subscribe(ctx, tx, e)
	}
	route := handlers.Webhook("/webhooks/shop", verify, handle)
	kit, stop := start(serving(route))
	defer stop()

	const body = `{ "customer": "cus_1" }`
	for _, id := range []string{"evt_1", "evt_1", "forged"} {
		fmt.Println(kit.Request("POST /webhooks/shop", body, "Event-Id: "+id, "Signature: "+sign("evt_1", []byte(body))).Status)
	}
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`), "subscription")
	// Output:
	// 200
	// 200
	// 401
	// 1 subscription
}
