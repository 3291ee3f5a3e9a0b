package modules_test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
)

type Noted struct{}

func (Noted) Validate() error { return nil }

func note(context.Context, *handlers.Tx, Noted) error { return nil }

func TestRegistrationMistakesAreNamed(t *testing.T) {
	module := func(name string, consumers ...handlers.Consumer) handlers.Module {
		return handlers.Module{Name: name, Consumers: consumers}
	}
	good := handlers.Plain("add", "notes", note)
	for cause, owned := range map[string][]handlers.Module{
		`consumer "add" is registered twice, in modules a and b`: {module("a", good), module("b", good)},
		`module "a" is registered twice`:                         {module("a"), module("a")},
		`module "My Notes": name it with`:                        {module("My Notes")},
		`"add note" is not a valid name`:                         {module("a", handlers.Plain("add note", "notes", note))},
		`its topic "a\nb" is not a valid name`:                   {module("a", handlers.Plain("add", "a\nb", note))},
		`use up to 100 letters`:                                  {module("a", handlers.Plain(strings.Repeat("x", 101), "notes", note))},
		`make it with Plain, Batch or External`:                  {module("a", handlers.Consumer{Name: "add", Topic: "notes"})},
		`two of its handlers take the type "Noted"`:              {module("a", handlers.Group("add", "notes", handlers.On(note), handlers.On(note)))},
		`must not be negative`:                                   {module("a", good.With(handlers.Options{Concurrency: -1}))},
		`its Rate needs a Name`:                                  {module("a", good.With(handlers.Options{Rate: handlers.Rate{PerSecond: 1}}))},
		`a PerSecond from one an hour`:                           {module("a", good.With(handlers.Options{Rate: handlers.Rate{Name: "bank"}}))},
		`the rate bank is 1 a second in the consumer "add" and 2 in "other"`: {module("a",
			good.With(handlers.Options{Rate: handlers.Rate{Name: "bank", PerSecond: 1}}),
			handlers.Plain("other", "notes", note).With(handlers.Options{Rate: handlers.Rate{Name: "bank", PerSecond: 2}}))},
		`must be a struct`: {module("a", handlers.Plain("add", "notes", func(context.Context, *handlers.Tx, *Noted) error { return nil }))},
	} {
		_, err := modules.Consumers(owned...)
		assert.ErrorContains(t, err, cause)
	}
}
