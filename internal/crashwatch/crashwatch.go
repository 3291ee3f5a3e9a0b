// Package crashwatch finds a message that kills the process, which the broker would otherwise deliver for ever.
//
// After several crashes, it notes each message in the database while it runs. A note that is still there after
// the next crash makes a suspect, which from then on runs alone. One that keeps dying alone is parked.
package crashwatch

import (
	"context"
	"database/sql"
	"embed"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the table of notes.
var Schema = postgres.Schema{Name: "engine", Files: migrations}

// Watch is what a process's consumers share. A nil Watch watches nothing.
type Watch struct {
	db        *sql.DB
	wanted    func() bool
	crashFile string
	running   sync.RWMutex // A suspect holds this for writing, and any other message for reading.
}

const crashFilePrefix = "service-crash-"

// Start watches for as long as wanted says. Call stop when the process ends in good order.
func Start(ctx context.Context, db *sql.DB, wanted func() bool) (w *Watch, stop func()) {
	_, _ = db.ExecContext(ctx, `DELETE FROM millrace_suspects WHERE started_at < now() - interval '1 hour'`) // It only tidies.
	old, _ := filepath.Glob(filepath.Join(os.TempDir(), crashFilePrefix+"*"))
	for _, path := range old {
		if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > time.Hour {
			os.Remove(path)
		}
	}

	w = &Watch{db: db, wanted: wanted}
	file, err := os.CreateTemp("", crashFilePrefix)
	if err != nil { // Without the file, a verdict has no cause.
		return w, func() {}
	}
	defer file.Close()
	if debug.SetCrashOutput(file, debug.CrashOptions{}) == nil {
		w.crashFile = filepath.Base(file.Name())
	}
	return w, func() {
		_ = debug.SetCrashOutput(nil, debug.CrashOptions{})
		os.Remove(file.Name())
	}
}

// readCrash returns the first line of what the Go runtime wrote as another process died. It is empty if that
// process was killed from outside. readable is false if it was on another machine, or in another container.
func readCrash(name string) (crash string, readable bool) {
	file, err := os.OpenInRoot(os.TempDir(), crashFilePrefix+strings.TrimPrefix(name, crashFilePrefix))
	if err != nil {
		return "", false
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, 4096))
	line, _, _ := strings.Cut(strings.TrimSpace(string(text)), "\n")
	switch {
	case strings.Contains(string(text), "runtime.newstack()"): // The runtime leaves a fatal error's own line out of this file.
		line = "stack overflow"
	case strings.HasPrefix(line, "goroutine ") || strings.HasPrefix(line, "runtime stack"):
		line = "a fatal error in the Go runtime; its stack is in the log"
	}
	return strings.ToValidUTF8(fmt.Sprintf("%.100s", strings.ReplaceAll(line, "\x00", "?")), "?"), true
}
