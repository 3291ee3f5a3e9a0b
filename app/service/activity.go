package service

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/timers"
)

// A replica saves up to maxTypes of a consumer's ignored types and maxNotes notes each second. The latest keptNotes stay.
const (
	maxTypes  = 20
	maxNotes  = 200
	keptNotes = 20_000
)

// fired is the outcome of a timer. Its note has the topic in place of a consumer.
const fired scheduler.Outcome = "fired"

// activity gathers what the replica does, and saves it each second for an operator's status and lookups.
type activity struct {
	mu     sync.Mutex
	counts []activityRow // one for each consumer and outcome
	notes  []activityRow // of messages that leave no other row
}

// activityRow is a count or a note. A note's Count is 0.
type activityRow struct {
	Consumer string            `json:"consumer"`
	Outcome  scheduler.Outcome `json:"outcome"`
	Count    int64             `json:"count"`
	Types    []string          `json:"types"`
	Detail   string            `json:"detail"`
	EventID  string            `json:"event_id"`
	Names    []string          `json:"names"`
}

// add counts messages that have ended as r says.
func (a *activity) add(r consume.Report, messages int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.IndexFunc(a.counts, func(row activityRow) bool { return row.Consumer == r.Consumer && row.Outcome == r.Outcome })
	if i < 0 {
		i = len(a.counts)
		a.counts = append(a.counts, activityRow{Consumer: r.Consumer, Outcome: r.Outcome})
	}
	row := &a.counts[i]
	row.Count += messages
	if r.Detail == "" {
		return
	}
	if r.Outcome == scheduler.Ignored && len(row.Types) < maxTypes && !slices.Contains(row.Types, r.Detail) {
		row.Types = append(row.Types, r.Detail)
	}
	a.note(r)
}

func (a *activity) addFired(due []timers.Fired) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, t := range due[:min(len(due), maxNotes)] {
		a.note(consume.Report{Consumer: t.Topic, Outcome: fired, Detail: t.Name, EventID: t.EventID(), Names: []string{t.Name}})
	}
}

// note keeps what a lookup should know of a message. The caller holds mu.
func (a *activity) note(r consume.Report) {
	if len(a.notes) == maxNotes {
		return
	}
	row := activityRow{Consumer: r.Consumer, Outcome: r.Outcome, Detail: printable.Line(r.Detail), EventID: idempotency.StoredID(r.EventID)}
	for _, name := range r.Names {
		row.Names = append(row.Names, idempotency.StoredID(name))
	}
	a.notes = append(a.notes, row)
}

// keepSaving saves each second, and once more when ctx ends.
func (a *activity) keepSaving(ctx context.Context, db *postgres.DB) {
	for more := true; more; {
		more = pause.For(ctx, time.Second)
		a.save(ctx, db)
	}
}

func (a *activity) save(ctx context.Context, db *postgres.DB) {
	a.mu.Lock()
	rows, hasNotes := slices.Concat(a.counts, a.notes), len(a.notes) > 0
	a.counts, a.notes = nil, nil
	a.mu.Unlock()
	if len(rows) == 0 {
		return
	}
	encoded, _ := json.Marshal(rows) // They hold only text and numbers.
	writeReport(ctx, db, `
		WITH old_counts AS (DELETE FROM millrace_consumer_activity WHERE count > 0 AND at < now() - interval '1 hour'),
		old_notes AS (
			DELETE FROM millrace_consumer_activity WHERE $2 AND count = 0 AND id BETWEEN 1 AND (
				SELECT id FROM millrace_consumer_activity WHERE count = 0 ORDER BY id DESC OFFSET $3 LIMIT 1))
		INSERT INTO millrace_consumer_activity (consumer, outcome, count, types, detail, event_id, names)
		SELECT * FROM jsonb_to_recordset($1)
			AS (consumer text, outcome text, count bigint, types text[], detail text, event_id text, names text[])`,
		string(encoded), hasNotes, keptNotes)
}
