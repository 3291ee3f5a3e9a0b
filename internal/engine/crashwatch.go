package engine

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"sync"
	"time"
)

// crashWatch is what a process's consumers share while they look for a message that kills it.
type crashWatch struct {
	wanted    func() bool
	crashFile string
	running   sync.RWMutex // A suspect holds this for writing, and any other message for reading.
}

const crashFilePrefix = "service-crash-"

// WatchForCrashes switches the step suspect on, for as long as wanted says. Call it before the runtime's
// first use, and stop when the process ends in good order.
func WatchForCrashes(ctx context.Context, rt *Runtime, wanted func() bool) (stop func()) {
	_, _ = rt.DB.ExecContext(ctx, `DELETE FROM suspects WHERE started_at < now() - interval '1 hour'`) // It only tidies.
	rt.watch = &crashWatch{wanted: wanted}
	old, _ := filepath.Glob(filepath.Join(os.TempDir(), crashFilePrefix+"*"))
	for _, path := range old {
		if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > time.Hour {
			os.Remove(path)
		}
	}

	// Without the file a verdict takes longer, and has no cause.
	file, err := os.CreateTemp("", crashFilePrefix)
	if err != nil {
		return func() {}
	}
	defer file.Close()
	if debug.SetCrashOutput(file, debug.CrashOptions{}) == nil {
		rt.watch.crashFile = filepath.Base(file.Name())
	}
	return func() {
		_ = debug.SetCrashOutput(nil, debug.CrashOptions{})
		os.Remove(file.Name())
	}
}

func (w *crashWatch) active() bool { return w != nil && w.wanted() }

// enter waits until a message may run, and returns the function to call when it has.
func (w *crashWatch) enter(alone bool) (leave func()) {
	if alone {
		w.running.Lock()
		return w.running.Unlock
	}
	w.running.RLock()
	return w.running.RUnlock
}

// readCrash returns the first line of what the Go runtime wrote as another process died. It is empty if that
// process was killed from outside. readable is false if the process was on another machine, or in another container.
func readCrash(name string) (crash string, readable bool) {
	if !strings.HasPrefix(name, crashFilePrefix) {
		return "", false
	}
	file, err := os.OpenInRoot(os.TempDir(), name)
	if err != nil {
		return "", false
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, 4096))
	line, _, _ := strings.Cut(strings.TrimSpace(string(text)), "\n")
	switch {
	case strings.Contains(string(text), "runtime.newstack()"):
		// The runtime leaves a fatal error's own line out of this file.
		line = "stack overflow"
	case strings.HasPrefix(line, "goroutine ") || strings.HasPrefix(line, "runtime stack"):
		line = "a fatal error in the Go runtime; its stack is in the log"
	}
	return shorten(line), err == nil
}

func memoryInUse() uint64 {
	readings := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(readings)
	return readings[0].Value.Uint64() - readings[1].Value.Uint64()
}
