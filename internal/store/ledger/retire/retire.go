// Package retire is how an operator ends versions in the ledger.
package retire

import (
	"context"
	"errors"
	"slices"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
)

// ErrUnknown is the error for a consumer of which the ledger has no version left.
var ErrUnknown = errors.New("the ledger has no such consumer, or it is retired already; status lists them")

// Gone returns the versions of the consumers that l's build lacks, and that are not retired.
func Gone(ctx context.Context, db *postgres.DB, l *ledger.Ledger) ([]ledger.Version, error) {
	past, err := ledger.Read(ctx, db)
	return slices.DeleteFunc(past, func(v ledger.Version) bool { return v.Retired || !l.Lacks(v) }), err
}

// Consumer says that a consumer is gone for good, so no message waits for it. Later builds are still compared with it.
//
// The exception is a consumer on whose account this very build is refused. Retiring it
// is then how an operator says that the build's work is new, and so it is forgotten too.
func Consumer(ctx context.Context, db *postgres.DB, l *ledger.Ledger, consumer string) error {
	past, err := ledger.Read(ctx, db)
	if err != nil {
		return err
	}
	return change(ctx, db, `
		UPDATE millrace_consumer_versions SET retired = true, forgotten = retired AND forgotten OR $2 OR service = ''
		WHERE consumer = $1`, consumer, l.IsRefusedFor(past, consumer))
}

// Forget retires a consumer's versions, and no build is compared with them any more.
func Forget(ctx context.Context, db *postgres.DB, consumer string) error {
	return change(ctx, db, `
		UPDATE millrace_consumer_versions SET retired = true, forgotten = true WHERE consumer = $1 AND NOT (retired AND forgotten)`, consumer)
}

func change(ctx context.Context, db *postgres.DB, statement string, args ...any) error {
	result, err := db.ExecContext(ctx, statement, args...)
	if err != nil {
		return err
	}
	if n, err := result.RowsAffected(); n > 0 || err != nil {
		return err
	}
	return ErrUnknown
}

// Withdraw retires those of a consumer's versions that have a type which the running ones lack, and returns those types.
// It also takes back that the service sends them. So a message that has waited is parked, and not acked on a withdrawn build's word.
func Withdraw(ctx context.Context, db *postgres.DB, consumer string, running []int64) (types []string, err error) {
	past, err := ledger.Read(ctx, db)
	if err != nil {
		return nil, err
	}
	staying := slices.DeleteFunc(slices.Clone(past), func(v ledger.Version) bool { return !slices.Contains(running, v.ID) })
	for _, v := range past {
		lacking := staying.TypesBeyond(v)
		if v.Consumer != consumer || v.Retired || len(lacking) == 0 {
			continue
		}
		if _, err := db.ExecContext(ctx, `
			WITH undeclared AS (DELETE FROM millrace_consumer_emits WHERE service = $2 AND topic = $3 AND type = ANY($4))
			UPDATE millrace_consumer_versions SET retired = true, forgotten = false WHERE id = $1`,
			v.ID, v.Service, v.Topic, pq.StringArray(lacking)); err != nil {
			return nil, err
		}
		types = append(types, lacking...)
	}
	slices.Sort(types)
	return slices.Compact(types), nil
}
