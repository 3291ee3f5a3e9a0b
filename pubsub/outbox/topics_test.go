package outbox_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

type senderFunc func(topic string) error

func (f senderFunc) Send(_ context.Context, topic string, _ []*message.Message) []error {
	return []error{f(topic)}
}

func (b *bench) addToTopics(prefix string, topics int) {
	testenv.Exec(b.t, b.db,
		`INSERT INTO millrace_outbox (topic, headers, payload) SELECT $1::text || n, '', '' FROM generate_series(1, $2) n`, prefix, topics)
}

// It is not parallel, because it counts the process's goroutines.
func TestAThousandTopicsTakeAFewGoroutines(t *testing.T) {
	b := newBench(t, "sql://")
	b.addToTopics("taken", 500)
	b.addToTopics("refused", 500)
	before := runtime.NumGoroutine()
	b.relay(postgres.New(b.db), senderFunc(func(topic string) error {
		if strings.HasPrefix(topic, "refused") {
			return errRefused
		}
		return nil
	}))
	testenv.AwaitValue(t, b.db, "500 500", `SELECT count(*) || ' ' || count(last_error) FROM millrace_outbox`)
	assert.Less(t, runtime.NumGoroutine(), before+150)
}

func TestTopicsThatKeepTimingOutLeaveRoomForTheOthers(t *testing.T) {
	t.Parallel()
	b := newBench(t, "sql://")
	small, err := drivers.Open(b.url, drivers.Options{Size: 6, Timeout: testenv.Patience})
	require.NoError(t, err)
	t.Cleanup(func() { small.Close() })
	b.addToTopics("stuck", 10)
	var tried sync.Map
	hanging := make(chan struct{}, 10)
	b.relay(postgres.New(small).Within(postgres.Share{}, testenv.Patience), senderFunc(func(topic string) error {
		if !strings.HasPrefix(topic, "stuck") {
			return nil
		}
		if _, again := tried.Swap(topic, nil); again {
			hanging <- struct{}{}
			<-t.Context().Done()
		}
		return errRefused
	}))
	testenv.Receive(t, hanging)
	for n := range 3 {
		b.addToTopics(fmt.Sprint("healthy", n), 1)
		testenv.AwaitValue(t, b.db, 10, `SELECT count(*) FROM millrace_outbox`)
	}
}
