package idempotency

import (
	"context"
	"database/sql"
	"slices"

	"github.com/lib/pq"
)

// Each statement has a form without the alias, for a table that has had only the first migration.
const (
	into      = `INSERT INTO processed_messages (consumer, message_id, occurred_at, fingerprint, forever`
	oneRow    = `) VALUES ($1, $2, nullif($3, '')::timestamptz, $4, $5`
	insertOne = into + oneRow + `) ON CONFLICT DO NOTHING`

	insertOneWithAlias = into + `, alias` + oneRow + `, $6) ON CONFLICT DO NOTHING`

	manyRows = `) SELECT $1, id, nullif(date, '')::timestamptz, fingerprint, forever`
	// The rows go in by id, so that two batches cannot deadlock.
	fromArrays = `
		FROM unnest($2::text[], $3::text[], $4::bigint[], $5::boolean[], $6::text[])
		WITH ORDINALITY AS m (id, date, fingerprint, forever, alias, n)
		ORDER BY id COLLATE "C", n
		ON CONFLICT DO NOTHING RETURNING message_id, fingerprint`
	insertMany = into + manyRows + fromArrays

	insertManyWithAliases = into + `, alias` + manyRows + `, nullif(alias, '')` + fromArrays
)

// insert returns the markers that it added.
func insert(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker) (map[string]int64, error) {
	if len(markers) == 1 { // A statement over arrays is planned anew each time.
		return insertAlone(ctx, tx, consumer, markers[0])
	}
	var (
		ids, dates, aliases pq.StringArray
		fingerprints        pq.Int64Array
		forever             pq.BoolArray
	)
	for _, m := range markers {
		ids = append(ids, StoredID(m.ID))
		dates = append(dates, m.date())
		fingerprints = append(fingerprints, m.Fingerprint)
		forever = append(forever, m.Forever)
		aliases = append(aliases, StoredID(m.Alias))
	}
	statement := insertMany
	if slices.ContainsFunc(markers, func(m Marker) bool { return m.Alias != "" }) {
		statement = insertManyWithAliases
	}
	return fingerprintsByID(ctx, tx, statement, consumer, ids, dates, fingerprints, forever, aliases)
}

func insertAlone(ctx context.Context, tx *sql.Tx, consumer string, m Marker) (map[string]int64, error) {
	statement := insertOne
	args := []any{consumer, StoredID(m.ID), m.date(), m.Fingerprint, m.Forever}
	if m.Alias != "" {
		statement = insertOneWithAlias
		args = append(args, StoredID(m.Alias))
	}
	result, err := tx.ExecContext(ctx, statement, args...)
	if err != nil {
		return nil, err
	}
	if n, err := result.RowsAffected(); n == 0 {
		return nil, err
	}
	return map[string]int64{StoredID(m.ID): m.Fingerprint}, nil
}
