package erase

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/pubsub/event"
)

const erasedHeader = event.Erased + "=true"

// Finding is what one place holds of a text.
type Finding struct {
	Place string `json:"place"`
	Count int64  `json:"count"`

	// Stays says why it cannot be erased, and what to do. Examples then names up to ten of its rows.
	Stays    string   `json:"stays,omitempty"`
	Examples []string `json:"examples,omitempty"`
}

// Add counts a row. Its label is left out if that holds the text too.
func (f *Finding) Add(t Text, label string) {
	f.Count++
	if label != "" && len(f.Examples) < 10 && !slices.Contains(f.Examples, label) && !t.In([]byte(label)) {
		f.Examples = append(f.Examples, label)
	}
}

// Find lists the places in the database that hold the text. With remove, it erases the text from those that allow it.
func Find(ctx context.Context, db *sql.DB, t Text, remove bool) (findings []Finding, err error) {
	for _, p := range places {
		found := Finding{Place: p.name, Stays: p.stays}
		err := p.search(ctx, db, t, func(r row) error {
			found.Add(t, r.label)
			if !remove || p.stays != "" {
				return nil
			}
			return p.erase(ctx, db, r)
		})
		if err != nil {
			return findings, fmt.Errorf("search %s: %w", p.name, err)
		}
		if found.Count > 0 {
			findings = append(findings, found)
		}
	}
	return findings, nil
}

// row is one that holds the text.
type row struct {
	key   []any
	label string
}

// pageSize keeps each statement short, however large its table is.
const pageSize = 5000

func (p place) search(ctx context.Context, db *sql.DB, t Text, each func(row) error) error {
	for after := []any(nil); ; {
		found, last, err := p.page(ctx, db, t, after)
		for _, r := range found {
			if err := each(r); err != nil {
				return err
			}
		}
		if err != nil || last == nil {
			return err
		}
		after = last
	}
}

// page reads the rows after a key. It returns those that hold the text, and the last key, which is nil at the end.
func (p place) page(ctx context.Context, db *sql.DB, t Text, after []any) (found []row, last []any, err error) {
	where := cmp.Or(p.where, "true")
	if after != nil {
		where += " AND " + p.compareKey(">")
	}
	rows, err := db.QueryContext(ctx, fmt.Sprintf(`SELECT %s, concat_ws(E'\n', %s), %s, %s, %s FROM %s WHERE %s ORDER BY %[5]s LIMIT %[8]d`,
		cmp.Or(p.label, "''"), cmp.Or(p.text, "''"), cmp.Or(p.headers, "''"), cmp.Or(p.body, "NULL"), p.key, p.table, where, pageSize), after...)
	if err != nil {
		return nil, nil, err
	}
	defer rows.Close()
	for rows.Next() {
		r := row{key: make([]any, p.keyColumns())}
		var text, headers, body []byte
		columns := []any{&r.label, &text, &headers, &body}
		for i := range r.key {
			columns = append(columns, &r.key[i])
		}
		if err := rows.Scan(columns...); err != nil {
			return nil, nil, err
		}
		if t.In(text) || len(headers)+len(body) > 0 && t.InMessage(ctx, event.Unpack(string(headers), body)) {
			found = append(found, r)
		}
		last = r.key
	}
	return found, last, rows.Err()
}

func (p place) erase(ctx context.Context, db *sql.DB, r row) error {
	statement := "UPDATE " + p.table + " SET " + p.set
	if p.delete {
		statement = "DELETE FROM " + p.table
	}
	_, err := db.ExecContext(ctx, statement+" WHERE "+p.compareKey("="), r.key...)
	return err
}

func (p place) keyColumns() int { return 1 + strings.Count(p.key, ",") }

func (p place) compareKey(operator string) string {
	return fmt.Sprintf("(%s) %s (%s)", p.key, operator, strings.Join([]string{"$1", "$2"}[:p.keyColumns()], ", "))
}
