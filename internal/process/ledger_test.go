package process_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// Payout is paid by the consumers of these tests. The other structs are later versions of it.
type Payout struct {
	ID    string `json:"id"`
	Payee string `json:"payee"`
}

func (Payout) Validate() error { return nil }

type Transfer struct{ Payout }

type PayoutWithAmount struct {
	Payout
	Amount int `json:"amount"`
}

func (PayoutWithAmount) EventType() string { return "Payout" }

// payouts is a service with the consumers that a test gives it.
type payouts struct{ *fleet }

func newPayouts(t *testing.T, url string) payouts {
	f := newFleet(t, url)
	f.alone = true
	testenv.Exec(t, f.db, `CREATE TABLE paid (id bigserial, event text)`)
	return payouts{f}
}

func pay[E handlers.Event](ctx context.Context, tx *handlers.Tx, _ E) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO paid (event) VALUES ($1)`, handlers.MetaOf(ctx).ID)
	return err
}

func (p payouts) with(consumers ...handlers.Consumer) payouts {
	p.extra.Consumers = consumers
	return p
}

func (p payouts) publish(id, eventType, fields string) {
	msg := message.NewMessage("", fmt.Appendf(nil, `{"eventId":%q,"type":%q,%s}`, id, eventType, fields))
	msg.Metadata[event.Key] = "key"
	testenv.Await(p.t, func() error { return p.broker.Publish("payouts", msg) })
}

func (p payouts) awaitPaid(want string) {
	p.t.Helper()
	testenv.AwaitValue(p.t, p.db, want, `SELECT coalesce(string_agg(event, ' ' ORDER BY id), '') FROM paid`)
}

func (p payouts) parked() string {
	return testenv.Value[string](p.t, p.db, `SELECT coalesce(string_agg(message_id || ' ' || reason, '; ' ORDER BY id), '') FROM millrace_dead_letters`)
}

var (
	byID    = handlers.KeyedBy(func(e Payout) string { return e.ID })
	byPayee = handlers.KeyedBy(func(e Payout) string { return e.Payee })
	payer   = handlers.Plain("pay", "payouts", pay[Payout])
)

func TestABuildThatWouldApplySomethingAgainIsRefused(t *testing.T) {
	t.Parallel()
	keyed := handlers.Plain("pay", "payouts", pay[Payout], byID)
	transfers := handlers.Plain("transfers", "payouts", pay[Transfer])
	for name, c := range map[string]struct {
		before, after []handlers.Consumer
		service, step string
		beforeLedger  bool
	}{
		"a renamed consumer": {
			before: []handlers.Consumer{payer}, after: []handlers.Consumer{handlers.Plain("send", "payouts", pay[Payout])},
			step: `RenamedFrom: "pay"`,
		},
		"a renamed consumer that only its markers tell of": {
			before: []handlers.Consumer{payer}, after: []handlers.Consumer{handlers.Plain("send", "payouts", pay[Payout])},
			step: `RenamedFrom: "pay"`, beforeLedger: true,
		},
		"a renamed service": {
			before: []handlers.Consumer{payer}, after: []handlers.Consumer{payer}, service: "other", step: "Set SERVICE_NAME=",
		},
		"KeyedBy added":   {before: []handlers.Consumer{payer}, after: []handlers.Consumer{keyed}, step: "Put KeyedBy back"},
		"KeyedBy removed": {before: []handlers.Consumer{keyed}, after: []handlers.Consumer{payer}, step: "Put KeyedBy back"},
		"KeyedBy changed": {
			before: []handlers.Consumer{keyed}, after: []handlers.Consumer{handlers.Plain("pay", "payouts", pay[Payout], byPayee)},
			step: "Put KeyedBy back",
		},
		"another topic": {
			before: []handlers.Consumer{payer}, after: []handlers.Consumer{handlers.Plain("pay", "transfers", pay[Payout])},
			step: "forget pay",
		},
		"a type moved to another consumer": {
			before: []handlers.Consumer{payer, transfers},
			after:  []handlers.Consumer{handlers.Group("pay", "payouts", handlers.On(pay[Payout]), handlers.On(pay[Transfer]))},
			step:   "Leave its handler in transfers",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPayouts(t, "sql://")
			first := p.with(c.before...).start()
			p.publish("1", "Payout", `"id":"a","payee":"b"`)
			p.awaitPaid("1")
			first.stop()
			if c.beforeLedger {
				testenv.Exec(t, p.db, `
					DROP TABLE millrace_consumer_versions, millrace_consumer_emits; DROP FUNCTION millrace_pass_hold_on CASCADE;
					DELETE FROM millrace_migrations WHERE name = 'millrace_service'`)
			}

			settings := p.settings
			p.settings.ServiceName += c.service
			output, err := p.with(c.after...).check()
			require.Error(t, err)
			assert.Contains(t, output, c.step)

			p.settings.HTTPAddr, p.settings.AdminAddr = "127.0.0.1:0", "127.0.0.1:0"
			refused := p.build(p.settings)
			defer refused.Close()
			require.ErrorContains(t, refused.Run(t.Context(), func() { t.Error("it has started") }), c.step)

			p.settings = settings
			p.with(c.before...).start()
			p.publish("2", "Payout", `"id":"c","payee":"d"`)
			p.awaitPaid("1 2")
		})
	}
}

func TestAChangeThatIsMeantStartsAfterForget(t *testing.T) {
	t.Parallel()
	p := newPayouts(t, "sql://")
	r := p.with(payer).start()
	_, err := r.Operator.Forget(t.Context(), "pay")
	require.ErrorContains(t, err, "still running")
	r.stop()

	command := p.with(handlers.Plain("pay", "transfers", pay[Payout])).build(p.settings)
	defer command.Close()
	_, err = command.Operator.Forget(t.Context(), "pay")
	require.NoError(t, err)
	p.start().stop()
	p.with(payer).start() // A rollback always starts.
}

func TestARenamedConsumerKeepsItsPlaceAndItsProviderKeys(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		var mu sync.Mutex
		keys := map[string]string{} // the event that each provider key was for
		named := func(name string, answer error) handlers.Consumer {
			return handlers.Call(name, "payouts", func(_ context.Context, key string, e Payout) (bool, error) {
				mu.Lock()
				defer mu.Unlock()
				keys[key] = e.ID
				if e.ID == "b" {
					return false, answer
				}
				return true, nil
			}, func(ctx context.Context, tx *handlers.Tx, e Payout, _ bool) error { return pay(ctx, tx, e) })
		}
		p := newPayouts(t, url)
		old := p.with(named("pay", handlers.RetryAfter(1100*time.Millisecond, nil))).start()
		p.publish("1", "Payout", `"id":"a"`)
		p.publish("2", "Payout", `"id":"b"`)
		testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM millrace_waiting_messages`)

		renamed := p.with(named("send", nil).With(handlers.Options{RenamedFrom: "pay"})).start()
		old.stop()
		p.publish("1", "Payout", `"id":"a"`)
		p.publish("3", "Payout", `"id":"c"`)
		p.awaitPaid("1 2 3")
		renamed.awaitStatus(t, func(c consumerStatus) bool { return c.Name == "send" && isDrained(c) })
		mu.Lock()
		defer mu.Unlock()
		assert.Len(t, keys, 3)
	})
}

func TestAConsumerThatIsGoneShowsUntilItIsRetired(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		p := newPayouts(t, url)
		kept := handlers.Plain("kept", "others", pay[Transfer])
		old := p.with(kept, payer).start()
		_, err := old.Operator.Pause(t.Context(), "pay")
		require.NoError(t, err)
		r := p.with(kept).start()
		_, err = r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "pay"})
		require.ErrorContains(t, err, "still running")
		old.stop()
		r.awaitStatusOf(t, 1, hasProblem("retire pay"))

		testenv.Await(t, func() error {
			_, err := r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "pay"})
			return err
		})
		status, err := r.Operator.Status(t.Context())
		require.NoError(t, err)
		assert.Len(t, status.Consumers, 1)
		assert.Zero(t, testenv.Value[int](t, p.db, `SELECT count(*) FROM millrace_paused_consumers`))
	})
}

func TestADeployTurnsNoDuplicateIntoANewEventOrAConflict(t *testing.T) {
	t.Parallel()
	group := func(members ...handlers.Member) handlers.Consumer {
		return handlers.Group("pay", "payouts", members...)
	}
	renamed := handlers.On(pay[Transfer], handlers.Types[Transfer]("Transfer", "Payout"),
		handlers.KeyedBy(func(e Transfer) string { return e.ID }))
	for name, c := range map[string]struct {
		before, after handlers.Consumer
		copyType      string
	}{
		"an event renamed in a group":        {group(handlers.On(pay[Payout], byID)), group(renamed), "Transfer"},
		"a keyed handler moved to a group":   {handlers.Plain("pay", "payouts", pay[Payout], byID), group(handlers.On(pay[Payout], byID)), "Payout"},
		"a keyed handler moved out of one":   {group(handlers.On(pay[Payout], byID)), handlers.Plain("pay", "payouts", pay[Payout], byID), "Payout"},
		"a field that begins to be read":     {payer, handlers.Plain("pay", "payouts", pay[PayoutWithAmount]), "Payout"},
		"a field that is no longer read":     {handlers.Plain("pay", "payouts", pay[PayoutWithAmount]), payer, "Payout"},
		"a field, with a marker of format 2": {payer, handlers.Plain("pay", "payouts", pay[PayoutWithAmount]), "Payout"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPayouts(t, "sql://")
			old := p.with(c.before).start()
			p.publish("1", "Payout", `"id":"a","payee":"ann","amount":5`)
			p.awaitPaid("1")
			old.stop()
			if name == "a field, with a marker of format 2" {
				testenv.Exec(t, p.db, `UPDATE processed_messages SET fields = NULL`)
			}

			p.with(c.after).start()
			p.publish("1", c.copyType, `"id":"a","payee":"ann","amount":5`)
			p.publish("1", c.copyType, `"id":"a","payee":"eve","amount":5`)
			p.publish("2", c.copyType, `"id":"b"`)
			p.awaitPaid("1 2")
			assert.Regexp(t, `^1 conflict[^;]*$`, p.parked())
			assert.True(t, testenv.Value[bool](t, p.db, `SELECT position('eve' IN body) > 0 FROM millrace_dead_letters`))
		})
	}
}

func TestATypeOfAnotherVersionWaitsWithItsKey(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	both := handlers.Group("pay", "payouts", handlers.On(pay[Payout]), handlers.On(pay[Transfer]))
	p.with(both).start().stop()
	rolledBack := p.with(payer).start()
	p.publish("1", "Payout", `"id":"a"`)
	p.publish("2", "Transfer", `"id":"b"`)
	p.publish("3", "Payout", `"id":"c"`)
	rolledBack.awaitStatus(t, hasProblem("handles the type Transfer, and none is running"))
	p.awaitPaid("1")

	returned := p.with(both).start()
	p.awaitPaid("1 2 3")
	returned.stop()

	p.publish("4", "Transfer", `"id":"d"`)
	p.publish("5", "Payout", `"id":"e"`)
	testenv.AwaitValue(t, p.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	p.with(payer.With(handlers.Options{Ignore: []string{"Transfer"}})).start()
	p.awaitPaid("1 2 3 5")
	assert.Empty(t, p.parked())
}

func TestATypeThatNobodyHasDecidedAboutIsKeptAndTold(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		options handlers.Options
		emits   []handlers.Emission
		parked  bool
	}{
		"by default":    {parked: true},
		"Ignore":        {options: handlers.Options{Ignore: []string{"Transfer"}}},
		"IgnoreOthers":  {options: handlers.Options{IgnoreOthers: true}},
		"Emits":         {emits: []handlers.Emission{handlers.Emits[Transfer]("payouts")}},
		"ParkUnhandled": {options: handlers.Options{ParkUnhandled: true}, emits: []handlers.Emission{handlers.Emits[Transfer]("payouts")}, parked: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPayouts(t, "sql://")
			p.extra.Emits = c.emits
			r := p.with(payer.With(c.options)).start()
			p.publish("1", "Transfer", `"id":"a"`)
			p.publish("2", "Payout", `"id":"b"`)
			p.awaitPaid("2")
			if !c.parked {
				r.awaitStatus(t, func(c consumerStatus) bool { return c.Ignored == 1 })
				assert.Empty(t, p.parked())
				return
			}
			assert.Contains(t, p.parked(), "1 "+deadletter.Unhandled+" Transfer")
			awaitPage(t, r.admin+"/metrics", `_unhandled_messages{consumer="pay"} 1`)
		})
	}
}

func TestATimerWhoseEventWasRenamedIsKeptAndTold(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	set := handlers.Plain("set", "payouts", func(_ context.Context, tx *handlers.Tx, e Payout) error {
		return tx.Schedule(e.ID, time.Now().Add(time.Hour), "due", e.ID, e)
	})
	old := p.with(handlers.Plain("fire", "due", pay[Payout]), set).start()
	p.publish("1", "Payout", `"id":"a"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM millrace_timers`)
	old.stop()

	testenv.Exec(t, p.db, `UPDATE millrace_timers SET due_at = now()`)
	renamed := handlers.Plain("fire", "due", pay[Transfer]).With(handlers.Options{IgnoreOthers: true})
	p.with(renamed, set).start().awaitStatus(t, hasProblem("handles the type Payout"))
	p.with(handlers.Plain("fire", "due", pay[Transfer], handlers.Types[Transfer]("Transfer", "Payout")), set).start()
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM paid`)
}

func TestAnEmitThatIsNotDeclaredFails(t *testing.T) {
	t.Parallel()
	p := newPayouts(t, "sql://")
	p.extra.Emits = []handlers.Emission{handlers.Emits[Payout]("refunds")}
	p.with(handlers.Plain("pay", "payouts", func(ctx context.Context, tx *handlers.Tx, e Payout) error {
		_ = tx.Emit(e.Payee, e.ID, e) // It fails the message even if the handler overlooks it.
		return pay(ctx, tx, e)
	})).start()
	p.publish("1", "Payout", `"id":"a","payee":"refunds"`)
	p.publish("2", "Payout", `"id":"b","payee":"refund"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	assert.Contains(t, p.parked(), `2 emit Payout to "refund": the module's Emits does not declare it`)
	p.awaitPaid("1")
}
