package backend_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

func keyed(key string, n, size int) *message.Message {
	msg := message.NewMessage(fmt.Sprint(n), make([]byte, size))
	msg.Metadata[event.Key] = key
	return msg
}

// At every moment, exactly the first unacked message of each key is in flight.
func TestTheWindowHoldsOneMessagePerKeyInOrder(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			out := make(chan *message.Message, 100)
			window := backend.NewWindow(t.Context(), out)
			queues := map[string][]string{}
			var acked atomic.Int64
			for n := range 100 {
				key := fmt.Sprint(random.IntN(8))
				queues[key] = append(queues[key], fmt.Sprint(n))
				window.Add(keyed(key, n, 0), func() { acked.Add(1) })
			}
			for inFlight := map[string]*message.Message{}; len(queues) > 0; {
				time.Sleep(time.Second) // on a fake clock: until nothing more can happen
				for len(out) > 0 {
					msg := <-out
					key := msg.Metadata[event.Key]
					require.Nil(t, inFlight[key], "seed %d", seed)
					require.Equal(t, queues[key][0], msg.UUID, "seed %d", seed)
					inFlight[key] = msg
				}
				require.Len(t, inFlight, len(queues), "seed %d", seed)
				key := slices.Sorted(maps.Keys(inFlight))[random.IntN(len(inFlight))]
				if random.IntN(4) == 0 {
					inFlight[key].Nack()
				} else if inFlight[key].Ack(); len(queues[key]) == 1 {
					delete(queues, key)
				} else {
					queues[key] = queues[key][1:]
				}
				delete(inFlight, key)
			}
			window.Wait()
			assert.EqualValues(t, 100, acked.Load())
		})
	}
}

func TestTheWindowIsBoundedInMessagesAndBytes(t *testing.T) {
	for size, want := range map[int]int{0: backend.WindowMessages, 1 << 20: backend.WindowBytes >> 20} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			out := make(chan *message.Message, 2*want)
			window := backend.NewWindow(ctx, out)
			var acked atomic.Int64
			go func() {
				for n := 0; n < 2*want && window.AwaitRoom(); n++ {
					window.Add(keyed("", n, size), func() { acked.Add(1) })
				}
			}()
			time.Sleep(time.Minute) // on a fake clock: until nothing more can happen
			require.Len(t, out, want)
			(<-out).Ack()
			time.Sleep(time.Minute)
			require.Len(t, out, want, "an ack makes room for one")
			cancel()
			window.Wait()
			assert.EqualValues(t, 1, acked.Load(), "the end of a window acks nothing")
		})
	}
}
