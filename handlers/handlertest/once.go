package handlertest

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
)

// CheckOnce delivers e twice, concurrently, and with a failure on each side of
// the commit, each time from the tables as they are now. It fails the test unless
// every one leaves the rows and emits the events of a single delivery. It ends in
// that state, and returns those events. With the option SharedTx, it also runs
// [Kit.CheckShared] on two such events.
//
// Timestamps are not compared, and neither is a column or field that differs
// between two single deliveries, such as a generated id. Effects outside the
// test's schema are not seen.
func (k *Kit) CheckOnce(consumer string, e handlers.Event) []Emitted {
	k.t.Helper()
	return k.checkOnce(consumer, e, k.message(e))
}

func (k *Kit) checkOnce(consumer string, e handlers.Event, msg *message.Message) []Emitted {
	k.t.Helper()
	if k.shares(consumer, msg) {
		k.checkSharedWithItself(consumer, msg, k.message(e))
	}
	restore := k.snapshot()
	var emitted []Emitted
	play := func(fault fault, rounds, copies int) state {
		k.t.Helper()
		restore()
		for range rounds {
			rt := k.runtime()
			rt.Guard = fault
			k.mustBeHandled(consumer, k.runOn(rt, consumer, copies, msg))
		}
		emitted = k.takeEmitted()
		return k.state(emitted)
	}

	first := k.handled(consumer, msg)
	require.Positive(k.t, first.applied.Load(), "the handler never ran: the event is a duplicate")
	racing := 4
	if first.givenUp.Load() > 0 { // While one copy's call is under way, another rightly finds that the outcome is unknown.
		racing = 1
	}
	single := play(nil, 1, 1)
	generated := single.columnsDifferingFrom(play(nil, 1, 1))
	for _, scenario := range []struct {
		name           string
		fault          fault
		rounds, copies int
	}{
		{"a second delivery", nil, 2, 1},
		{"concurrent deliveries", nil, 1, racing},
		{"a failure before the commit", failBeforeCommit, 1, 1},
		{"a failure after the commit", failAfterCommit, 1, 1},
	} {
		got := play(scenario.fault, scenario.rounds, scenario.copies)
		require.Equal(k.t, single.lines(generated), got.lines(generated),
			"%s did not end as a single delivery does. Does the handler write outside its transaction?", scenario.name)
	}
	return emitted
}

// CheckRepeatable is [Kit.CheckOnce], and also fails the test if two runs of the
// handler emit different values. Work is repeated after a restore or a failover,
// and whoever got its events the first time must recognise them. Mint ids with tx.NewID.
//
// mayDiffer names the JSON fields that are meant to differ, such as a time. A nested
// one is named like "card.checkedAt", and the ordering key is "(key)".
func (k *Kit) CheckRepeatable(consumer string, e handlers.Event, mayDiffer ...string) []Emitted {
	k.t.Helper()
	msg := k.message(e)
	restore := k.snapshot()
	var runs [2][]string
	for i := range runs {
		k.handled(consumer, msg)
		for n, emitted := range k.takeEmitted() {
			values := map[string]string{"(key)": emitted.Key}
			flatten(values, "", []byte(emitted.JSON), mayDiffer)
			for _, name := range mayDiffer {
				delete(values, name)
			}
			runs[i] = append(runs[i], fmt.Sprintf("%d: %s to %s: %v", n+1, emitted.Type, emitted.Topic, values))
		}
		restore()
	}
	require.Equal(k.t, runs[0], runs[1],
		"two runs emitted different values. Mint ids with tx.NewID, or name the fields that may differ.")
	return k.checkOnce(consumer, e, msg)
}

// flatten adds each value in a JSON text under its dotted path, but for the paths in skip.
func flatten(values map[string]string, path string, text json.RawMessage, skip []string) {
	var fields map[string]json.RawMessage
	var items []json.RawMessage
	switch {
	case slices.Contains(skip, path):
	case json.Unmarshal(text, &fields) == nil && len(fields) > 0:
		for name, value := range fields {
			flatten(values, strings.TrimPrefix(path+"."+name, "."), value, skip)
		}
	case json.Unmarshal(text, &items) == nil && len(items) > 0:
		for _, item := range items {
			flatten(values, path, item, skip)
		}
	default:
		values[path] += string(text) + ";"
	}
}

type fault = func(handlers.Consumer, message.HandlerMiddleware) message.HandlerMiddleware

func failBeforeCommit(_ handlers.Consumer, guard message.HandlerMiddleware) message.HandlerMiddleware {
	return func(handler message.HandlerFunc) message.HandlerFunc { return guard(failOnceAfter(handler)) }
}

func failAfterCommit(_ handlers.Consumer, guard message.HandlerMiddleware) message.HandlerMiddleware {
	return func(handler message.HandlerFunc) message.HandlerFunc { return failOnceAfter(guard(handler)) }
}

func failOnceAfter(next message.HandlerFunc) message.HandlerFunc {
	var failed atomic.Bool
	return failAfter(next, func(*message.Message) bool { return !failed.Swap(true) })
}

var errBesideCommit = errors.New("a failure that the kit injected beside a commit")

// failAfter turns a success into an outage, if it is chosen.
func failAfter(next message.HandlerFunc, chosen func(*message.Message) bool) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		emitted, err := next(msg)
		if err == nil && chosen(msg) {
			return nil, handlers.Outage(errBesideCommit)
		}
		return emitted, err
	}
}
