package idempotency

import (
	"context"
	"database/sql"

	"github.com/lib/pq"
)

const (
	insertInto = `
		WITH added AS (
			INSERT INTO processed_messages
				(consumer, message_id, occurred_at, fingerprint, forever, alias, format, fields, key, correlation, processed_at)`

	// A marker that is there already is locked. It can be seen before the standby has it, such as after
	// a restart of the primary. Locking it is a write, so the copy's commit waits for the standby too.
	//
	// The function is called once every row is in, and reads the horizon in a statement of its own.
	thenReadHorizon = `
			ON CONFLICT (message_id, consumer) DO UPDATE SET forever = excluded.forever WHERE false
			RETURNING message_id, forever)
		SELECT array_agg(message_id), CASE WHEN NOT bool_and(forever) THEN prune_horizon($1) END FROM added`
)

// insert returns a row with the ids that it added, and the consumer's horizon unless they are all kept for ever.
func insert(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker) *sql.Row {
	if len(markers) == 1 { // A statement over arrays is planned anew each time.
		m := markers[0]
		return tx.QueryRowContext(ctx, insertInto+`
			VALUES ($1, $2, nullif($3, '')::timestamptz, $4, $5, nullif($6, ''), $7, $8, nullif($9, ''), nullif($10, ''), now())`+
			thenReadHorizon,
			consumer, StoredID(m.ID), m.date(), m.Fingerprint, m.Forever, StoredID(m.Alias), m.Format, m.Fields,
			StoredID(m.Key), StoredID(m.CorrelationID))
	}
	var (
		ids, dates, aliases, formats, keys, correlations pq.StringArray
		fingerprints                                     pq.Int64Array
		forever                                          pq.BoolArray
		fields                                           pq.ByteaArray
	)
	seen := make(map[string]bool, len(markers))
	for _, m := range markers {
		if seen[m.ID] { // One statement may not meet a row twice.
			continue
		}
		seen[m.ID] = true
		ids = append(ids, StoredID(m.ID))
		dates = append(dates, m.date())
		fingerprints = append(fingerprints, m.Fingerprint)
		forever = append(forever, m.Forever)
		aliases = append(aliases, StoredID(m.Alias))
		formats = append(formats, m.Format)
		fields = append(fields, m.Fields)
		keys = append(keys, StoredID(m.Key))
		correlations = append(correlations, StoredID(m.CorrelationID))
	}
	// The rows go in by id, so that two batches cannot deadlock. Their times are a microsecond apart, and so keep their order.
	return tx.QueryRowContext(ctx, insertInto+`
		SELECT $1, id, nullif(date, '')::timestamptz, fingerprint, forever, nullif(alias, ''), format, fields,
		       nullif(key, ''), nullif(correlation, ''), now() + (n - 1) * interval '1 microsecond'
		FROM unnest($2::text[], $3::text[], $4::bigint[], $5::boolean[], $6::text[], $7::text[], $8::bytea[], $9::text[], $10::text[])
			WITH ORDINALITY AS m (id, date, fingerprint, forever, alias, format, fields, key, correlation, n)
		ORDER BY id COLLATE "C", n`+thenReadHorizon,
		consumer, ids, dates, fingerprints, forever, aliases, formats, fields, keys, correlations)
}
