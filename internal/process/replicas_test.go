package process_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func TestRollingRestartsKeepOrderAndParkNothing(t *testing.T) {
	testenv.Slow(t)
	testenv.EachClient(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.settings.MaxAttempts = 1 // so that any attempt spent on a restart shows
		replicas := []replica{f.start(), f.start()}
		backlog := testenv.Long(300, 1000)
		for turn := range 4 {
			f.send(backlog)
			f.awaitProgress(f.sent - backlog*9/10) // The replica leaves in the middle of the backlog.
			replicas[turn%2].stop()
			replicas[turn%2] = f.start()
		}
		f.awaitOnceInOrder()
	})
}

func TestAReplicaJoinsWhileAnotherIsRetrying(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka"))
	f.fail.Store(new(handlers.Outage(errors.New("not yet"))))
	f.send(50)
	awaitWaits(t, f.start(), 50)

	// It gets messages only once the rebalance is over.
	awaitWaits(t, f.start(), 1)
	f.fail.Store(nil)
	f.awaitOnceInOrder()
}

// awaitWaits waits until the replica's first consumer has met an outage n times.
func awaitWaits(t *testing.T, r replica, n int) {
	testenv.Await(t, func() error {
		if got := metric(t, r, `_messages_total{consumer="first",outcome="waited"}`); got < n {
			return fmt.Errorf("it has waited %d times", got)
		}
		return nil
	})
}

func TestAReplicaRunsOnlyItsConsumersButDeclaresAll(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.settings.Consumers = []string{"first"}
		r := f.start()
		f.send(10)
		awaitPage(t, r.admin+"/metrics", `_backlog_messages{broker="current",consumer="second"} 10`)
		assert.Equal(t, 10, testenv.Value[int](t, f.db, `SELECT count(*) FROM log`))

		f.settings.Consumers = []string{"second"}
		f.start()
		f.awaitOnceInOrder()
	})
}

// Two services with a database each move together: up feeds down, and an outside producer feeds up.
func TestALiveSwapThereAndBack(t *testing.T) {
	t.Parallel()
	from, to := testenv.URL(t, "apache-kafka"), testenv.URL(t, "rabbitmq")
	up, down := newFleet(t, from), newFleet(t, from)
	down.settings.TopicPrefix = up.settings.TopicPrefix
	up.settings.Consumers, down.settings.Consumers = []string{"first"}, []string{"second"}
	running := map[*fleet]replica{up: up.start(), down: down.start()}
	deploy := func(current, previous string) {
		for _, f := range []*fleet{up, down} {
			up.send(testenv.Long(100, 300)) // Each step happens under load, with a backlog.
			f.settings.BrokerURL, f.settings.PreviousBrokerURL = current, previous
			next := f.start()
			running[f].stop()
			running[f] = next
		}
	}

	for range 2 {
		deploy(from, to) // all consume both
		deploy(to, from) // publishing switches
		up.settings.PreviousBrokerURL = ""
		up.broker = up.declare(to)
		for f, consumer := range map[*fleet]int{up: 0, down: 1} {
			testenv.Await(t, func() error {
				status, err := running[f].Operator.Status(t.Context())
				if err == nil && status.Consumers[consumer].Backlogs[1].String() != "0" {
					err = fmt.Errorf("the previous broker is not drained: %v", status.Consumers)
				}
				return err
			})
		}
		testenv.AwaitValue(t, down.db, up.sent, `SELECT count(DISTINCT (key, n)) FROM log`) // RabbitMQ does not count what a consumer holds
		deploy(to, "")
		from, to = to, from
	}
	for _, f := range []*fleet{up, down} {
		testenv.AwaitValue(t, f.db, up.sent, `SELECT count(DISTINCT (key, n)) FROM log`)
		assert.Equal(t, up.sent, testenv.Value[int](t, f.db, `SELECT (SELECT count(*) FROM log) + (SELECT count(*) FROM millrace_dead_letters)`))
	}
}
