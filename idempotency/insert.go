package idempotency

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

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
		SELECT array_agg(message_id), CASE WHEN NOT bool_and(forever) THEN millrace_prune_horizon($1) END, %s FROM added`

	// The count makes this call wait for every row too, so all transactions take their locks in one order.
	findEvents = `CASE WHEN count(*) >= 0 THEN millrace_markers_of_events($1, $%d, $%d) END`
)

// insert returns a row with the ids that it added, the consumer's horizon unless they are all kept
// for ever, and the ids of all the markers that have the id of one of their [Event]s.
//
// Arrays are the quicker form for many markers. But their statement is planned anew
// each time, which does not pay for one, and Citus opens a connection to each shard for it.
func insert(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker, sharded bool) *sql.Row {
	form := fromArrays
	if len(markers) == 1 || sharded {
		form = fromValues
	}
	source, args := form(rowsOf(markers))
	args = append([]any{consumer}, args...)
	ofEvents := `NULL::text[]`
	if ids, locks := eventsOf(consumer, markers); len(ids) > 0 {
		ofEvents = fmt.Sprintf(findEvents, len(args)+1, len(args)+2)
		args = append(args, ids, locks)
	}
	return tx.QueryRowContext(ctx, insertInto+source+fmt.Sprintf(thenReadHorizon, ofEvents), args...)
}

// row is a marker as it is inserted. Its time is a microsecond later for each one before it, so the times keep their order.
type row struct {
	*Marker
	id     string
	before int64
}

// rowsOf sorts the markers by id, so that two batches cannot deadlock. It leaves out copies, since a statement may not meet a row twice.
func rowsOf(markers []Marker) []row {
	rows := make([]row, len(markers))
	for i := range markers {
		rows[i] = row{&markers[i], StoredID(markers[i].ID), int64(i)}
	}
	slices.SortStableFunc(rows, func(a, b row) int { return strings.Compare(a.id, b.id) })
	return slices.CompactFunc(rows, func(a, b row) bool { return a.id == b.id })
}

func fromValues(rows []row) (source string, args []any) {
	values := make([]string, len(rows))
	for i, r := range rows {
		n := len(args) + 1
		values[i] = fmt.Sprintf(`($1, $%d, nullif($%d, '')::timestamptz, $%d, $%d, nullif($%d, ''), $%d, $%d, `+
			`nullif($%d, ''), nullif($%d, ''), now() + $%d * interval '1 microsecond')`,
			n+1, n+2, n+3, n+4, n+5, n+6, n+7, n+8, n+9, n+10)
		args = append(args, r.id, r.date(), r.Fingerprint, r.Forever, StoredID(r.Alias), r.Format, r.Fields,
			StoredID(r.Key), StoredID(r.CorrelationID), r.before)
	}
	return " VALUES " + strings.Join(values, ", "), args
}

func fromArrays(rows []row) (source string, args []any) {
	var (
		ids, dates, aliases, formats, keys, correlations pq.StringArray
		fingerprints, before                             pq.Int64Array
		forever                                          pq.BoolArray
		fields                                           pq.ByteaArray
	)
	for _, r := range rows {
		ids = append(ids, r.id)
		dates = append(dates, r.date())
		fingerprints = append(fingerprints, r.Fingerprint)
		forever = append(forever, r.Forever)
		aliases = append(aliases, StoredID(r.Alias))
		formats = append(formats, r.Format)
		fields = append(fields, r.Fields)
		keys = append(keys, StoredID(r.Key))
		correlations = append(correlations, StoredID(r.CorrelationID))
		before = append(before, r.before)
	}
	return `
		SELECT $1, id, nullif(date, '')::timestamptz, fingerprint, forever, nullif(alias, ''), format, fields,
		       nullif(key, ''), nullif(correlation, ''), now() + before * interval '1 microsecond'
		FROM unnest($2::text[], $3::text[], $4::bigint[], $5::boolean[], $6::text[], $7::text[], $8::bytea[], $9::text[], $10::text[], $11::bigint[])
			AS m (id, date, fingerprint, forever, alias, format, fields, key, correlation, before)`,
		[]any{ids, dates, fingerprints, forever, aliases, formats, fields, keys, correlations, before}
}
