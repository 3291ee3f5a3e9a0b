package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lib/pq"
)

const (
	insertInto = `
		INSERT INTO processed_messages
			(consumer, message_id, occurred_at, fingerprint, forever, alias, format, fields, key, correlation, processed_at)`

	// A marker that is there already is locked. It can be seen before the standby has it, such as after
	// a restart of the primary. Locking it is a write, so the copy's commit waits for the standby too.
	orLock = `
		ON CONFLICT (message_id, consumer) DO UPDATE SET forever = excluded.forever WHERE false`
)

// insertion is what inserting some markers has shown.
//
// The horizon and the events' markers are read by functions that run once the rows are in. Each has a
// snapshot of its own, so it sees what was committed while the insert waited, and costs no round trip.
type insertion struct {
	all      bool           // None had a marker.
	added    pq.StringArray // Otherwise these are the ids that had none.
	horizon  sql.NullTime   // unless they are all kept for ever
	ofEvents pq.StringArray // the ids of the markers that may be of their [Event]s, with or without their own
}

// insert has a form for each case. Arrays are the quickest for many markers, but their statement is planned anew each time,
// and Citus opens a connection to each shard for it. The form for one marker does not run on Citus at all, so it needs sharded to say no.
func insert(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker, sharded func() bool) (insertion, error) {
	rows := rowsOf(markers)
	isKnown := sharded != nil
	onSeveral := isKnown && sharded()
	switch one := len(markers) == 1; {
	case one && isKnown && !onSeveral:
		return insertOne(ctx, tx, consumer, markers, rows[0])
	case one || onSeveral:
		return insertMany(ctx, tx, consumer, markers, rows, fromValues(consumer, rows))
	default:
		return insertMany(ctx, tx, consumer, markers, rows, fromArrays(consumer, rows))
	}
}

func insertOne(ctx context.Context, tx *sql.Tx, consumer string, one []Marker, r row) (found insertion, err error) {
	const (
		withoutEvent = ` VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, now())` + orLock + `
			RETURNING CASE WHEN NOT forever THEN millrace_prune_horizon(consumer) END, `
		withEvent = withoutEvent + `millrace_has_other_marker(consumer, message_id, $11, $12)`
	)
	statement := insertInto + withoutEvent + `false`
	args := append([]any{consumer}, r.values()...)
	ids, locks := eventsOf(consumer, one)
	if len(ids) > 0 {
		statement = insertInto + withEvent
		args = append(args, ids[0], locks[0])
	}

	var hasOther bool
	switch err := tx.QueryRowContext(ctx, statement, args...).Scan(&found.horizon, &hasOther); {
	case errors.Is(err, sql.ErrNoRows):
		hasOther = len(ids) > 0 // It has not been asked.
	case err != nil:
		return found, err
	default:
		found.all = true
	}
	if hasOther {
		err = tx.QueryRowContext(ctx, `SELECT millrace_markers_of_events($1, $2, $3, 0)::text`, consumer, ids, locks).Scan(&found.ofEvents)
	}
	return found, err
}

// insertMany returns lists only in the rare case that they say more than a count does.
func insertMany(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker, rows []row, from source) (found insertion, err error) {
	argument := func(value any) string {
		from.args = append(from.args, value)
		return fmt.Sprint("$", len(from.args))
	}
	all := `count(*) = ` + argument(len(rows))
	ofEvents := `NULL`
	if ids, locks := eventsOf(consumer, markers); len(ids) > 0 {
		// The count also makes this call wait for every row, so all transactions take their locks in one order.
		ofEvents = fmt.Sprintf(`millrace_markers_of_events($1, %s, %s, CASE WHEN %s THEN %s ELSE 0 END)`,
			argument(ids), argument(locks), all, argument(countOwn(rows)))
	}
	err = tx.QueryRowContext(ctx, `
		WITH added AS (`+insertInto+from.text+orLock+` RETURNING message_id, forever)
		SELECT `+all+`, CASE WHEN NOT `+all+` THEN array_agg(message_id)::text END,
		       CASE WHEN NOT bool_and(forever) THEN millrace_prune_horizon($1) END, `+ofEvents+`::text FROM added`,
		from.args...).Scan(&found.all, &found.added, &found.horizon, &found.ofEvents)
	return found, err
}

// countOwn returns how many of the rows a search for their events is sure to find.
func countOwn(rows []row) (n int) {
	for _, r := range rows {
		if r.Event.id != "" && r.Event.id == StoredID(cmp.Or(r.Alias, r.ID)) {
			n++
		}
	}
	return n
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
	slices.SortFunc(rows, func(a, b row) int { return cmp.Or(strings.Compare(a.id, b.id), cmp.Compare(a.before, b.before)) })
	return slices.CompactFunc(rows, func(a, b row) bool { return a.id == b.id })
}

// values returns the columns from message_id to correlation.
func (r row) values() []any {
	date := sql.NullString{String: r.date(), Valid: !r.OccurredAt.IsZero()}
	return []any{r.id, date, r.Fingerprint, r.Forever, StoredID(r.Alias), r.Format, r.Fields, StoredID(r.Key), r.correlation()}
}

// correlation is empty for the first event of a flow, which gives the flow its id and is found by that already.
func (r row) correlation() string {
	if r.CorrelationID == cmp.Or(r.Alias, r.ID) {
		return ""
	}
	return StoredID(r.CorrelationID)
}

// source is the part of an INSERT that gives its rows. Its first argument is the consumer.
type source struct {
	text string
	args []any
}

func fromValues(consumer string, rows []row) source {
	args := []any{consumer}
	values := make([]string, len(rows))
	for i, r := range rows {
		n := len(args)
		values[i] = fmt.Sprintf(`($1, $%d, $%d, $%d, $%d, $%d, $%d, $%d, $%d, $%d, now() + $%d * interval '1 microsecond')`,
			n+1, n+2, n+3, n+4, n+5, n+6, n+7, n+8, n+9, n+10)
		args = append(append(args, r.values()...), r.before)
	}
	return source{" VALUES " + strings.Join(values, ", "), args}
}

func fromArrays(consumer string, rows []row) source {
	n := len(rows)
	var (
		ids, dates, aliases         = make([]string, n), make([]string, n), make([]string, n)
		formats, keys, correlations = make([]string, n), make([]string, n), make([]string, n)
		fingerprints, before        = make([]int64, n), make([]int64, n)
		forever, fields             = make([]bool, n), make([][]byte, n)
	)
	for i, r := range rows {
		ids[i] = r.id
		dates[i] = r.date()
		fingerprints[i] = r.Fingerprint
		forever[i] = r.Forever
		aliases[i] = StoredID(r.Alias)
		formats[i] = r.Format
		fields[i] = r.Fields
		keys[i] = StoredID(r.Key)
		correlations[i] = r.correlation()
		before[i] = r.before
	}
	return source{`
		SELECT $1, id, nullif(date, '')::timestamptz, fingerprint, forever, alias, format, fields,
		       key, correlation, now() + before * interval '1 microsecond'
		FROM unnest($2::text[], $3::text[], $4::bigint[], $5::boolean[], $6::text[], $7::text[], $8::bytea[], $9::text[], $10::text[], $11::bigint[])
			AS m (id, date, fingerprint, forever, alias, format, fields, key, correlation, before)`,
		[]any{consumer, ids, dates, fingerprints, forever, aliases, formats, fields, keys, correlations, before}}
}
