package handlertest

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
)

// CheckOnce delivers e twice, concurrently, and with a failure on each side of
// the commit, each time from the tables as they are now. It fails the test unless
// every one leaves the rows and emits the events of a single delivery. It ends in
// that state, and returns those events.
//
// Timestamps are not compared, and neither is a column or field that differs
// between two single deliveries, such as a generated id. Effects outside the
// test's schema are not seen.
func (k *Kit) CheckOnce(consumer string, e handlers.Event) []Emitted {
	k.t.Helper()
	msg, restore := k.message(e), k.snapshot()
	var emitted []Emitted
	play := func(fault fault, rounds, copies int) state {
		k.t.Helper()
		restore()
		for range rounds {
			require.Empty(k.t, k.run(consumer, fault, slices.Repeat([]*message.Message{msg}, copies)...), "parked")
		}
		emitted = k.takeEmitted()
		return k.state(emitted)
	}

	single := play(nil, 1, 1)
	generated := single.columnsDifferingFrom(play(nil, 1, 1))
	for _, scenario := range []struct {
		name           string
		fault          fault
		rounds, copies int
	}{
		{"a second delivery", nil, 2, 1},
		{"concurrent deliveries", nil, 1, 4},
		{"a failure before the commit", failBeforeCommit, 1, 1},
		{"a failure after the commit", failAfterCommit, 1, 1},
	} {
		got := play(scenario.fault, scenario.rounds, scenario.copies)
		require.Equal(k.t, single.lines(generated), got.lines(generated),
			"%s did not end as a single delivery does. Does the handler write outside its transaction?", scenario.name)
	}
	return emitted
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
	return func(msg *message.Message) ([]*message.Message, error) {
		emitted, err := next(msg)
		if err == nil && !failed.Swap(true) {
			return nil, handlers.Outage(errors.New("a failure that CheckOnce injected"))
		}
		return emitted, err
	}
}
