// Package crashwatch finds a message that kills the process, which the broker would otherwise deliver for ever.
//
// After several crashes, it notes each message in the database while it runs. A note that is still there after
// the next crash makes a suspect, which from then on runs alone. One that keeps dying alone is parked.
//
// List [Module] among a service's modules. After such crashes it takes the process's [debug.SetCrashOutput].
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
	"sync/atomic"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/pause"
)

//go:embed migrations
var migrations embed.FS

// Module returns the watch for one service.
func Module() handlers.Module {
	w := &watch{}
	return handlers.Module{Name: "millrace_crashwatch", Migrations: migrations, Hooks: handlers.Hooks{Start: w.start, Around: w.around}}
}

// watch is what a replica's consumers share.
type watch struct {
	db        *sql.DB
	wanted    atomic.Bool
	crashFile string
	watched   sync.Map     // how many messages each step has noted, as an *atomic.Int64
	running   sync.RWMutex // A suspect holds this for writing, and any other message for reading.
}

// start watches if the consumers may have been crashing, and for as long as that still
// seems so: at first, a replica that is alive looks like one that has just died.
func (w *watch) start(ctx context.Context, db *sql.DB, consumers []string) (stop func()) {
	var begun time.Time
	if db.QueryRowContext(ctx, `SELECT now()`).Scan(&begun) != nil {
		return func() {}
	}
	if crashing, _ := haveCrashed(ctx, db, consumers, begun); !crashing {
		return func() {}
	}
	w.db = db
	_, _ = db.ExecContext(ctx, `DELETE FROM millrace_suspects WHERE started_at < now() - interval '1 hour'`) // It only tidies.
	release := w.captureCrash()
	w.wanted.Store(true)
	var asking sync.WaitGroup
	asking.Go(func() {
		for w.wanted.Load() && pause.For(ctx, time.Second) {
			if crashing, err := haveCrashed(ctx, db, consumers, begun); err == nil {
				w.wanted.Store(crashing)
			}
		}
	})
	return func() {
		asking.Wait()
		release()
	}
}

// haveCrashed looks for three replicas that were last heard of in the last 15 minutes, and before this one began.
// A replica that ends in good order deletes its rows.
func haveCrashed(ctx context.Context, db *sql.DB, consumers []string, begun time.Time) (crashed bool, err error) {
	err = db.QueryRowContext(ctx, `
		SELECT count(DISTINCT replica) >= 3 FROM millrace_consumer_replicas
		WHERE consumer = ANY($1) AND seen_at < $2 AND seen_at > now() - interval '15 minutes'`, consumers, begun).Scan(&crashed)
	return crashed, err
}

const crashFilePrefix = "service-crash-"

// captureCrash has the runtime write its last words to a file, which the next process can read.
func (w *watch) captureCrash() (release func()) {
	old, _ := filepath.Glob(filepath.Join(os.TempDir(), crashFilePrefix+"*"))
	for _, path := range old {
		if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > time.Hour {
			os.Remove(path)
		}
	}

	file, err := os.CreateTemp("", crashFilePrefix)
	if err != nil { // Without the file, a verdict has no cause.
		return func() {}
	}
	defer file.Close()
	if debug.SetCrashOutput(file, debug.CrashOptions{}) == nil {
		w.crashFile = filepath.Base(file.Name())
	}
	return func() {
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
