package engine

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
)

const maxWebhook = 1 << 20

// Verify checks a webhook's signature over its raw body, and returns the sender's id for the event.
type Verify func(r *http.Request, body []byte) (id string, err error)

// WebhookRoute returns a route that applies each of a sender's events once. It uses a marker and
// not a stored answer, so that a delivery which failed is run again when the sender repeats it.
func WebhookRoute(path string, verify Verify, serve Serve) Route {
	name := http.MethodPost + " " + path
	route := Route{method: http.MethodPost, path: path, options: RouteOptions{NoAPIToken: true}}
	route.handler = func(a *api) http.Handler {
		once := idempotency.Middleware(idempotency.Config{DB: a.DB, Consumer: name, Admit: a.admit})
		return a.answering(func(r *http.Request) (Answer, error) {
			id, err := readWebhook(r, verify)
			if err != nil {
				return Answer{}, err
			}
			apply := func(msg *message.Message) ([]*message.Message, error) {
				_, err := a.write(r.WithContext(msg.Context()), a.Service+" "+name+" "+id, serve)
				return nil, err
			}
			_, err = once(apply)(message.NewMessageWithContext(r.Context(), id, nil))
			return Answer{Status: http.StatusOK}, err
		})
	}
	return route
}

// readWebhook returns the id of a genuine event, and leaves its body to be read again.
func readWebhook(r *http.Request, verify Verify) (id string, err error) {
	body, err := io.ReadAll(io.LimitReader(r.Body, maxWebhook+1))
	if err != nil {
		return "", Problem(http.StatusBadRequest, "The body was cut off.")
	}
	if len(body) > maxWebhook {
		return "", Problem(http.StatusRequestEntityTooLarge, "The body is larger than 1 MiB.")
	}
	r.Body = io.NopCloser(bytes.NewReader(body))

	id, err = verify(r, body)
	switch {
	case errors.As(err, new(problem)), err != nil && classify(err) == outage:
		return "", err
	case err != nil:
		return "", Problem(http.StatusUnauthorized, "The webhook's signature was not accepted.")
	case id == "":
		return "", Problem(http.StatusBadRequest, "The webhook has no id.")
	}
	return id, nil
}
