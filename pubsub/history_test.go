package pubsub_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
)

// Only kfake can hold a request back until a message has been published.
func TestAMessageThatComesWhileAGroupFindsItsStartIsNotSkipped(t *testing.T) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	url := "kafka://" + strings.Join(cluster.ListenAddrs(), ",") + "?partitions=1"
	c := connect(t, url, "t")
	producer, err := pubsub.Open(pubsub.Config{URL: url, TopicPrefix: c.prefix})
	require.NoError(t, err)
	defer producer.Close()

	var askedByTime, published atomic.Bool
	cluster.ControlKey(int16(kmsg.ListOffsets), func(request kmsg.Request) (kmsg.Response, error, bool) {
		if request.(*kmsg.ListOffsetsRequest).Topics[0].Partitions[0].Timestamp > 0 {
			askedByTime.Store(true)
		} else if askedByTime.Load() && published.CompareAndSwap(false, true) {
			cluster.SleepControl(func() { assert.NoError(t, producer.Publish("t", keyed("just in time", "key"))) })
		}
		return nil, nil, false
	})
	require.NoError(t, c.StartAt("new", time.Now()))
	testenv.Await(t, func() error { return c.Declare(t.Context(), "t", "new") })

	require.True(t, published.Load())
	backlog, err := c.Backlog(t.Context(), "t", "new")
	require.NoError(t, err)
	assert.EqualValues(t, 1, backlog)
}
