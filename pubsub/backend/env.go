package backend

import (
	"log/slog"
	"strings"
	"time"

	"example.com/millrace/internal/postgres"
)

// Env is what a backend is given besides its URL.
type Env struct {
	// Prefix begins every topic and group that the backend is asked about.
	Prefix string

	// DB has the core's tables. It may be nil, and then nothing is remembered.
	DB *postgres.DB

	// By group: the name that it had before Millrace, and the time at which it is to start.
	// Package pubsub fills these in before the group is used.
	Adopted map[string]string
	Starts  map[string]time.Time

	Log    *slog.Logger
	Report Reporter
}

// FormerName returns what a group was called when only topics had the prefix, or "" if there is no prefix.
// The group takes over whatever is left under that name for its topic.
func (e Env) FormerName(group string) string {
	if e.Prefix == "" {
		return ""
	}
	return strings.TrimPrefix(group, e.Prefix)
}
