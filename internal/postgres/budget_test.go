package postgres_test

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// takeAll takes connections until it would have to wait for one.
func takeAll(t *testing.T, budget *postgres.Budget, db *sql.DB) (taken []*sql.Conn) {
	for {
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			for ctx.Err() == nil {
				if _, awaited := budget.Usage(); awaited > 0 {
					cancel()
				}
				time.Sleep(time.Millisecond)
			}
		}()
		conn, err := db.Conn(ctx)
		cancel()
		if err != nil {
			require.ErrorIs(t, err, context.Canceled)
			return taken
		}
		t.Cleanup(func() { conn.Close() })
		taken = append(taken, conn)
	}
}

func TestABusyConsumerLeavesConnectionsForEveryOtherUser(t *testing.T) {
	t.Parallel()
	budget := openBudget(t, testenv.URL(t, "postgres"), postgres.Options{Size: 16})
	var consumers []*sql.DB
	for range 5 {
		consumers = append(consumers, budget.Open(postgres.Share{Consumer: true}))
	}
	assert.Len(t, takeAll(t, budget, consumers[0]), 10)
	for _, other := range consumers[1:] {
		assert.Len(t, takeAll(t, budget, other), 1)
	}
	assert.Len(t, takeAll(t, budget, budget.Open(postgres.Share{})), 1)
	assert.Len(t, takeAll(t, budget, budget.Open(postgres.Share{})), 1)
	assert.Empty(t, takeAll(t, budget, budget.Open(postgres.Share{})))
}

func TestEachShareHasItsOwnTimeoutOnTheSameConnection(t *testing.T) {
	t.Parallel()
	for _, pooler := range []bool{false, true} {
		budget := openBudget(t, testenv.URL(t, "postgres"), postgres.Options{Size: 1, Timeout: time.Minute, Pooler: pooler})
		slow, quick := budget.Open(postgres.Share{Timeout: time.Minute}), budget.Open(postgres.Share{})
		for range 2 {
			assert.Equal(t, "15s", testenv.Value[string](t, quick, `SHOW statement_timeout`))
			assert.Equal(t, "65s", testenv.Value[string](t, slow, `SHOW statement_timeout`))
		}
	}
}

func TestIdleConnectionsThatWereCutFailNoStatement(t *testing.T) {
	t.Parallel()
	proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
	require.NoError(t, err)
	defer proxy.Close()
	budget := openBudget(t, proxy.URL, postgres.Options{Size: 12})
	db := budget.Open(postgres.Share{})
	for _, conn := range takeAll(t, budget, db) {
		require.NoError(t, conn.Close())
	}
	proxy.Cut()
	assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT 1`))
}
