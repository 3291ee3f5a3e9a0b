// Package handlers is what a handler is written against. A handler gets a typed
// event and a transaction; it never commits, acks or deduplicates.
//
// Write a function, wrap it with [Plain], [Batch] or [External], and list it in
// a [Module]. [Runtime] is the other side, which runs them.
package handlers

import (
	"fmt"
	"io/fs"
	"regexp"
	"strings"
	"unicode/utf8"

	"example.com/millrace/idempotency"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub/deadletter"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
	"example.com/millrace/pubsub/sqlbroker"
)

// Event is a struct that travels as flat JSON. Its Go name is its "type" on
// the wire, so renaming it changes the format. One that is not valid is parked
// when it arrives, and refused when it is emitted.
type Event interface {
	Validate() error
}

// Module is one area of the service.
type Module struct {
	// Name keeps its migrations apart from other modules'.
	Name string
	// Migrations holds goose files in a folder named migrations. Optional.
	Migrations fs.FS
	Consumers  []Consumer
	Routes     []Route
}

// Schemas lists the tables that the runtime and the modules need, in order.
func Schemas(modules ...Module) []postgres.Schema {
	schemas := []postgres.Schema{{Name: "idempotency", Files: idempotency.Migrations}, outbox.Schema, deadletter.Schema, sqlbroker.Schema}
	for _, m := range modules {
		if m.Migrations != nil {
			schemas = append(schemas, postgres.Schema{Name: "module_" + m.Name, Files: m.Migrations})
		}
	}
	return schemas
}

var moduleName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

// Consumers lists the modules' consumers, or says what is wrong with them.
func Consumers(modules ...Module) (consumers []Consumer, err error) {
	modulesSeen, owners := map[string]bool{}, map[string]string{}
	for _, m := range modules {
		if !moduleName.MatchString(m.Name) {
			return nil, fmt.Errorf("module %q: name it with up to 40 lower-case letters, digits and underscores", m.Name)
		}
		if modulesSeen[m.Name] {
			return nil, fmt.Errorf("module %q is registered twice", m.Name)
		}
		modulesSeen[m.Name] = true
		for _, c := range m.Consumers {
			if owner, taken := owners[c.Name]; taken {
				return nil, fmt.Errorf("consumer %q is registered twice, in modules %s and %s: each needs a name of its own, or they would skip each other's messages", c.Name, owner, m.Name)
			}
			if err := c.check(); err != nil {
				return nil, fmt.Errorf("consumer %q in module %s: %w", c.Name, m.Name, err)
			}
			owners[c.Name] = m.Name
			consumers = append(consumers, c)
		}
	}
	return consumers, nil
}

// CheckID is for Validate methods. It refuses a value that could not serve as
// both a text primary key and an ordering key.
func CheckID(field, value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return fmt.Errorf("%q is missing", field)
	case len(value) > event.MaxKey:
		return fmt.Errorf("%q is longer than %d bytes", field, event.MaxKey)
	case strings.ContainsRune(value, 0) || strings.ContainsRune(value, utf8.RuneError):
		return fmt.Errorf("%q holds a NUL or is not valid Unicode", field)
	}
	return nil
}
