package app_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/internal/testenv"
)

func TestStatusSaysThatNothingIsWrongOnlyOfWhatItHasSeen(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	l := newLedger(t, "sql://")
	l.serve()
	assert.Contains(t, l.run("", "status"), "Nothing is wrong")

	withoutBroker := l.with("BROKER_URL=").run("", "status")
	assert.NotContains(t, withoutBroker, "Nothing is wrong")
	assert.Contains(t, withoutBroker, "No broker was asked")

	l.obstruct("stuck", "hang")
	l.send(l.next("stuck"))
	stuck := l.run("", "status")
	assert.NotContains(t, stuck, "Nothing is wrong")
	assert.Contains(t, stuck, "enter has 1 to do, and has finished none")
}
