package ledger_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"example.com/millrace/handlers"
)

// work is one thing that a service does for an event, such as paying it. It must be done once, whichever
// consumer a build has put it in. Its name stays with it through every edit, and the ledger never sees it.
type work struct {
	name  string
	types []string // the present name first
	key   string   // one of businessKeys, or empty to go by the event id
	wide  bool     // It reads one more field.
}

type consumerModel struct {
	name, renamedFrom, topic string
	works                    []work
}

func (c consumerModel) firstName() string {
	if c.renamedFrom != "" {
		return c.renamedFrom
	}
	return c.name
}

type buildModel struct {
	service   string
	consumers []consumerModel
}

func (b buildModel) clone() buildModel {
	b.consumers = slices.Clone(b.consumers)
	for i := range b.consumers {
		b.consumers[i].works = slices.Clone(b.consumers[i].works)
	}
	return b
}

type narrow struct {
	Order string `json:"order"`
	Email string `json:"email"`
}

func (narrow) Validate() error  { return nil }
func (e narrow) fields() narrow { return e }

type wide struct {
	narrow
	Amount int `json:"amount"`
}

type modelEvent interface {
	handlers.Event
	fields() narrow
}

// The ledger cannot tell the last two from the one before them.
var businessKeys = map[string]func(narrow) string{
	"order":           func(e narrow) string { return e.Order },
	"email":           func(e narrow) string { return e.Email },
	"lower-case":      func(e narrow) string { return strings.ToLower(e.Email) },
	"without the tag": func(e narrow) string { return strings.Replace(e.Email, "+tag", "", 1) },
}

func member[E modelEvent](w work) handlers.Member {
	options := []handlers.Option[E]{handlers.Types[E](w.types...)}
	if w.key != "" {
		options = append(options, handlers.KeyedBy(func(e E) string { return businessKeys[w.key](e.fields()) }))
	}
	return handlers.On(func(ctx context.Context, tx *handlers.Tx, _ E) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO done VALUES ($1, $2)`, w.name, handlers.MetaOf(ctx).ID)
		return err
	}, options...)
}

func (b buildModel) module() handlers.Module {
	m := handlers.Module{Name: "model"}
	for _, c := range b.consumers {
		var members []handlers.Member
		for _, w := range c.works {
			if w.wide {
				members = append(members, member[wide](w))
			} else {
				members = append(members, member[narrow](w))
			}
		}
		options := handlers.Options{RenamedFrom: c.renamedFrom, IgnoreOthers: true}
		m.Consumers = append(m.Consumers, handlers.Group(c.name, c.topic, members...).With(options))
	}
	return m
}

// editor makes the edits of docs/changes.md, both those that are allowed and those that are refused.
type editor struct {
	*rand.Rand
	names int
}

func (e *editor) newName(kind string) string {
	e.names++
	return fmt.Sprint(kind, e.names)
}

func (e *editor) key() string {
	keys := append(slices.Sorted(maps.Keys(businessKeys)), "", "")
	return keys[e.IntN(len(keys))]
}

func (e *editor) newWork(types ...string) work {
	return work{name: e.newName("work"), types: types, key: e.key()}
}

// edit changes one thing, and says what.
func (e *editor) edit(b *buildModel) string {
	at := e.IntN(len(b.consumers))
	c := &b.consumers[at]
	w := &c.works[e.IntN(len(c.works))]
	chosen := *w
	takeOut := func() {
		c.works = slices.DeleteFunc(c.works, func(other work) bool { return other.name == chosen.name })
	}
	addConsumer := func(topic string, w work) {
		b.consumers = append(b.consumers, consumerModel{name: e.newName("consumer"), topic: topic, works: []work{w}})
	}
	edits := map[string]func(){
		"add or remove a field":        func() { w.wide = !w.wide },
		"add a type":                   func() { c.works = append(c.works, e.newWork(e.newName("Type"))) },
		"rename a type":                func() { w.types = slices.Insert(slices.Clone(w.types), 0, e.newName("Type")) },
		"drop a type's former names":   func() { w.types = w.types[:1] },
		"respell a type":               func() { w.types = append([]string{strings.ToUpper(w.types[0])}, w.types[1:]...) },
		"remove a type":                takeOut,
		"add a consumer":               func() { addConsumer(c.topic, e.newWork(w.types...)) },
		"add a topic":                  func() { addConsumer(e.newName("topic"), e.newWork(e.newName("Type"))) },
		"rename a consumer":            func() { c.renamedFrom, c.name = c.firstName(), e.newName("consumer") },
		"rename it with no option":     func() { c.renamedFrom, c.name = "", e.newName("consumer") },
		"remove a consumer":            func() { c.works = nil },
		"rename the service":           func() { b.service = e.newName("service") },
		"change KeyedBy":               func() { w.key = e.key() },
		"give a consumer a new topic":  func() { c.topic = e.newName("topic") },
		"move a type to a new one":     func() { takeOut(); addConsumer(c.topic, chosen) },
		"move a type to its neighbour": func() { takeOut(); b.give((at+1)%len(b.consumers), chosen) },
	}
	name := slices.Sorted(maps.Keys(edits))[e.IntN(len(edits))]
	edits[name]()
	b.consumers = slices.DeleteFunc(b.consumers, func(c consumerModel) bool { return len(c.works) == 0 })
	return name
}

func (b *buildModel) give(consumer int, w work) {
	b.consumers[consumer].works = append(b.consumers[consumer].works, w)
}

// bringBack puts the work of an earlier build into a new consumer, as a team does that has rolled a feature back and tries again.
func (e *editor) bringBack(b *buildModel, earlier buildModel) string {
	old := earlier.consumers[e.IntN(len(earlier.consumers))]
	w := old.works[e.IntN(len(old.works))]
	for _, c := range b.consumers {
		if slices.ContainsFunc(c.works, func(other work) bool { return other.name == w.name }) {
			return "nothing"
		}
	}
	w.key = e.key()
	if i := slices.IndexFunc(b.consumers, func(c consumerModel) bool { return c.firstName() == old.firstName() }); i >= 0 && e.IntN(2) == 0 {
		b.give(i, w)
		return "bring a type back"
	}
	b.consumers = append(b.consumers, consumerModel{name: e.newName("consumer"), topic: old.topic, works: []work{w}})
	return "bring a type back in a new consumer"
}
