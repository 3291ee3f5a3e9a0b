package consume_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func keyedBy(key func(string) string) handlers.Option[Noted] {
	return handlers.KeyedBy(func(e Noted) string { return key(e.Text) })
}

func TestAnEventThatComesAgainIsADuplicateWhateverKeyedByHasBecome(t *testing.T) {
	for _, shared := range []bool{false, true} {
		t.Run(fmt.Sprint("SharedTx ", shared), func(t *testing.T) {
			b := newBench(t)
			options := handlers.Options{SharedTx: shared}
			events := []string{noted("1", "Ann"), noted("2", "ANN"), noted("3", "bob"), noted("Cy", "Cy")}
			b.deliver(b.start(handlers.Plain("notes.add", "notes", note, keyedBy(strings.Clone)).With(options)), events...)

			changed := b.start(handlers.Plain("notes.add", "notes", note, keyedBy(strings.ToLower)).With(options))
			b.deliver(changed, events...)
			b.deliver(changed, noted("4", "Ann"), noted("1", "Dee")) // A retry under a new id, and another event under an old one.
			assert.ElementsMatch(t, []string{"Ann", "ANN", "bob", "Cy", "Dee"}, strings.Fields(b.notes()))
			assert.Empty(t, b.letters())
		})
	}
}

func TestCopiesThatRaceUnderTwoKeyedByFunctionsHaveOneWinner(t *testing.T) {
	for name, c := range map[string]struct {
		firstInCompany, secondInCompany bool
		want                            string
	}{
		"both alone":            {false, false, "Ann"},
		"the first in company":  {true, false, "Ann Bob"},
		"the second in company": {false, true, "Ann Bob"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			begun, finish := make(chan struct{}), make(chan struct{})
			begin := sync.OnceFunc(func() { close(begun) })
			slow := func(ctx context.Context, tx *handlers.Tx, e Noted) error {
				begin()
				<-finish
				return note(ctx, tx, e)
			}
			b.Gather = 2
			consumer := testenv.Name()
			var copies sync.WaitGroup
			deliver := func(handle func(context.Context, *handlers.Tx, Noted) error, key func(string) string, inCompany bool) {
				events := []*message.Message{message.NewMessage("", []byte(noted("1", "Ann")))}
				if inCompany {
					events = append(events, message.NewMessage("", []byte(noted("2", "Bob"))))
				}
				running := b.start(handlers.Plain(consumer, "notes", handle, keyedBy(key)).With(handlers.Options{SharedTx: true}))
				copies.Go(func() { assert.NoError(t, running.Run(t.Context(), events...)) })
			}
			deliver(slow, strings.Clone, c.firstInCompany)
			testenv.Receive(t, begun)
			deliver(note, strings.ToLower, c.secondInCompany)
			testenv.AwaitValue(t, b.DB, true, `
				SELECT EXISTS (TABLE notes) OR EXISTS (
					SELECT FROM pg_locks waiting JOIN pg_locks held USING (pid) JOIN pg_class ON oid = held.relation
					WHERE NOT waiting.granted AND relnamespace = current_schema()::regnamespace)`)
			close(finish)
			copies.Wait()
			assert.Equal(t, c.want, b.notes())
		})
	}
}

type (
	block struct{ A, B, C, D, E, F, G, H int }

	// Invoiced has more than 64 fields before Total.
	Invoiced struct {
		A, B, C, D, E, F, G, H, I block
		Discount                  *int
		Due                       day
		Note                      any
		Total                     int
	}

	// invoicedLater is Invoiced after a deploy.
	invoicedLater struct {
		Invoiced
		Currency string
	}

	// day has no exported field, and no method that writes it.
	day time.Time
)

func (Invoiced) Validate() error        { return nil }
func (invoicedLater) EventType() string { return "Invoiced" }

func (d *day) UnmarshalJSON(data []byte) error {
	var text string
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	parsed, err := time.Parse(time.DateOnly, text)
	*d = day(parsed)
	return err
}

func invoice[E handlers.Event](ctx context.Context, tx *handlers.Tx, _ E) error {
	return note(ctx, tx, Noted{"invoiced"})
}

func TestAnyOtherContentUnderAKnownIDIsAConflict(t *testing.T) {
	const first = `{"eventId":"1","type":"Invoiced","total":100,"discount":null,"due":"2026-01-02","note":null,"currency":"EUR"`
	for name, second := range map[string]handlers.Consumer{
		"in one build":    handlers.Plain("invoices", "invoices", invoice[Invoiced]),
		"across a deploy": handlers.Plain("invoices", "invoices", invoice[invoicedLater]),
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			b.deliver(b.start(handlers.Plain("invoices", "invoices", invoice[Invoiced])), first+`}`)
			c := b.start(second)
			b.deliver(c, first+`, "unread": 1}`)
			assert.Empty(t, b.letters())
			for _, change := range []string{`"total":999`, `"discount":0`, `"due":"2026-03-04"`, `"note":""`} {
				before := len(b.letters())
				b.deliver(c, first+","+change+`}`)
				assert.Len(t, b.letters(), before+1, change)
			}
			assert.Equal(t, "invoiced", b.notes())
		})
	}
}
