package main

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
)

// TestMain lets the test binary stand in for the real one.
func TestMain(m *testing.M) {
	if os.Getenv("TEST_AS_MAIN") != "" {
		main()
		return
	}
	m.Run()
}

// shop places orders, and deploys the billing service.
type shop struct {
	t                      *testing.T
	db                     *sql.DB
	databaseURL, brokerURL string
	bus                    *cqrs.EventBus
	placed                 int
}

func newShop(t *testing.T, brokerURL string) *shop {
	s := &shop{t: t, brokerURL: brokerURL}
	s.databaseURL, s.db = testenv.Database(t)
	var publisher message.Publisher
	var err error
	if address, isKafka := strings.CutPrefix(brokerURL, "kafka://"); isKafka {
		s.brokerURL += "?instance_id=replica"
		broker, openErr := pubsub.Open(pubsub.Config{URL: brokerURL})
		require.NoError(t, openErr)
		defer broker.Close()
		require.NoError(t, broker.Declare(t.Context(), "orders", ""))
		publisher, err = kafka.NewPublisher(kafka.PublisherConfig{Brokers: []string{address}, Marshaler: kafka.DefaultMarshaler{}}, nil)
	} else {
		for _, handler := range []string{"charge", "reward"} {
			subscriber, err := newSubscriber(brokerURL, handler)
			require.NoError(t, err)
			require.NoError(t, subscriber.(message.SubscribeInitializer).SubscribeInitialize("orders"))
			require.NoError(t, subscriber.Close())
		}
		publisher, err = amqp.NewPublisher(amqp.NewDurablePubSubConfig(brokerURL, nil), watermill.NopLogger{})
	}
	require.NoError(t, err)
	t.Cleanup(func() { publisher.Close() })
	s.bus, err = cqrs.NewEventBusWithConfig(publisher, cqrs.EventBusConfig{
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return "orders", nil },
		Marshaler:            cqrs.JSONMarshaler{},
	})
	require.NoError(t, err)
	return s
}

func (s *shop) command(moved string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(s.t.Context(), os.Args[0], args...)
	build := fmt.Sprint(len(strings.Fields(moved)))
	cmd.Env = []string{
		"TEST_AS_MAIN=1", "MOVED=" + moved, "BROKER_URL=" + s.brokerURL,
		"DATABASE_URL=" + s.databaseURL + "&pool_max_conns=10&application_name=" + build,
	}
	cmd.Stderr = s.t.Output()
	return cmd
}

// deploy starts the build in which these handlers have moved. kill is SIGKILL.
func (s *shop) deploy(moved string) (kill func()) {
	cmd := s.command(moved)
	require.NoError(s.t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Kill() // It may be dead already.
		_ = cmd.Wait()
	}
	s.t.Cleanup(kill)
	return kill
}

// underLoad places more orders, and calls act once a third of them are in a table.
func (s *shop) underLoad(kind string, orders int, table string, act func()) {
	acting, acted := context.WithCancel(s.t.Context())
	defer acted()
	first := s.placed
	s.placed += orders
	sent := make(chan error, 1)
	go func() {
		var err error
		for n := 0; n < orders && err == nil; n++ {
			pause := 2 * time.Millisecond
			if n > orders/2 && acting.Err() == nil { // This keeps orders coming for as long as act takes.
				pause = 200 * time.Millisecond
			}
			time.Sleep(pause)
			err = s.bus.Publish(s.t.Context(), OrderPlaced{OrderID: fmt.Sprint(kind, first+n), Cents: 500})
		}
		sent <- err
	}()
	testenv.AwaitValue(s.t, s.db, true, `SELECT count(DISTINCT order_id) >= $1 FROM `+table, first+orders/3)
	act()
	acted()
	require.NoError(s.t, testenv.Receive(s.t, sent))
}

// instrument makes each row say how many handlers had moved in the build that wrote it, and lets killMidWrite hold an INSERT.
func (s *shop) instrument() {
	testenv.AwaitValue(s.t, s.db, true, `SELECT to_regclass('rewards') IS NOT NULL`)
	for _, table := range []string{"charges", "rewards"} {
		testenv.Exec(s.t, s.db, fmt.Sprintf(`
			ALTER TABLE %s ADD build text DEFAULT current_setting('application_name'),
			ADD held text DEFAULT pg_advisory_xact_lock_shared('%[1]s'::regclass::oid::bigint)::text`, table))
	}
}

// killMidWrite kills a build whose handler has sent its INSERT. The server commits that afterwards, and the message is never acked.
func (s *shop) killMidWrite(kill func(), table string) {
	tx, err := s.db.BeginTx(s.t.Context(), nil)
	require.NoError(s.t, err)
	defer tx.Rollback()
	_, err = tx.ExecContext(s.t.Context(), `SELECT pg_advisory_xact_lock($1::regclass::oid::bigint)`, table)
	require.NoError(s.t, err)
	testenv.AwaitValue(s.t, s.db, true, `SELECT EXISTS (SELECT FROM pg_locks WHERE objid = $1::regclass AND NOT granted)`, table)
	kill()
}

func (s *shop) awaitAll() {
	for _, table := range []string{"charges", "rewards"} {
		testenv.AwaitValue(s.t, s.db, s.placed, `SELECT count(DISTINCT order_id) FROM `+table)
	}
}

func TestTheServiceIsSwitchedUnderLoadAndKilledTwiceAndChargesEachOrderOnce(t *testing.T) {
	for _, broker := range []string{"apache-kafka", "rabbitmq"} {
		t.Run(broker, func(t *testing.T) {
			t.Parallel()
			s := newShop(t, testenv.URL(t, broker))
			count := func(query string, args ...any) int { return testenv.Value[int](t, s.db, query, args...) }
			kill := s.deploy("")
			s.instrument()

			s.underLoad("earlier", 150, "charges", func() {
				s.killMidWrite(kill, "charges")
				kill = s.deploy("")
			})
			s.awaitAll()
			testenv.AwaitValue(t, s.db, true, `SELECT count(*) > 150 FROM charges`) // The old code charges twice.

			// Each deploy is a rolling one: the next build starts while the last still runs.
			switchTo := func(moved, table string) func() {
				return func() {
					var out []byte
					testenv.Await(t, func() (err error) { // The old code commits its offsets once a second.
						out, err = s.command(moved, "check").Output()
						return err
					})
					assert.Regexp(t, `goes on from the offsets of the group|other consumers read the queue`, string(out))
					killLast := kill
					kill = s.deploy(moved)
					s.killMidWrite(killLast, table)
				}
			}
			s.underLoad("order", 500, "charges", switchTo("charge", "charges"))
			s.awaitAll()
			s.underLoad("order", 500, "rewards", switchTo("charge reward", "rewards"))
			for range 2 {
				s.underLoad("order", 500, "charges", func() {
					kill()
					kill = s.deploy("charge reward")
				})
			}
			s.awaitAll()

			assert.Equal(t, 2000, count(`SELECT count(*) FROM charges WHERE order_id LIKE 'order%'`))
			assert.Equal(t, 3, count(`SELECT count(DISTINCT build) FROM charges WHERE order_id LIKE 'order%'`))
			const repeated = `SELECT count(*) FROM (SELECT FROM %s GROUP BY order_id HAVING count(*) > 1 AND max(build) >= $1) twice`
			assert.Zero(t, count(fmt.Sprintf(repeated, "charges"), "1"))
			assert.Zero(t, count(fmt.Sprintf(repeated, "rewards"), "2"))
		})
	}
}

func TestThePagesCodeIsThisPrograms(t *testing.T) {
	words := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	var source string
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		source += words(string(text))
	}
	page, err := os.ReadFile("../../docs/adopting.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		assert.True(t, strings.Contains(source, words(block[1])), block[1])
	}
}
