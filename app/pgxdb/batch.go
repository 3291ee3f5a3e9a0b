package pgxdb

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// SendBatch is [pgx.Conn.SendBatch]. All of the batch has run when it returns.
func (h Handle) SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults {
	// The owner's callbacks may use the transaction, so they stay behind, and run once the connection is free.
	bare := &pgx.Batch{}
	var texts []string
	for _, q := range batch.QueuedQueries {
		bare.Queue(q.SQL, q.Arguments...)
		texts = append(texts, q.SQL)
	}
	b := &batchResults{queued: batch.QueuedQueries}
	b.failure = h.send(ctx, texts, func(ctx context.Context, c *conn) error {
		b.results = nil // It may be run again.
		sent := c.native.SendBatch(ctx, bare)
		defer sent.Close()
		for range texts {
			from, _ := sent.Query() // The rows have its error too.
			result := h.read(from, allRows)
			if result.err != nil {
				return result.err
			}
			b.results = append(b.results, result)
		}
		return sent.Close()
	})
	return b
}

// batchResults hands out results that have been read, in order.
type batchResults struct {
	queued  []*pgx.QueuedQuery
	results []*rows // of the statements before the first that failed
	failure error
	taken   int
	closed  bool
}

func (b *batchResults) next() *rows {
	b.taken++
	switch {
	case b.taken <= len(b.results) && !b.closed:
		return b.results[b.taken-1]
	case b.failure != nil:
		return &rows{err: b.failure}
	}
	return &rows{err: errors.New("the batch has no more results")}
}

func (b *batchResults) Exec() (pgconn.CommandTag, error) {
	result := b.next()
	return result.tag, result.err
}

func (b *batchResults) Query() (pgx.Rows, error) {
	result := b.next()
	return result, result.err
}

func (b *batchResults) QueryRow() pgx.Row { return row{b.next()} }

// Tx returns nil, since the transaction is not the batch's.
func (b *batchResults) Tx() pgx.Tx { return nil }

// Close runs the callbacks of the results that are left, up to the first that fails.
func (b *batchResults) Close() error {
	for !b.closed && b.taken < len(b.queued) && b.taken <= len(b.results) {
		callback := b.queued[b.taken].Fn
		if callback == nil {
			b.taken++
		} else if err := callback(b); err != nil {
			b.failure = err
			break
		}
	}
	b.closed = true
	return b.failure
}
