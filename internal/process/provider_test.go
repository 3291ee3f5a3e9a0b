package process_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// fragileBank has one connection that is kept alive. The path of a request says what becomes of it.
type fragileBank struct {
	*httptest.Server
	dropped atomic.Bool
}

func newFragileBank(t *testing.T) *fragileBank {
	b := &fragileBank{}
	b.Server = httptest.NewServer(b)
	t.Cleanup(b.Close)
	require.NoError(t, b.byProvider(t.Context(), "takes"))
	return b
}

func (b *fragileBank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	switch r.URL.Path {
	case "/takes-and-dies":
		b.Listener.Close()
		panic(http.ErrAbortHandler)
	case "/takes-and-restarts":
		if !b.dropped.Swap(true) {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusTooManyRequests)
	case "/takes-and-redirects":
		http.Redirect(w, r, "/receipt", http.StatusSeeOther)
	case "/takes-and-fails":
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusServiceUnavailable)
	case "/refuses":
		w.WriteHeader(http.StatusTooManyRequests)
	}
}

func (b *fragileBank) byProvider(ctx context.Context, path string) error {
	_, err := provider.Post(ctx, provider.Provider{Name: "the bank", URL: b.URL + "/" + path, Client: b.Client()}, "key", "a charge")
	return err
}

// bySDK returns an error only if there is no answer.
func (b *fragileBank) bySDK(ctx context.Context, path string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, b.URL+"/"+path, strings.NewReader("a charge"))
	if err != nil {
		return err
	}
	request.Header.Set("Idempotency-Key", "key")
	response, err := b.Client().Do(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func TestACallHasHadNoEffectOnlyIfThatIsKnownOrDeclared(t *testing.T) {
	t.Parallel()
	type call = func(context.Context, *fragileBank) error
	byProvider := func(path string) call {
		return func(ctx context.Context, b *fragileBank) error { return b.byProvider(ctx, path) }
	}
	inDoubt := map[string]call{
		"the resend cannot connect": byProvider("takes-and-dies"),
		"the resend is refused":     byProvider("takes-and-restarts"),
		"a redirect":                byProvider("takes-and-redirects"),
		"a 503 with Retry-After":    byProvider("takes-and-fails"),
		"a second request is refused": func(ctx context.Context, b *fragileBank) error {
			return errors.Join(b.byProvider(ctx, "takes"), b.byProvider(ctx, "refuses"))
		},
		"an SDK's resend cannot connect": func(ctx context.Context, b *fragileBank) error {
			return b.bySDK(ctx, "takes-and-dies")
		},
		"an SDK takes no context": func(_ context.Context, b *fragileBank) error {
			return handlers.RetryAfter(time.Millisecond, b.bySDK(context.Background(), "takes-and-dies"))
		},
		"an SDK's 503 is waited for": func(ctx context.Context, b *fragileBank) error {
			return handlers.RetryAfter(time.Millisecond, b.bySDK(ctx, "takes-and-fails"))
		},
	}
	harmless := map[string]call{
		"a refusal": byProvider("refuses"),
		"no connection": func(ctx context.Context, b *fragileBank) error {
			b.Close()
			return b.byProvider(ctx, "takes")
		},
		"an SDK has no connection": func(ctx context.Context, b *fragileBank) error {
			b.Close()
			return b.bySDK(ctx, "takes")
		},
		"a wait before any request": func(context.Context, *fragileBank) error {
			return handlers.RetryAfter(time.Millisecond, nil)
		},
		"an SDK's refusal is declared": func(ctx context.Context, b *fragileBank) error {
			return handlers.NoEffect(handlers.RetryAfter(time.Millisecond, b.bySDK(ctx, "refuses")))
		},
	}

	// Each case has a consumer, whose first call fails. The provider has forgotten the key by the time of the second.
	f := newFleet(t, "sql://")
	f.alone = true
	nameOf := strings.NewReplacer(" ", "-", "'", "").Replace
	for _, cases := range []map[string]call{inDoubt, harmless} {
		for name, first := range cases {
			bank := newFragileBank(t)
			var called atomic.Bool
			consumer := handlers.External(nameOf(name), "in", func(ctx context.Context, _ string, _ Counted) error {
				if called.Swap(true) {
					return nil
				}
				return first(ctx, bank)
			})
			f.extra.Consumers = append(f.extra.Consumers, consumer.With(handlers.Options{ProviderKeyLifetime: time.Microsecond}))
		}
	}
	f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, len(f.extra.Consumers),
		`SELECT (SELECT count(*) FROM processed_messages) + (SELECT count(*) FROM millrace_dead_letters)`)

	const causeOf = `SELECT coalesce(min(reason), 'it was called again') FROM millrace_dead_letters WHERE consumer = $1`
	for name := range inDoubt {
		assert.Contains(t, testenv.Value[string](t, f.db, causeOf, nameOf(name)), "outcome unknown", name)
	}
	for name := range harmless {
		assert.Equal(t, "it was called again", testenv.Value[string](t, f.db, causeOf, nameOf(name)), name)
	}
}

func TestARefusalDoesNotHideTheCallOfARacingCopy(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.alone = true
	var calls atomic.Int64
	secondBegan := make(chan struct{})
	f.extra.Consumers = []handlers.Consumer{handlers.External("first", "in", func(context.Context, string, Counted) error {
		if calls.Add(1) == 1 {
			<-secondBegan
			return handlers.RetryAfter(time.Hour, nil)
		}
		close(secondBegan)
		return handlers.RetryAfter(time.Hour, context.DeadlineExceeded)
	})}
	f.start()
	for _, key := range []string{"a", "b"} {
		msg := message.NewMessage("one id", fmt.Appendf(nil, `{"type":"Counted","key":"k","unread":%q}`, key))
		msg.Metadata[event.Key] = key
		require.NoError(t, f.broker.Publish("in", msg))
	}
	testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	assert.Equal(t, 1, f.count("millrace_provider_calls"))
}

func TestACorrectedRateHoldsAtOnce(t *testing.T) {
	t.Parallel()
	b := newBank(t, "sql://", handlers.Rate{Name: "bank", PerSecond: 1.0 / 600})
	mistaken := b.start()
	b.publish("charges", 5)
	b.awaitDone("charges", 1)
	testenv.AwaitValue(t, b.db, true, `SELECT max(free_at) > now() + interval '15 minutes' FROM millrace_rates`)
	mistaken.stop()

	for i, c := range b.extra.Consumers {
		b.extra.Consumers[i] = c.With(handlers.Options{Rate: handlers.Rate{Name: "bank", PerSecond: 50}})
	}
	b.start()
	b.awaitDone("charges", 5)
}
