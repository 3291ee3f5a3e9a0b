package postgres

import (
	"database/sql"
	"errors"
	"strings"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/pause"
)

// If someone cancels a commit while it waits for the standby, the server reports success, and only a warning tells that
// a failover could undo it. Our own connections listen for that, and lib/pq lets anyone listen for the length of a commit.
// With any other driver the warning is lost, so the server is asked afterwards how far its standbys have come.

// Unconfirmed returns an error for a notice which says that a commit has not reached a standby, or a worker of Citus.
func Unconfirmed(code, file, routine string) error {
	isWarning := code != "00000" // Its severity would be in the server's language.
	switch {
	case routine == "SyncRepWaitForLSN":
		return errUnreplicated
	case isWarning && strings.HasPrefix(file, "remote_"):
		return errHalfCommitted
	}
	return nil
}

var errHalfCommitted = errors.New("a commit may not have reached every node of the database; see the check command")

// commit also reports whether it could hear the server's warnings.
func (tx *Tx) commit() (heard bool, err error) {
	c := tx.conn
	c.expectReply(c.limit())
	switch {
	case tx.db.own, tx.kind == readOnly:
		return true, tx.sendCommit()
	case c.pq != nil:
		return true, tx.commitAndListen()
	case tx.hasStandby:
		return false, tx.commitAndAsk()
	}
	return false, tx.sendCommit()
}

func (tx *Tx) sendCommit() error {
	tx.ended.Store(true)
	return tx.sql.Commit()
}

func (tx *Tx) commitAndListen() error {
	var unconfirmed error
	owners := pq.NoticeHandler(tx.conn.pq)
	listen := func(handler func(*pq.Error)) {
		_ = tx.conn.raw(func(any) error {
			pq.SetNoticeHandler(tx.conn.pq, handler)
			return nil
		})
	}
	listen(func(notice *pq.Error) {
		unconfirmed = errors.Join(unconfirmed, Unconfirmed(string(notice.Code), notice.File, notice.Routine))
		if owners != nil {
			owners(notice)
		}
	})
	defer listen(owners)
	if err := tx.sendCommit(); err != nil {
		return err
	}
	return unconfirmed
}

// standing returns when the server started, the end of its log, and how much of that enough standbys have.
const standing = `
	SELECT pg_postmaster_start_time(), (pg_current_wal_flush_lsn() - '0/0')::bigint, names = '', (
		SELECT (flush_lsn - '0/0')::bigint FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')
		ORDER BY flush_lsn DESC NULLS LAST
		OFFSET coalesce(substring(names FROM '(?i)^\s*(?:ANY|FIRST)?\s*(\d+)\s*\(')::int, 1) - 1 LIMIT 1)
	FROM current_setting('synchronous_standby_names') names`

func (tx *Tx) commitAndAsk() error {
	ctx := tx.conn.session
	var server time.Time
	var waits bool
	err := tx.sql.QueryRowContext(ctx, `
		SELECT pg_postmaster_start_time(), txid_current_if_assigned() IS NOT NULL AND current_setting('synchronous_commit') <> 'off'`).
		Scan(&server, &waits)
	if err != nil {
		return err
	}
	if err := tx.sendCommit(); err != nil || !waits {
		return err
	}
	tx.conn.expectReply(tx.conn.limit())
	var committed int64 // The commit's record lies before this.
	for wait := 100 * time.Microsecond; wait < Promptly/2; wait *= 2 {
		var answering time.Time
		var end int64
		var noStandby bool
		var replicated sql.NullInt64
		err := tx.conn.QueryRowContext(ctx, standing).Scan(&answering, &end, &noStandby, &replicated)
		if err != nil || !answering.Equal(server) { // Behind a pooler, another server can answer after a failover.
			break
		}
		if committed == 0 {
			committed = end
		}
		if noStandby || replicated.Int64 >= committed {
			return nil
		}
		pause.For(ctx, wait)
	}
	return errUnreplicated
}
