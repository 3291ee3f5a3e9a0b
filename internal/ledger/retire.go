package ledger

import (
	"context"
	"errors"
	"slices"

	"github.com/lib/pq"
)

// ErrUnknown is the error for a consumer of which the ledger has no version left.
var ErrUnknown = errors.New("the ledger has no such consumer, or it is retired already; status lists them")

// Gone returns the versions of the consumers that this build lacks, and that are not retired.
func (l *Ledger) Gone(ctx context.Context) ([]Version, error) {
	past, err := read(ctx, l.db)
	return past.where(func(v Version) bool {
		return !v.Retired && (v.isUndescribed() || v.Service == l.service) && len(l.build.of(v.Consumer)) == 0
	}), err
}

// Retire says that a consumer is gone for good, so no message waits for it. Later builds are still compared with it.
//
// The exception is a consumer on whose account this very build is refused. Retiring it
// is then how an operator says that the build's work is new, and so it is forgotten too.
func (l *Ledger) Retire(ctx context.Context, consumer string) error {
	past, err := read(ctx, l.db)
	if err != nil {
		return err
	}
	isReplaced := slices.ContainsFunc(l.build, func(v Version) bool {
		own := past.of(v.Consumer)
		return !own.includes(v) && past.of(consumer).remembered().checkTakeover(v, own, l.build) != nil
	})
	return l.change(ctx, `
		UPDATE millrace_consumer_versions SET retired = true, forgotten = retired AND forgotten OR $2 OR service = ''
		WHERE consumer = $1`, consumer, isReplaced)
}

// Forget retires a consumer's versions, and no build is compared with them any more.
func (l *Ledger) Forget(ctx context.Context, consumer string) error {
	return l.change(ctx, `
		UPDATE millrace_consumer_versions SET retired = true, forgotten = true WHERE consumer = $1 AND NOT (retired AND forgotten)`, consumer)
}

func (l *Ledger) change(ctx context.Context, statement string, args ...any) error {
	result, err := l.db.ExecContext(ctx, statement, args...)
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
func (l *Ledger) Withdraw(ctx context.Context, consumer string, running []int64) (types []string, err error) {
	past, err := read(ctx, l.db)
	if err != nil {
		return nil, err
	}
	staying := past.where(func(v Version) bool { return slices.Contains(running, v.ID) })
	for _, v := range past.of(consumer) {
		lacking := staying.typesBeyond(v)
		if v.Retired || len(lacking) == 0 {
			continue
		}
		if _, err := l.db.ExecContext(ctx, `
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
