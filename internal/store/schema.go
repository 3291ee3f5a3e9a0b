// Package store has the core's migrations. The packages under it have the SQL of its tables.
package store

import (
	"embed"
	"io/fs"
	"testing/fstest"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

//go:embed migrations
var migrations embed.FS

// Schema is all of the core's tables. Its first files are those of package idempotency, which can be used alone.
// They have the lowest numbers: a tool that has applied them passes over, or refuses, any file numbered below their last.
// No two of Millrace's files have one number, so that all of them can be copied into one folder.
var Schema = postgres.Schema{Name: "millrace", Files: inOneFolder(idempotency.Migrations, migrations)}

func inOneFolder(sets ...embed.FS) fs.FS {
	all := fstest.MapFS{}
	for _, set := range sets {
		paths, _ := fs.Glob(set, "migrations/*.sql") // The pattern is valid, and embedded files can be read.
		for _, path := range paths {
			source, _ := set.ReadFile(path)
			all[path] = &fstest.MapFile{Data: source, Mode: 0o444}
		}
	}
	return all
}
