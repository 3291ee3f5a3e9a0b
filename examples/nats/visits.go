package main

import (
	"context"
	"embed"

	"example.com/millrace/handlers"
)

//go:embed migrations
var migrations embed.FS

var visits = handlers.Module{
	Name:       "visits",
	Migrations: migrations,
	Consumers: []handlers.Consumer{
		handlers.Plain("visits.accept", "visits", accept),
		handlers.Plain("visits.record", "accepted", record),
	},
}

// Visited is the nth visit to a page.
type Visited struct {
	Page string `json:"page"`
	N    int    `json:"n"`
}

// Validate implements handlers.Event.
func (e Visited) Validate() error { return handlers.CheckID("page", e.Page) }

func accept(_ context.Context, tx *handlers.Tx, e Visited) error {
	return tx.Emit("accepted", e.Page, e)
}

func record(ctx context.Context, tx *handlers.Tx, e Visited) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO visits (page, n) VALUES ($1, $2)`, e.Page, e.N)
	return err
}
