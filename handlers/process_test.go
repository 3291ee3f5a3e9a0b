package handlers_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/testenv"
)

// host is a provider that answers with the status that it has been given.
type host struct {
	provider.Provider
	server        *httptest.Server
	status, calls atomic.Int64
	retryAfter    string
}

func newHost(t *testing.T, status int) *host {
	h := &host{}
	h.status.Store(int64(status))
	h.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		h.calls.Add(1)
		if h.retryAfter != "" {
			w.Header().Set("Retry-After", h.retryAfter)
		}
		w.WriteHeader(int(h.status.Load()))
	}))
	t.Cleanup(h.server.Close)
	h.Provider = provider.Provider{Name: "the host", URL: h.server.URL}
	return h
}

func (h *host) call(ctx context.Context, idempotencyKey string, e Subscribed) error {
	_, err := provider.Post(ctx, h.Provider, idempotencyKey, e)
	return err
}

func succeed(context.Context, string, Subscribed) error { return nil }

func state(kit *handlertest.Kit) string {
	return kit.Text(`SELECT coalesce(string_agg(DISTINCT state, ' '), 'none') FROM subscriptions`)
}

func TestAStepThatIsRefusedOrStaysDownIsUndone(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		prepare func(*host)
		atOnce  bool
		cause   string
	}{
		"400":                        {func(h *host) { h.status.Store(400) }, true, "answered 400"},
		"429":                        {func(h *host) { h.status.Store(429) }, false, "answered 429"},
		"a wait past the deadline":   {func(h *host) { h.status.Store(429); h.retryAfter = "100000" }, true, "answered 429"},
		"503, declared as a refusal": {func(h *host) { h.status.Store(503); h.Refusals = []int{503} }, false, "answered 503"},
		"no connection":              {func(h *host) { h.URL = "http://127.0.0.1:1" }, false, "refused"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHost(t, 200)
			c.prepare(h)
			kit := handlertest.New(t, signUp(succeed, h.call, succeed))
			kit.Publish("signups", Subscribed{"cus_1"})
			if !c.atOnce {
				kit.Advance(24*time.Hour - time.Minute)
				require.Equal(t, "charged", state(kit))
				kit.Advance(2 * time.Minute)
			}
			assert.Equal(t, "refunded", state(kit))
			require.Len(t, kit.GivenUp(), 1)
			assert.Contains(t, kit.GivenUp()[0], c.cause)
		})
	}
}

func TestACallThatMayHaveTakenEffectIsNeverGivenUp(t *testing.T) {
	t.Parallel()
	for _, then := range []int{503, 400} {
		h := newHost(t, 503)
		kit := handlertest.New(t, signUp(succeed, h.call, succeed))
		kit.Publish("signups", Subscribed{"cus_1"})
		h.status.Store(int64(then))
		assert.Regexp(t, "^outcome unknown", kit.ParksWithin(25*time.Hour))
		assert.Equal(t, "charged", state(kit))
		assert.Empty(t, kit.GivenUp())
	}
}

func TestADeadlineRunsWhileAMessageWaitsBehindItsKey(t *testing.T) {
	t.Parallel()
	h := newHost(t, 429)
	kit := handlertest.New(t, signUp(succeed, h.call, succeed))
	for _, id := range []string{"1", "2", "3"} {
		kit.Waits("provision", handlertest.Raw{Key: "k", Body: `{"eventId":"` + id + `","type":"Subscribed","customer":"c"}`})
	}
	kit.Advance(24*time.Hour + time.Minute)
	assert.Len(t, kit.GivenUp(), 3)
}

func undoing(t *testing.T, handle func(*handlers.Tx) error, undo func(context.Context, *handlers.Tx, Subscribed, error) error) *handlertest.Kit {
	step := func(ctx context.Context, tx *handlers.Tx, e Subscribed) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, 'applied')`, e.Customer)
		return errors.Join(err, handle(tx))
	}
	c := handlers.Plain("step", "steps", step, handlers.OnGiveUp(undo)).With(handlers.Options{MaxAttempts: 3})
	return handlertest.New(t, handlers.Module{Name: "m", Migrations: tables, Consumers: []handlers.Consumer{c}})
}

func noteUndone(ctx context.Context, tx *handlers.Tx, e Subscribed, cause error) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, $2)`, e.Customer, "undone: "+cause.Error())
	return errors.Join(err, tx.Emit("undone", "", Subscribed{tx.NewID("")}))
}

func TestWhatIsGivenUpIsUndoneOnceAndNeverApplied(t *testing.T) {
	t.Parallel()
	tries, failure := 0, errors.New("no good for cus_1")
	var handlersID string
	kit := undoing(t, func(tx *handlers.Tx) error {
		tries++
		handlersID = tx.NewID("")
		return failure
	}, noteUndone)
	e := handlertest.Raw{Key: "k", Body: `{"eventId":"1","type":"Subscribed","customer":"cus_1"}`}

	emitted := kit.CheckRepeatable("step", e)
	require.Len(t, emitted, 1)
	assert.NotContains(t, emitted[0].JSON, handlersID)
	assert.Equal(t, []string{"no good for …"}, kit.GivenUp(), "a marker keeps none of the event's values")

	tries, failure = 0, nil
	assert.Empty(t, kit.Deliver("step", e))
	assert.Zero(t, tries)
	assert.Equal(t, "undone: no good for cus_1", state(kit))

	kit.Deliver("step", handlertest.Raw{Key: "k", Body: `{"eventId":"2","type":"Subscribed","customer":"cus_1"}`})
	assert.Equal(t, 1, tries, "the key goes on")
}

func TestAFailedUndoOrAFaultOfTheBuildIsParked(t *testing.T) {
	t.Parallel()
	refuse := func(*handlers.Tx) error { return handlers.Permanent(errors.New("refused")) }
	kit := undoing(t, refuse, func(ctx context.Context, tx *handlers.Tx, e Subscribed, cause error) error {
		return errors.Join(noteUndone(ctx, tx, e, cause), errors.New("the undo is broken"))
	})
	assert.Regexp(t, "OnGiveUp failed: the undo is broken.*refused", kit.Parks("step", Subscribed{"cus_1"}))
	assert.Equal(t, "none", state(kit))

	kit = undoing(t, func(tx *handlers.Tx) error { return tx.Emit("next", "", Subscribed{}) }, noteUndone)
	assert.Contains(t, kit.Parks("step", Subscribed{"cus_1"}), "emit")
	assert.Contains(t, kit.Parks("step", Subscribed{}), "invalid")
	assert.Equal(t, "none", state(kit))
}

func TestAChargeThatHasWaitedIsSkippedUnlessItIsInDoubt(t *testing.T) {
	t.Parallel()
	for status, want := range map[int]string{429: "paid", 503: "active"} {
		bank := newHost(t, status)
		kit := handlertest.New(t, signUp(bank.call, succeed, succeed))
		kit.Publish("signups", Subscribed{"cus_1"})
		testenv.Exec(t, kit.DB, `UPDATE subscriptions SET state = 'paid'`)
		bank.status.Store(200)
		bank.calls.Store(0)
		kit.Advance(time.Hour)
		assert.Equal(t, want, state(kit))
		assert.Equal(t, want == "active", bank.calls.Load() == 1)
		assert.Zero(t, kit.Int(`SELECT count(*) FROM millrace_provider_calls`))
	}
}

// Reminder is the nth after a date.
type Reminder struct {
	Due time.Time `json:"due"`
	N   int       `json:"n"`
}

func (Reminder) Validate() error { return nil }

func TestRemindersFromADateFireOnTheirDays(t *testing.T) {
	t.Parallel()
	const day = 24 * time.Hour
	days, fired := []time.Duration{3, 7, 14}, []time.Duration{}
	remind := func(_ context.Context, tx *handlers.Tx, e Reminder) error {
		if fired = append(fired, tx.Now().Sub(e.Due).Round(time.Minute)); e.N == len(days) {
			return nil
		}
		return tx.Schedule("reminder", e.Due.Add(days[e.N]*day), "reminders", "", Reminder{e.Due, e.N + 1})
	}
	kit := handlertest.New(t, handlers.Module{Name: "m", Consumers: []handlers.Consumer{handlers.Plain("remind", "reminders", remind)}})
	kit.Advance(5 * day)
	kit.Publish("reminders", Reminder{Due: kit.Now()})
	kit.Advance(30 * day)
	assert.Equal(t, []time.Duration{0, 3 * day, 7 * day, 14 * day}, fired)
}

func TestTheKitWaitsOutAnOutageOfAnyLength(t *testing.T) {
	t.Parallel()
	h := newHost(t, 503)
	c := handlers.External("notify", "signups", h.call).With(handlers.Options{ProviderKeyLifetime: 1000 * 24 * time.Hour})
	kit := handlertest.New(t, handlers.Module{Name: "m", Consumers: []handlers.Consumer{c}})
	kit.Waits("notify", Subscribed{"cus_1"})
	kit.Advance(365 * 24 * time.Hour)
	assert.Less(t, h.calls.Load(), int64(100))

	h.status.Store(200)
	kit.Advance(6 * time.Minute)
	assert.EqualValues(t, 1, kit.Int(`SELECT count(*) FROM processed_messages`))
}

func TestCheckRepeatableCallsUnderOneKey(t *testing.T) {
	t.Parallel()
	var first atomic.Value
	call := func(_ context.Context, idempotencyKey string, _ Subscribed) error {
		first.CompareAndSwap(nil, idempotencyKey)
		assert.Equal(t, first.Load(), idempotencyKey)
		return nil
	}
	kit := handlertest.New(t, handlers.Module{Name: "m", Consumers: []handlers.Consumer{handlers.External("charge", "charges", call)}})
	kit.CheckRepeatable("charge", Subscribed{"cus_1"})
	assert.NotNil(t, first.Load())
}

func TestWhatARequestEmitsCanBeFollowed(t *testing.T) {
	t.Parallel()
	m := signUp(succeed, succeed, succeed)
	m.Routes = []handlers.Route{handlers.Post("/signups", func(_ context.Context, tx *handlers.Tx, _ *http.Request, e Subscribed) (time.Time, error) {
		return tx.Now(), errors.Join(tx.Emit("signups", "", e), tx.Emit("signups", "", e))
	})}
	m.Consumers = m.Consumers[:1]
	kit := handlertest.New(t, m)
	assert.Len(t, kit.Follow(kit.Request("POST /signups", `{"customer":"cus_1"}`).Emitted...), 2)
	assert.EqualValues(t, 2, kit.Int(`SELECT count(*) FROM subscriptions`), "two equal events are still two")
}

func TestATimerFromTimeNowCountsFromTheKitsPresent(t *testing.T) {
	t.Parallel()
	set := func(_ context.Context, tx *handlers.Tx, e Subscribed) error {
		return tx.Schedule("trial", time.Now().Add(time.Hour), "trials", "", e)
	}
	kit := handlertest.New(t, handlers.Module{Name: "m", Consumers: []handlers.Consumer{handlers.Plain("set", "signups", set)}})
	kit.Advance(24 * time.Hour)
	kit.Deliver("set", Subscribed{"cus_1"})
	assert.Empty(t, kit.Advance(59*time.Minute))
	assert.Len(t, kit.Advance(time.Minute), 1)
}
