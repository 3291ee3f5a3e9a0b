package app_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
)

func TestAWaitingKeyKeepsItsOrderThroughAKillAndASecondReplica(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		l := newLedger(t, url)
		l.obstruct("slow", "wait")
		var lines []string
		waiting := testenv.Long(backend.WindowMessages+100, 5001) // A consumer cannot hold so many in memory.
		for range waiting {
			lines = append(lines, l.next("slow"))
		}
		for n := range 100 {
			lines = append(lines, l.next(fmt.Sprint("other ", n)))
		}
		l.send(lines...)
		first := l.replica("a").serve()
		testenv.AwaitValue(t, l.db, fmt.Sprintf("100 applied, %d waiting", waiting), `
			SELECT format('%s applied, %s waiting', count(*), (SELECT count(*) FROM millrace_waiting_messages)) FROM ledger`)

		// One kill comes while the key waits, and one while it runs. Later events keep arriving.
		_, _ = first.stop(os.Kill)
		l.obstruct("slow", "")
		l.send(l.next("slow"))
		first = l.replica("a").serve()
		testenv.AwaitValue(t, l.db, true, `SELECT count(*) > 500 FROM ledger`)
		l.replica("b").serve()
		l.send(l.next("slow"))
		_, _ = first.stop(os.Kill)
		l.replica("a").serve()
		l.send(l.next("slow"))
		l.awaitOnceInOrder()
	})
}

func TestAnyMixOfWaitsAndFaultsAppliesEachKeyOnceInOrder(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		l := newLedger(t, url)
		l.shell = l.with("TEST_HOLD_KEY=1")
		random := rand.New(rand.NewPCG(12, 0))
		anyKey := func() string { return fmt.Sprint("k", random.IntN(6)) }
		replay := func() { _ = l.command("dead-letters", "replay", "--consumer", "enter").Run() } // It may park again.
		replicas := []server{l.replica("0").serve(), l.replica("1").serve()}
		var sent []string
		for range testenv.Long(20, 40) {
			var lines []string
			for range 10 {
				sent = append(sent, l.next(anyKey()))
				lines = append(lines, sent[len(sent)-1], sent[random.IntN(len(sent))])
			}
			l.send(lines...)
			switch step, i := random.IntN(10), random.IntN(2); {
			case step < 5:
				l.obstruct(anyKey(), []string{"wait", "wait", "park", "", ""}[step])
			case step < 7:
				replay()
			default: // Stopping a replica and starting it again is a rebalance.
				_, _ = replicas[i].stop([]os.Signal{os.Kill, os.Kill, os.Interrupt}[step-7])
				replicas[i] = l.replica(fmt.Sprint(i)).serve()
			}
		}
		testenv.AwaitValue(t, l.db, true, `SELECT EXISTS (SELECT FROM millrace_waiting_messages)`)
		testenv.Exec(t, l.db, `DELETE FROM obstacles`)
		testenv.Await(t, func() error {
			replay()
			if left := len(sent) - testenv.Value[int](t, l.db, `SELECT count(*) FROM ledger`); left > 0 {
				return fmt.Errorf("%d events are left", left)
			}
			return nil
		})
		l.awaitOnceInOrder()
	})
}

func TestAnOperatorPausesAConsumerAndRunsAKeyNow(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	l := newLedger(t, "sql://")
	l.obstruct("slow", "wait long")
	l.send(l.next("slow"), l.next("slow"))
	l.serve()
	testenv.AwaitValue(t, l.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	assert.Regexp(t, `enter +slow +2 .* due .* not for a while`, l.run("", "waiting", "list"))
	assert.Regexp(t, `waiting +enter .*under the key slow`, l.run("", "lookup", "slow/1"))
	assert.Contains(t, l.run("", "status", "--json"), `"waiting":2,`)
	assert.Contains(t, l.fail("", "waiting", "run", "enter", "fast"), "no such waiting key")
	assert.Contains(t, l.fail("", "pause", "exit"), "no consumer")

	l.run("", "pause", "enter")
	l.obstruct("slow", "")
	assert.Contains(t, l.fail("", "waiting", "run", "enter", "slow"), "paused; resume that first")
	l.send(l.next("fast"))
	l.serve()
	assert.Contains(t, l.run("", "status"), "has paused this consumer")
	assert.Zero(t, testenv.Value[int](t, l.db, `SELECT count(*) FROM ledger`))
	l.run("", "resume", "enter")
	l.run("", "waiting", "run", "enter", "slow")
	l.awaitOnceInOrder()
}

func TestAnOperatorCancelsWaitsAndTimersFromTheCommandLine(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	l := newLedger(t, "sql://")
	l.obstruct("slow", "wait long")
	l.send(l.next("slow"), l.next("slow"))
	l.serve()
	testenv.AwaitValue(t, l.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	assert.Contains(t, l.run("", "waiting", "cancel", "enter", "slow"), "2 parked")
	l.obstruct("slow", "")
	assert.Regexp(t, `^1 +applied.*\n2 +applied`, l.run("", "dead-letters", "replay", "--cause", "cancelled"))
	l.awaitOnceInOrder()

	testenv.Exec(t, l.db, `INSERT INTO millrace_timers SELECT n, now() + interval '1 day', 'out', '', '' FROM generate_series(1, 2) n`)
	assert.Regexp(t, `\n2 .* out`, l.run("", "timers", "list"))
	l.run("", "timers", "cancel", "1")
	assert.Contains(t, l.fail("", "timers", "run", "1"), "no such timer")
	l.run("", "timers", "run", "2")
	testenv.AwaitValue(t, l.db, 1, `SELECT count(*) FROM millrace_broker_messages WHERE topic LIKE '%out'`)
}

// startsUntilParked starts the program again each time that it dies.
func (l *ledger) startsUntilParked() (starts int) {
	parked := func() bool {
		return testenv.Value[bool](l.t, l.db, `SELECT EXISTS (SELECT FROM millrace_dead_letters)`)
	}
	for ; starts < 20 && !parked(); starts++ {
		cmd := l.replica("a").with("HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0").command("serve")
		require.NoError(l.t, cmd.Start())
		var died atomic.Bool
		go func() {
			_ = cmd.Wait()
			died.Store(true)
		}()
		testenv.Await(l.t, func() error {
			if died.Load() || parked() {
				return nil
			}
			return errors.New("the program has neither died nor parked anything")
		})
	}
	return starts
}

func TestAMessageThatKillsTheProcessIsParked(t *testing.T) {
	testenv.Slow(t)
	kills := func(t *testing.T, url, does, cause string) {
		l := newLedger(t, url)
		if strings.HasSuffix(does, "Validate") {
			l.shell = l.with("TEST_ORDERED_BY=1")
		}
		var lines []string
		for n := range 299 {
			lines = append(lines, l.next(fmt.Sprint("k", n%30)))
		}
		l.send(slices.Insert(lines, 150, `{"eventId":"killer","type":"Entered","key":"k7","does":"`+does+`"}`)...)
		assert.LessOrEqual(t, l.startsUntilParked(), 10)
		testenv.AwaitValue(t, l.db, "294 applied, 5 behind the killer",
			`SELECT (SELECT count(*) FROM ledger) || ' applied, ' || (SELECT count(*) FROM millrace_waiting_messages) || ' behind the killer'`)
		assert.Equal(t, "killer: the message kills the process: "+cause,
			testenv.Value[string](t, l.db, `SELECT string_agg(message_id || ': ' || reason, '; ') FROM millrace_dead_letters`))
		l.run("", "dead-letters", "discard", "--cause", "kills the process")
		l.awaitOnceInOrder()
	}
	for does, cause := range map[string]string{
		"recurse":             "stack overflow",
		"recurse in Validate": "stack overflow",
		"allocate":            "it ran out of memory",
		"exit":                "it died each time that this message ran alone, and left no word of why",
	} {
		t.Run(does, func(t *testing.T) {
			t.Parallel()
			kills(t, "sql://", does, cause)
		})
	}
	testenv.EachBroker(t, func(t *testing.T, url string) { kills(t, url, "panic", "panic: in another goroutine") })
}

func TestKillsWhileAMessageRunsDoNotParkIt(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	l := newLedger(t, "sql://")
	l.obstruct("slow", "hang")
	l.send(l.next("slow"))
	for kills := range 12 {
		started := testenv.Value[time.Time](t, l.db, `SELECT now()`)
		replica := l.serve()
		testenv.AwaitValue(t, l.db, true, `SELECT EXISTS (SELECT FROM pg_stat_activity JOIN pg_locks USING (pid)
			WHERE relation = 'processed_messages'::regclass -- Other tests sleep on this server too.
			  AND query = 'SELECT pg_sleep(2)' AND query_start BETWEEN $1 AND now() - interval '0.5 s')`, started)
		assert.Equal(t, kills >= 3, testenv.Value[bool](t, l.db, `SELECT EXISTS (SELECT FROM millrace_suspects)`))
		_, _ = replica.stop(os.Kill)
	}
	l.obstruct("slow", "")
	l.serve()
	l.awaitOnceInOrder()
	assert.Zero(t, testenv.Value[int](t, l.db, `SELECT count(*) FROM millrace_dead_letters`))
}
