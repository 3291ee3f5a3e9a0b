package process_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/manage"
)

func payGroup(members ...handlers.Member) handlers.Consumer {
	return handlers.Group("pay", "payouts", members...)
}

var transferByID = handlers.KeyedBy(func(e Transfer) string { return e.ID })

func TestABuildIsComparedWithAllThatWasEverApplied(t *testing.T) {
	t.Parallel()
	keyedTransfers := payGroup(handlers.On(pay[Payout]), handlers.On(pay[Transfer], transferByID))
	for name, c := range map[string]struct {
		next          []handlers.Consumer
		service, step string
	}{
		"the type comes back in a new consumer": {
			next: []handlers.Consumer{payer, handlers.Plain("transfers", "payouts", pay[Transfer], transferByID)},
			step: "Leave its handler in pay",
		},
		"it comes back there in another spelling": {
			next: []handlers.Consumer{payer, handlers.Plain("transfers", "payouts", pay[Transfer], handlers.Types[Transfer]("transfer"))},
			step: "Leave its handler in pay",
		},
		"it comes back without KeyedBy": {
			next: []handlers.Consumer{payGroup(handlers.On(pay[Payout]), handlers.On(pay[Transfer]))},
			step: "Put KeyedBy back",
		},
		"the service and the consumer are renamed together": {
			next: []handlers.Consumer{handlers.Plain("send", "payouts", pay[Payout])}, service: "other",
			step: "Set SERVICE_NAME=",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newPayouts(t, "sql://")
			p.with(payer).start().stop()
			second := p.with(keyedTransfers).start()
			p.publish("1", "Transfer", `"id":"a"`)
			p.awaitPaid("1")
			second.stop()
			p.with(payer).start().stop()

			p.settings.ServiceName += c.service
			output, err := p.with(c.next...).check()
			require.Error(t, err)
			assert.Contains(t, output, c.step)
		})
	}
}

func TestWhatACommandHasAppliedCountsForLaterBuilds(t *testing.T) {
	t.Parallel()
	p := newPayouts(t, "sql://")
	r := p.with(payer).start()
	p.publish("1", "Transfer", `"id":"a"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM millrace_dead_letters`)

	command := p.with(payGroup(handlers.On(pay[Payout]), handlers.On(pay[Transfer]))).build(p.settings)
	defer command.Close()
	_, err := command.Operator.Replay(t.Context(), testenv.Value[int64](t, p.db, `SELECT id FROM millrace_dead_letters`), false)
	require.NoError(t, err)
	p.publish("2", "Transfer", `"id":"b"`) // No replica has that build, so this does not wait for it.
	p.publish("3", "Payout", `"id":"c"`)
	p.awaitPaid("1 3")
	r.stop()

	output, err := p.with(payer, handlers.Plain("transfers", "payouts", pay[Transfer])).check()
	require.Error(t, err)
	assert.Contains(t, output, "Leave its handler in pay")
}

func TestACanaryThatNeverReachesItsBrokerHoldsNoKey(t *testing.T) {
	t.Parallel()
	p := newPayouts(t, "sql://")
	p.with(payer.With(handlers.Options{IgnoreOthers: true})).start()

	wrong, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p.settings.BrokerURL = "amqp://" + wrong.Addr().String()
	canary := p.with(payGroup(handlers.On(pay[Payout]), handlers.On(pay[Transfer]))).launch()
	dialled, err := wrong.Accept() // It has got as far as it will.
	require.NoError(t, err)
	require.NoError(t, errors.Join(dialled.Close(), wrong.Close()))
	// A request could emit the new type, which the running build would not keep for it.
	assert.Contains(t, fetch(t, "GET", canary.api+"/any"), fmt.Sprint(http.StatusServiceUnavailable))
	canary.stop()

	p.publish("1", "Transfer", `"id":"a"`)
	p.publish("2", "Payout", `"id":"b"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT (SELECT count(*) FROM paid) + (SELECT count(*) FROM millrace_waiting_keys)`)
	assert.Zero(t, p.count("millrace_waiting_keys"))
}

func TestAVersionCanBeWithdrawnWhileOthersRun(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	r := p.with(payer).start()
	p.extra.Emits = []handlers.Emission{handlers.Emits[Transfer]("payouts")}
	canary := p.with(payGroup(handlers.On(pay[Payout]), handlers.On(pay[Transfer]))).start()
	_, err := r.Operator.Forget(t.Context(), "pay")
	require.ErrorContains(t, err, "still running")
	canary.stop()
	p.publish("1", "Transfer", `"id":"a"`)
	p.publish("2", "Payout", `"id":"b"`)
	r.awaitStatus(t, hasProblem("handles the type Transfer"))

	_, err = r.Operator.Forget(t.Context(), "pay")
	require.NoError(t, err)
	p.awaitPaid("2")
	assert.Contains(t, p.parked(), "1 ", "what waited for the canary must be kept")

	output, err := p.with(payer, handlers.Plain("transfers", "payouts", pay[Transfer])).check()
	require.Error(t, err, "what it may have applied still counts")
	assert.Contains(t, output, "Leave its handler in pay")
}

func TestAnOlderVersionDoesNotGuessTheOrderingKeyOfANewType(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	payouts := handlers.On(pay[Payout], handlers.OrderedBy(func(e Payout) string { return strings.ToLower(e.Payee) }))
	transfers := handlers.On(pay[Transfer], handlers.OrderedBy(func(e Transfer) string { return strings.ToLower(e.Payee) }))
	p.with(payGroup(payouts, transfers)).start().stop()
	rolledBack := p.with(payGroup(payouts)).start()
	p.publish("1", "Transfer", `"payee":"Ann"`)
	p.publish("2", "Payout", `"payee":"Ann"`)
	rolledBack.awaitStatus(t, hasProblem("handles the type Transfer"))
	rolledBack.stop()
	require.Zero(t, p.count("paid"))

	p.with(payGroup(payouts, transfers)).start()
	p.awaitPaid("1 2")
}

func TestAnOlderVersionHoldsOnlyTheKeyInADeclaredField(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	payouts := handlers.On(pay[Payout], handlers.OrderedByField[Payout]("payee"))
	transfers := handlers.On(pay[Transfer], handlers.OrderedByField[Transfer]("payee"))
	p.with(payGroup(payouts, transfers)).start().stop()
	p.with(payGroup(payouts)).start()
	p.publish("1", "Transfer", `"Payee":"ann"`)
	p.publish("2", "Payout", `"payee":"ann"`)
	p.publish("3", "Payout", `"payee":"bob"`)
	p.awaitPaid("3")
	testenv.AwaitValue(t, p.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	p.with(payGroup(payouts, transfers)).start()
	p.awaitPaid("3 1 2")

	_, err := modules.Consumers(handlers.Module{Name: "m", Consumers: []handlers.Consumer{
		handlers.Plain("pay", "payouts", pay[PayoutWithAmount], handlers.OrderedByField[PayoutWithAmount]("amount")),
	}})
	assert.ErrorContains(t, err, `OrderedByField names "amount"`)
}

func TestATypeThatOnlyLooksLikeAHandlersOwnWaitsForNoVersion(t *testing.T) {
	t.Parallel()
	p := newPayouts(t, "sql://")
	p.extra.Emits = []handlers.Emission{handlers.Emits[Payout]("payouts")}
	p.with(payer).start()
	p.publish("1", "com.acme.Payout", `"id":"a"`)
	p.publish("2", "Payout", `"id":"b"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT (SELECT count(*) FROM paid) + (SELECT count(*) FROM millrace_waiting_keys WHERE needs IS NOT NULL)`)
	require.Zero(t, p.count("millrace_waiting_keys"))
	assert.Contains(t, p.parked(), "1 unhandled")
}

// newTopicRename returns a service whose consumer of the topic "old" has just been removed.
func newTopicRename(t *testing.T) (payouts, replica) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	set := handlers.Plain("set", "payouts", func(_ context.Context, tx *handlers.Tx, e Payout) error {
		return tx.Schedule(e.ID, time.Now().Add(time.Hour), "old", e.ID, e)
	})
	first := p.with(handlers.Plain("fire", "old", pay[Payout]), set).start()
	p.publish("1", "Payout", `"id":"a"`)
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM millrace_timers`)
	first.stop()
	return p, p.with(handlers.Plain("fire.new", "new", pay[Payout]), set).start()
}

func TestRetiringIsRefusedWhileAnythingIsOnItsWayToATopicThatNobodyWouldRead(t *testing.T) {
	p, r := newTopicRename(t)
	_, err := r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "fire"})
	require.ErrorContains(t, err, "timers: 1")

	testenv.Exec(t, p.db, `UPDATE millrace_timers SET due_at = now()`)
	testenv.AwaitValue(t, p.db, 0, `SELECT (SELECT count(*) FROM millrace_timers) + (SELECT count(*) FROM millrace_outbox)`)
	_, err = r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "fire"})
	require.ErrorContains(t, err, "unread on sql://: 1")

	back := p.with(handlers.Plain("fire", "old", pay[Payout])).start()
	testenv.AwaitValue(t, p.db, 1, `SELECT count(*) FROM paid`)
	back.awaitStatus(t, isDrained)
	back.stop()
	_, err = r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "fire"})
	require.NoError(t, err)
}

func TestRetiringNeedsForceOnlyIfItCannotCount(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		p := newPayouts(t, url)
		kept := handlers.Plain("kept", "others", pay[Transfer])
		p.with(kept, payer).start().stop()
		r := p.with(kept).start()
		require.NoError(t, manage.Of(p.broker).Delete(t.Context(), "payouts", p.settings.ServiceName+".pay"))
		_, err := r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "pay"})
		require.NoError(t, err, "a topic that is gone holds nothing")

		testenv.Exec(t, p.db, `INSERT INTO millrace_consumer_versions (consumer) VALUES ('ancient')`)
		_, err = r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "ancient"})
		require.ErrorContains(t, err, "--force")
		a, err := r.Operator.Retire(t.Context(), operator.Retirement{Consumer: "ancient", Force: true})
		require.NoError(t, err)
		assert.Contains(t, a.Result, "not counted")
	})
}

func TestRetiringAConsumerDoesNotLetALaterOneRepeatItsWork(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	kept := handlers.Plain("kept", "others", pay[Transfer])
	p.with(kept, payer).start().stop()
	_, err := p.with(kept).start().Operator.Retire(t.Context(), operator.Retirement{Consumer: "pay"})
	require.NoError(t, err)

	output, err := p.with(kept, handlers.Plain("pay", "payouts", pay[Payout], byID)).check()
	require.Error(t, err)
	assert.Contains(t, output, "Put KeyedBy back")
	output, err = p.with(kept, handlers.Plain("send", "payouts", pay[Payout])).check()
	require.Error(t, err)
	assert.Contains(t, output, "forget pay")

	command := p.build(p.settings)
	defer command.Close()
	_, err = command.Operator.Forget(t.Context(), "pay")
	require.NoError(t, err)
	p.start()
}

func TestRetiringWithTheBuildThatReplacesAConsumerLetsThatStart(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	p.with(payer).start().stop()
	command := p.with(handlers.Plain("send", "payouts", pay[Payout])).build(p.settings)
	defer command.Close()
	_, err := command.Operator.Retire(t.Context(), operator.Retirement{Consumer: "pay"})
	require.NoError(t, err)
	p.start()
}
