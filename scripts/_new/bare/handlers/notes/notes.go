// Package notes is a small module to copy from, and then delete.
package notes

import (
	"embed"

	"example.com/millrace/handlers"
)

//go:embed migrations
var migrations embed.FS

// Module lists what this package serves.
func Module() handlers.Module {
	return handlers.Module{
		Name:       "notes",
		Migrations: migrations,
		Distributed: []handlers.Table{{Name: "notes", By: "id"}}, // This matters only on Citus.
		Consumers: []handlers.Consumer{
			// Notes that arrive together share a transaction. Leave that out for a handler that is slow.
			// Of the topic's other types, it acks those in Ignore and in Emits. Any other is parked until you decide.
			handlers.Plain("notes.add", "notes", add).With(handlers.Options{SharedTx: true, Ignore: []string{"NoteViewed"}}),
		},
		// The module can send nothing else, so a misspelt topic fails its tests.
		Emits:  []handlers.Emission{handlers.EmitsBy("notes", func(e NoteKept) string { return e.ID })},
		Routes: []handlers.Route{handlers.Get("/notes", list)},
	}
}
