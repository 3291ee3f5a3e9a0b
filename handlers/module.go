// Package handlers is what a service is written against. A handler gets a typed
// event and a transaction; it never commits, acks or deduplicates.
//
// Write a function, wrap it with [Plain], [Batch], [External], [Call], [Group] or [Cron],
// and list it in a [Module]. Give the modules to app.Run or service.New, and test them with handlertest.New.
package handlers

import (
	"context"
	"database/sql"
	"io/fs"

	"example.com/millrace/pubsub/event"
)

// Module is one area of the service, or an extra that plugs into it. Only its name is required.
type Module struct {
	// Name keeps its migrations apart from other modules'.
	Name string

	// Migrations holds goose files in a folder named migrations.
	Migrations fs.FS

	Consumers []Consumer
	Routes    []Route

	// Emits declares what the module's handlers and routes send. Once it has anything, any other emit or timer fails.
	// The service's own consumers ack a declared type that they do not handle.
	Emits []Emission

	// TopicFormats names the format of each topic that this module reads or writes, and that
	// does not have the default one, such as {"users": "cloudevents"}. TOPIC_FORMATS goes over it.
	TopicFormats map[string]string

	// Formats are formats of your own, which TopicFormats and TOPIC_FORMATS can then name.
	Formats []event.Format

	// Distributed names the tables that the distribute command spreads over the workers of Citus, in this order.
	// The others stay on the coordinator. Without Citus it does nothing.
	Distributed []Table

	// Background runs on every replica, from when the tables are up to date until ctx ends.
	// If it fails or panics, that is logged and it is started again. db has two connections.
	Background func(ctx context.Context, db *sql.DB) error

	// Ready is asked by /readyz, which answers 503 while it fails. ctx ends after at most two seconds.
	Ready func(context.Context) error

	// Check is asked by the check command, and its error is also logged at each start of app.Run. It must change nothing.
	// It may run before the module's tables exist. Give several faults with errors.Join.
	Check func(ctx context.Context, db *sql.DB) error

	// Commands are added to the command line of app.Run, and Pages to the console.
	Commands []Command
	Pages    []Page

	Hooks Hooks

	// These are set while the module waits for its settings.
	settings any // a pointer to the module's own struct
	build    func() (Module, error)
}

// Table is a table to spread by one of its columns, which each of its unique keys must include.
// Without a column, every node gets a copy of it.
type Table struct{ Name, By string }

// WithSettings returns a module that has settings of its own. Each field of S becomes a flag,
// and its tags are those of github.com/alecthomas/kong, such as env, default and help.
// build gets the values. Its error stops the service, so it should name the setting.
func WithSettings[S any](name string, build func(S) (Module, error)) Module {
	values := new(S)
	return Module{Name: name, settings: values, build: func() (Module, error) { return build(*values) }}
}

// Settings returns the struct that a module of [WithSettings] has its settings read into, and the
// function that then builds it. Both are nil for any other module. app.Run and the test kit call it.
func (m Module) Settings() (values any, build func() (Module, error)) { return m.settings, m.build }
