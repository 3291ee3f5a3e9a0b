package idempotency_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
)

// failingCommit is a connector, its connection and its transaction, whose commit gets this answer.
type failingCommit struct {
	driver.Connector
	driver.Conn
	answer error
}

func (f failingCommit) Connect(context.Context) (driver.Conn, error) { return f, nil }
func (f failingCommit) Begin() (driver.Tx, error)                    { return f, nil }
func (f failingCommit) Commit() error                                { return f.answer }
func (failingCommit) Rollback() error                                { return nil }
func (failingCommit) Close() error                                   { return nil }

// PostgreSQL translates an error's severity, as lc_messages says.
func TestACommitThatIsCutShortIsInDoubtInAnyLanguage(t *testing.T) {
	for answer, inDoubt := range map[*pq.Error]bool{
		{Severity: "FATAL", Code: "57P01"}:  true,
		{Severity: "ВАЖНО", Code: "57P01"}:  true,
		{Severity: "PANIK", Code: "53100"}:  true,
		{Severity: "ОШИБКА", Code: "23505"}: false,
		{Severity: "ERROR", Code: "40001"}:  false,
	} {
		db := sql.OpenDB(failingCommit{answer: answer})
		tx, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		assert.Equal(t, inDoubt, errors.Is(idempotency.Commit(tx), idempotency.ErrInDoubt), "%s %s", answer.Severity, answer.Code)
		db.Close()
	}
}
