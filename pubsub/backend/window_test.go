package backend_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/backend"
)

func TestTheWindowIsBoundedInMessagesAndBytes(t *testing.T) {
	for size, want := range map[int]int{0: backend.WindowMessages, 1 << 20: backend.WindowBytes >> 20} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			out := backend.NewDeliveries(backend.WindowMessages)
			window := backend.NewWindow(ctx, out)
			var acked atomic.Int64
			go func() {
				for n := 0; n < 2*want && window.AwaitRoom(); n++ {
					window.Add(message.NewMessage(fmt.Sprint(n), make([]byte, size)), func() { acked.Add(1) })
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
