package process_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/manage"
)

// runAndStop has a replica apply n events, and leave.
func (f *fleet) runAndStop(t *testing.T, n int) {
	f.send(n)
	r := f.start()
	f.awaitOnce()
	r.awaitStatus(t, isDrained)
	r.stop()
}

// expire does to the group what offsets.retention.minutes does.
func (f *fleet) expire(admin *kadm.Client) {
	testenv.Await(f.t, func() error {
		_, err := admin.DeleteGroup(f.t.Context(), f.group())
		return err
	})
}

func (f *fleet) deleteRecordsBefore(admin *kadm.Client, offset int64) {
	upTo := kadm.Offsets{}
	upTo.AddOffset(f.topic(), 0, offset, -1)
	_, err := admin.DeleteRecords(f.t.Context(), upTo)
	require.NoError(f.t, err)
}

func TestRecordsThatWentAfterTheOffsetsExpiredAreCounted(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.runAndStop(t, 50)
	f.send(110)
	f.expire(admin)
	f.deleteRecordsBefore(admin, 150)
	r := f.start()
	f.awaitProgress(60)
	r.awaitStatus(t, func(c consumerStatus) bool { return isDrained(c) && c.Lost == 100 })
}

func TestAnOperatorsOffsetsCountForMoreThanTheDatabases(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.runAndStop(t, 50)
	for _, step := range []struct {
		reset   func()
		applied int
	}{
		{func() { f.commit(admin, kadm.Offset{At: 20, LeaderEpoch: -1}) }, 30},
		{func() { f.expire(admin) }, 50},
		{func() {
			f.send(50)
			f.commit(admin, kadm.Offset{At: 90, LeaderEpoch: -1})
			f.deleteRecordsBefore(admin, 80)
		}, 10},
	} {
		testenv.Exec(t, f.db, `TRUNCATE log, processed_messages`)
		step.reset()
		r := f.start()
		f.awaitProgress(step.applied)
		r.awaitStatus(t, isDrained)
		r.stop()
		assert.Equal(t, step.applied, testenv.Value[int](t, f.db, `SELECT count(*) FROM log WHERE consumer = 'first'`))
	}
	f.start().awaitStatus(t, func(c consumerStatus) bool { return c.Lost == 0 })
}

func TestATopicThatWasDeletedWhileNoReplicaRanIsReported(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.runAndStop(t, 10)
	f.deleteTopic(admin)
	f.start().awaitStatus(t, func(c consumerStatus) bool { return c.Lost == 1 && isDrained(c) })
}

func TestAQueueThatWasDeletedWhileNoReplicaRanIsReported(t *testing.T) {
	f, administrator := newRabbitFleet(t)
	f.runAndStop(t, 10)
	_, err := administrator.QueueDelete(f.group(), false, false, false)
	require.NoError(t, err)
	f.start().awaitStatus(t, func(c consumerStatus) bool { return c.Lost == 1 && isDrained(c) })
}

func TestADeletedSQLTopicIsReported(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.send(10)
	r := f.start()
	f.awaitOnce()
	require.NoError(t, manage.Of(f.broker).Delete(t.Context(), "in"))
	r.awaitStatus(t, func(c consumerStatus) bool { return c.Lost == 1 && isDrained(c) })
	f.send(10)
	f.awaitOnceInOrder()
}
