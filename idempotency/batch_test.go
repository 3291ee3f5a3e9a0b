package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/testenv"
)

// batched returns a handler whose batches write each message, and then fail or
// panic if its payload says so. largest is the size of the largest batch so far.
func (b *bench) batched() (_ message.HandlerFunc, largest *atomic.Int64) {
	largest = new(atomic.Int64)
	var many idempotency.BatchFunc = func(ctx context.Context, msgs []*message.Message) ([]*message.Message, error) {
		largest.Store(max(largest.Load(), int64(len(msgs))))
		for _, msg := range msgs {
			if _, err := record(message.NewMessageWithContext(ctx, msg.UUID, nil)); err != nil {
				return nil, err
			}
			if fate := string(msg.Payload); fate == "panic" && len(msgs) > 1 {
				panic(fate)
			} else if fate != "" {
				return nil, errors.New(fate)
			}
		}
		return nil, nil
	}
	return idempotency.Batch(b.Config, many)(idempotency.Middleware(b.Config)(func(msg *message.Message) ([]*message.Message, error) {
		return many(msg.Context(), []*message.Message{msg})
	})), largest
}

// Whatever the mix of copies and failures, a message succeeds exactly if it
// would alone, and by then its effect is committed, once.
func TestBatchesApplyEachGoodMessageOnce(t *testing.T) {
	b := newBench(t)
	b.DB.SetMaxOpenConns(8)
	handle, largest := b.batched()
	good := map[string]bool{}
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		var running sync.WaitGroup
		for range 20 + random.IntN(100) {
			n, fate := random.IntN(60), ""
			if seed%2 == 1 && n < 4 {
				fate = []string{"fail", "panic"}[n%2]
			}
			id := fmt.Sprint(seed, "/", n)
			if fate == "" {
				good[id] = true
			}
			running.Go(func() {
				_, err := handle(message.NewMessage(id, []byte(fate)))
				assert.Equal(t, fate != "", err != nil, "%s: %v", id, err)
				var effects int
				assert.NoError(t, b.DB.QueryRowContext(t.Context(), `SELECT count(*) FROM effects WHERE id = $1`, []byte(id)).Scan(&effects))
				assert.Equal(t, map[bool]int{true: 1}[fate == ""], effects, id)
			})
		}
		running.Wait()
	}
	assert.Equal(t, len(good), b.rows("effects"))
	assert.Equal(t, len(good), b.rows("processed_messages"))
	assert.Greater(t, largest.Load(), int64(1), "no batch was formed")
}

func TestOfTwoCopiesInOneClaimTheFirstIsFresh(t *testing.T) {
	b := newBench(t)
	require.NoError(t, b.deliver("old", record))
	tx, err := b.DB.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()

	fresh, err := idempotency.Claim(t.Context(), tx, b.Consumer, []idempotency.Marker{{ID: "b"}, {ID: "old"}, {ID: "a"}, {ID: "b"}}...)
	require.NoError(t, err)
	assert.Equal(t, []bool{true, false, true, false}, fresh)
	_, err = idempotency.Claim(t.Context(), tx, b.Consumer, []idempotency.Marker{{ID: "c", Fingerprint: 1}, {ID: "c", Fingerprint: 2}}...)
	require.ErrorIs(t, err, idempotency.ErrConflict)
}

func TestSlowMessagesDoNotHoldUpBatching(t *testing.T) {
	b := newBench(t)
	entered, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	handle := idempotency.Batch(b.Config, nil)(func(*message.Message) ([]*message.Message, error) {
		entered <- struct{}{}
		<-release
		return nil, nil
	})
	for i := range 4 { // more than there are lanes
		go handle(message.NewMessage(fmt.Sprint(i), nil)) //nolint:errcheck // it cannot fail
		testenv.Receive(t, entered)
	}
}
