package erase

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lib/pq"

	"example.com/millrace/app/erase/internal/match"
	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

// Search is what [Eraser.Search] has found. [Eraser.Erase] removes exactly that.
type Search struct {
	svc     operate.Service
	request Request
	text    match.Text

	findings []Finding
	rows     []row  // to erase
	marks    []mark // to store
}

// row is one that holds the text.
type row struct {
	place *place
	key   []any
}

// searchDatabase searches every place in the database.
// Unstarted are the topics on sql:// that have a consumer which has read nothing, and so may have no offset.
func (s *Search) searchDatabase(ctx context.Context, unstarted []string) error {
	prefixed := pq.StringArray{}
	for _, topic := range unstarted {
		prefixed = append(prefixed, manage.Of(s.svc.Brokers[0]).Prefix()+topic)
	}
	array, _ := prefixed.Value() // Strings always have that form.
	names := strings.NewReplacer("$unstarted", pq.QuoteLiteral(array.(string)), "$prefix", pq.QuoteLiteral(manage.Of(s.svc.Brokers[0]).Prefix()))
	formats := map[string]event.Format{}
	maps.Copy(formats, s.svc.Runtime.Formats)
	for _, c := range s.svc.Consumers {
		formats["consumer "+c.Name] = s.svc.Runtime.Formats[c.Topic]
	}

	for _, p := range places {
		p.where, p.source = names.Replace(p.where), names.Replace(p.source)
		if p.unread && s.request.AlsoUnread {
			p.stays = ""
		}
		if err := s.search(ctx, &p, formats); err != nil {
			return fmt.Errorf("search %s: %w", p.name, err)
		}
	}
	return nil
}

func (s *Search) search(ctx context.Context, p *place, formats map[string]event.Format) error {
	if p.optional {
		if exists, err := s.svc.HasTable(ctx, p.table); err != nil || !exists {
			return err
		}
	}
	for after := []any(nil); ; {
		page, err := p.page(ctx, s.svc.DB, after)
		if err != nil || len(page) == 0 {
			return err
		}
		for _, c := range page {
			found := s.text.In(c.text).Or(s.text.InMessage(ctx, formats[c.source], event.Unpack(c.headers, c.body)))
			if s.count(p.name, p.stays, c.label, found) == match.Whole && p.stays == "" {
				s.rows = append(s.rows, row{p, c.key})
			}
			after = c.key
		}
	}
}

// These keep each statement short and each page small, however large a table or its bodies are.
const (
	pageSize  = 1000
	pageBytes = 64 << 20
)

// content is what is read of a row.
type content struct {
	key                    []any
	label, source, headers string
	text, body             []byte
}

// page reads the rows after a key, or the first rows for nil.
func (p place) page(ctx context.Context, db *postgres.DB, after []any) (page []content, err error) {
	err = db.Read(ctx, func(ctx context.Context, db postgres.SQL) (err error) {
		page, err = p.readPage(ctx, db, after)
		return err
	})
	return page, err
}

func (p place) readPage(ctx context.Context, db postgres.SQL, after []any) (page []content, err error) {
	where := cmp.Or(p.where, "true")
	if after != nil {
		where += " AND " + p.compareKey(">")
	}
	rows, err := db.QueryContext(ctx, fmt.Sprintf(
		`SELECT %s, %s, concat_ws(E'\n', %s), %s, %s, %s FROM %s WHERE %s ORDER BY %[6]s LIMIT %[9]d`,
		cmp.Or(p.label, "''"), cmp.Or(p.source, "''"), cmp.Or(p.text, "''"), cmp.Or(p.headers, "''"), cmp.Or(p.body, "NULL"),
		p.key, p.table, where, pageSize), after...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for size := 0; size < pageBytes && rows.Next(); {
		c := content{key: make([]any, p.keyColumns())}
		columns := []any{&c.label, &c.source, &c.text, &c.headers, &c.body}
		for i := range c.key {
			columns = append(columns, &c.key[i])
		}
		if err := rows.Scan(columns...); err != nil {
			return nil, err
		}
		page = append(page, c)
		size += len(c.text) + len(c.headers) + len(c.body)
	}
	return page, rows.Err()
}

// erase removes what the search has found, and marks the records that a broker keeps.
// After an error it can be searched for and erased again.
func (s *Search) erase(ctx context.Context) error {
	for _, m := range s.marks {
		if err := m.store(ctx, s.svc.DB); err != nil {
			return fmt.Errorf("mark a record of %s as erased: %w", m.topic, err)
		}
	}
	for _, r := range s.rows {
		statement := "UPDATE " + r.place.table + " SET " + r.place.set
		if r.place.delete {
			statement = "DELETE FROM " + r.place.table
		}
		if _, err := s.svc.DB.ExecContext(ctx, statement+" WHERE "+r.place.compareKey("="), r.key...); err != nil {
			return fmt.Errorf("erase from %s: %w; run erase again, for what is left", r.place.name, err)
		}
	}
	return nil
}

// ChangesHistory reports whether a rebuild will lack messages after Erase.
func (s *Search) ChangesHistory() bool {
	return len(s.marks) > 0 || slices.ContainsFunc(s.rows, func(r row) bool { return r.place.table == "millrace_broker_messages" })
}

func (p place) keyColumns() int { return 1 + strings.Count(p.key, ",") }

func (p place) compareKey(operator string) string {
	return fmt.Sprintf("(%s) %s (%s)", p.key, operator, strings.Join([]string{"$1", "$2"}[:p.keyColumns()], ", "))
}
