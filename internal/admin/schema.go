// Package admin has the tables of the replicas' reports and the operators' actions.
package admin

import (
	"embed"

	"example.com/millrace/internal/postgres"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the table of recent outcomes.
var Schema = postgres.Schema{Name: "admin", Files: migrations}
