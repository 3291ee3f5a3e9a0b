package process_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func doNothing(context.Context, *handlers.Tx, Counted) error { return nil }

// addConsumers gives the fleet n more consumers of its first topic.
func (f *fleet) addConsumers(n int, handle func(context.Context, *handlers.Tx, Counted) error, o handlers.Options) {
	for range n {
		f.extra.Consumers = append(f.extra.Consumers, handlers.Plain(fmt.Sprint("extra", len(f.extra.Consumers)), "in", handle).With(o))
	}
}

func TestStuckConsumersLeaveRoomForTheRestOfTheirReplica(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		testenv.Slow(t)
		f := newFleet(t, url)
		f.settings.DatabasePool = 28
		f.settings.HandlerTimeout = 2 * testenv.Patience
		f.settings.DatabaseURL += "&application_name=" + f.settings.ServiceName
		stuck, release := context.WithCancel(t.Context())
		defer release()
		var holding atomic.Int64
		f.addConsumers(4, func(context.Context, *handlers.Tx, Counted) error {
			holding.Add(1)
			<-stuck.Done()
			return nil
		}, handlers.Options{})
		f.extra.Routes = []handlers.Route{handlers.Get("/one", func(ctx context.Context, db handlers.SQL, _ *http.Request) (n int, err error) {
			return n, db.QueryRowContext(ctx, `SELECT 1`).Scan(&n)
		})}
		r := f.start()
		f.send(50)
		testenv.Await(t, func() error {
			if n := holding.Load(); n < 18 {
				return fmt.Errorf("the stuck consumers hold only %d connections", n)
			}
			return nil
		})

		f.send(200)
		f.awaitOnceInOrder()
		awaitPage(t, r.api+"/one", "200")
		awaitPage(t, r.admin+"/metrics", `_dependency_up{dependency="database"} 1`)
		assert.LessOrEqual(t, testenv.Value[int](t, f.db,
			`SELECT count(*) FROM pg_stat_activity WHERE application_name = $1`, f.settings.ServiceName), 28)
	})
}

func TestThreeBusyReplicasAndACommandFitADefaultPostgreSQL(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "kafka"))
	f.settings.DatabasePool = 28
	f.settings.HandlerTimeout = 2 * testenv.Patience
	f.settings.DatabaseURL += "&application_name=" + f.settings.ServiceName
	stuck, release := context.WithCancel(t.Context())
	defer release()
	f.addConsumers(3, func(context.Context, *handlers.Tx, Counted) error {
		<-stuck.Done()
		return nil
	}, handlers.Options{})
	for n := range 3 {
		f.settings.Consumers = []string{"first", "second", fmt.Sprint("extra", n)}
		f.start()
	}
	f.send(200)
	const connections = `SELECT count(*) FROM pg_stat_activity WHERE application_name = $1`
	testenv.AwaitValue(t, f.db, true, `SELECT (`+connections+` AND state = 'idle in transaction') >= 3 * 18`, f.settings.ServiceName)

	command := f.build(f.settings)
	defer command.Close()
	testenv.Await(t, func() error {
		_, err := command.Operator.Status(t.Context())
		return err
	})
	const forAnyone = 100 - 3 // The rest are kept for superusers.
	assert.LessOrEqual(t, testenv.Value[int](t, f.db, connections, f.settings.ServiceName), forAnyone)
}

func TestConsumersThatWaitOnTheSQLBrokerHoldNoConnections(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.DatabasePool = 4
	held, release := context.WithCancel(t.Context())
	defer release()
	f.addConsumers(30, doNothing, handlers.Options{Middleware: []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			<-held.Done()
			return next(msg)
		}
	}}})
	f.start()
	for range 2 {
		f.send(10)
		f.awaitOnceInOrder()
	}
}

func TestAnIdleServiceIsNearlySilent(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		testenv.Slow(t)
		f := newFleet(t, url)
		f.addConsumers(14, doNothing, handlers.Options{})
		f.addConsumers(14, doNothing, handlers.Options{Reset: func(context.Context, *handlers.Tx) error { return nil }})
		proxy := f.proxyDatabase()
		r := f.start()
		f.send(1)
		testenv.AwaitValue(t, f.db, 30, `SELECT count(*) FROM processed_messages`)
		r.awaitStatus(t, isDrained)
		testenv.Await(t, func() error { // A slow machine only makes the count lower.
			const period = 3 * time.Second
			before := proxy.Requests()
			time.Sleep(period)
			perSecond := float64(proxy.Requests()-before) / period.Seconds()
			if t.Log(perSecond); perSecond >= 30 || strings.HasPrefix(url, "kafka") && perSecond >= 6 {
				return fmt.Errorf("%.0f statements a second", perSecond)
			}
			return nil
		})
	})
}
