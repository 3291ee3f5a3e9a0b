package ledger_test

import (
	"database/sql"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/internal/store/ledger/retire"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// Each build that the ledger accepts runs on the real consumers and markers, and gets every event that was ever sent.
func TestNoSequenceOfBuildsThatIsAcceptedAppliesAnEventTwice(t *testing.T) {
	t.Parallel()
	_, db := testenv.Database(t, modules.Schemas()...)
	testenv.Exec(t, db, `CREATE TABLE done (work text, event text)`)
	var accepted, refused, rollbacks int
	for seed := range testenv.Long[uint64](20, 300) {
		testenv.Exec(t, db, `TRUNCATE done, millrace_consumer_versions, processed_messages, millrace_waiting_keys, millrace_waiting_messages, millrace_dead_letters`)
		d := &deploys{t: t, db: db, editor: editor{Rand: rand.New(rand.NewPCG(seed, 0))}, owners: map[string]string{}}
		d.story = []string{fmt.Sprint("seed ", seed)}
		current := buildModel{"service", []consumerModel{{name: "first", topic: "topic", works: []work{d.newWork("Paid"), d.newWork("Refunded")}}}}
		require.NoError(t, d.deploy(current))
		for range 12 {
			if d.IntN(4) == 0 {
				current = d.builds[d.IntN(len(d.builds))]
				d.story = append(d.story, "roll back")
				require.NoError(t, d.deploy(current), "a rollback was refused: %s", d)
				rollbacks++
			} else if next := d.change(current); d.deploy(next) == nil {
				current = next
				accepted++
			} else {
				refused++
			}
		}
	}
	t.Logf("%d builds were accepted, %d refused, and %d were rollbacks", accepted, refused, rollbacks)
	assert.Greater(t, accepted, refused/2, "a ledger that refuses everything would pass too")
	assert.Positive(t, refused)
}

// deploys is the life of one service.
type deploys struct {
	editor
	t      *testing.T
	db     *sql.DB
	builds []buildModel // those that were accepted
	events []sentEvent
	owners map[string]string // the work that each consumer has done for each type
	story  []string

	renamed []string // the events that have been sent under two names
}

type sentEvent struct{ id, topic, eventType string }

func (d *deploys) String() string { return strings.Join(d.story, "\n") }

// change returns a build with up to three edits.
func (d *deploys) change(current buildModel) buildModel {
	for {
		next := current.clone()
		var made []string
		for n := 1 + d.IntN(3); n > 0 && len(next.consumers) > 0; n-- {
			if d.IntN(6) == 0 {
				made = append(made, d.bringBack(&next, d.builds[d.IntN(len(d.builds))]))
			} else {
				made = append(made, d.edit(&next))
			}
		}
		if len(next.consumers) > 0 && noteOwners(maps.Clone(d.owners), next) {
			d.story = append(d.story, strings.Join(made, ", "))
			return next
		}
	}
}

// noteOwners reports false for a build in which a consumer does other work for a type than it did. No name shows that.
func noteOwners(owners map[string]string, b buildModel) bool {
	for _, c := range b.consumers {
		for _, w := range c.works {
			for _, eventType := range w.types {
				place := c.firstName() + " " + strings.ToLower(eventType)
				if owner, had := owners[place]; had && owner != w.name {
					return false
				}
				owners[place] = w.name
			}
		}
	}
	return true
}

// deploy returns the ledger's refusal, or runs the build and audits what it has done.
func (d *deploys) deploy(b buildModel) error {
	t, ctx := d.t, d.t.Context()
	consumers, err := modules.Consumers(b.module())
	require.NoError(t, err, "%s", d)
	l := ledger.New(postgres.New(d.db), b.service, consumers, nil)
	checked := l.Check(ctx, d.db)
	err = l.Enter(ctx)
	require.Equal(t, checked, err, "check gave another verdict: %s", d)
	d.story = append(d.story, fmt.Sprintf("  %v, accepted: %t", b, err == nil))
	if err != nil {
		require.ErrorContains(t, err, "this build may not start")
		return err
	}
	d.builds = append(d.builds, b)
	noteOwners(d.owners, b)

	d.send(b)
	runtime := &consume.Runtime{DB: postgres.New(d.db), Service: b.service, Consumers: consumers, Ledger: l, Log: slog.New(slog.DiscardHandler)}
	for _, spec := range consumers {
		c := runtime.Start(spec)
		require.NoError(t, c.WakeDue(ctx))
		require.NoError(t, c.Run(ctx, d.messages(spec.Topic)...))
		c.Stop()
	}
	d.audit(b)

	gone, err := retire.Gone(ctx, postgres.New(d.db), l)
	require.NoError(t, err)
	if len(gone) > 0 && d.IntN(2) == 0 {
		d.story = append(d.story, "retire "+gone[0].Consumer)
		require.NoError(t, retire.Consumer(ctx, postgres.New(d.db), l, gone[0].Consumer))
	}
	return nil
}

// send adds an event for each handler. A producer may also send an earlier event again under its type's new name.
func (d *deploys) send(b buildModel) {
	for _, c := range b.consumers {
		for _, w := range c.works {
			for i, e := range d.events {
				if e.topic == c.topic && slices.Contains(w.types, e.eventType) && d.IntN(2) == 0 {
					d.events[i].eventType = w.types[0]
					if e.eventType != w.types[0] {
						d.renamed = append(d.renamed, e.id)
					}
				}
			}
			d.events = append(d.events, sentEvent{d.newName("event"), c.topic, w.types[0]})
		}
	}
}

func (d *deploys) messages(topic string) (msgs []*message.Message) {
	for _, e := range d.events {
		if e.topic == topic {
			msg := message.NewMessage("", fmt.Appendf(nil,
				`{"eventId":%q,"type":%q,"order":"order of %[1]s","email":"Buyer.%[1]s+tag@example.com","amount":5}`, e.id, e.eventType))
			msg.Metadata[event.Key] = e.id
			msgs = append(msgs, msg)
		}
	}
	return msgs
}

func (d *deploys) audit(b buildModel) {
	t := d.t
	twice := testenv.Value[string](t, d.db, `
		SELECT coalesce(string_agg(work || ' for ' || event, ', '), '') FROM (SELECT * FROM done GROUP BY 1, 2 HAVING count(*) > 1) twice`)
	require.Empty(t, twice, "work was done twice: %s", d)
	// A handler that had two names from its start cannot know that they are one type, and parks a copy under the other.
	require.Empty(t, testenv.Value[string](t, d.db, `
		SELECT coalesce(min(message_id || ': ' || reason), '') FROM millrace_dead_letters WHERE message_id <> ALL($1)`,
		append(pq.StringArray{}, d.renamed...)), "%s", d)
	done := testenv.Value[string](t, d.db, `SELECT string_agg('(' || work || ' ' || event || ')', '') FROM done`)
	for _, c := range b.consumers {
		for _, w := range c.works {
			for _, e := range d.events {
				if e.topic == c.topic && slices.Contains(w.types, e.eventType) {
					require.Contains(t, done, "("+w.name+" "+e.id+")", "work was left undone: %s", d)
				}
			}
		}
	}
}
