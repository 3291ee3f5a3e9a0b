package crashwatch

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/event"
)

const (
	// maxWatched is more than a broker delivers again after a crash.
	maxWatched = 5000

	// maxDeaths is how often a message may die alone.
	maxDeaths = 4

	// firstMoment is how long a message takes to call os.Exit, if that is what it does.
	firstMoment = 100 * time.Millisecond
)

var errSuspectAmongThem = errors.New("one of the messages was running when a process died")

// around calls run, unless the message has killed the process too often. That is a permanent error.
// It also fails for several messages of which one is a suspect, so that each gets a step of its own.
func (w *watch) around(ctx context.Context, step handlers.Step, run func() error) error {
	if !w.wanted.Load() {
		return run()
	}
	n := &note{db: w.db, step: step.Consumer}
	if step.Decoding {
		n.step += " decoding"
	}
	counter, _ := w.watched.LoadOrStore(n.step, new(atomic.Int64))
	watched := counter.(*atomic.Int64)
	if watched.Load() >= maxWatched {
		return run()
	}
	for _, msg := range step.Messages {
		n.digests = append(n.digests, deadletter.Digest(event.Envelope{}, msg))
	}
	if err := n.judgeLastRun(ctx); err != nil {
		return failure.Outage(err)
	}
	watched.Add(int64(len(step.Messages)))
	if n.deaths >= maxDeaths {
		return failure.Permanent(fmt.Errorf("%w: %s", failure.ErrFatal, n.cause))
	}
	running := w.running.RLocker()
	if n.alone {
		running = &w.running
	}
	running.Lock()
	defer running.Unlock()
	if err := n.write(ctx, w.crashFile); err != nil {
		return failure.Outage(err)
	}
	defer n.follow(context.WithoutCancel(ctx))()
	return run()
}

// note is the rows of a step's messages in the table of suspects.
type note struct {
	db      *sql.DB
	step    string
	digests pq.ByteaArray

	alone  bool
	deaths int // those for which it ran alone
	cause  string
}

// judgeLastRun reads the note that a dead process left, if there is one.
func (n *note) judgeLastRun(ctx context.Context) error {
	var crashFile string
	var wasAlone, outlived, grew bool
	err := n.db.QueryRowContext(ctx, `
		SELECT crash_file, alone, outlived, grew, guilt, cause FROM millrace_suspects WHERE consumer = $1 AND digest = ANY($2)`,
		n.step, n.digests).Scan(&crashFile, &wasAlone, &outlived, &grew, &n.deaths, &n.cause)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	if err != nil {
		return err
	}
	if len(n.digests) > 1 {
		return errSuspectAmongThem
	}

	switch crash, readable := readCrash(crashFile); {
	case crash != "":
		n.cause = crash
	case grew:
		n.cause = "it ran out of memory"
	case outlived && readable: // The process was killed from outside.
		n.deaths = 0
		return nil
	default:
		n.cause = cmp.Or(n.cause, "it died each time that this message ran alone, and left no word of why")
	}
	if wasAlone {
		n.deaths++
	}
	n.alone = true
	return nil
}

func (n *note) write(ctx context.Context, crashFile string) error {
	_, err := n.db.ExecContext(ctx, `
		INSERT INTO millrace_suspects (consumer, digest, crash_file, alone, guilt, cause)
		SELECT $1, digest, $3, $4, $5, $6 FROM unnest($2::bytea[]) AS digest GROUP BY digest ORDER BY digest
		ON CONFLICT (consumer, digest) DO UPDATE
		SET crash_file = $3, alone = $4, guilt = $5, cause = $6, started_at = now(), outlived = false, grew = false`,
		n.step, n.digests, crashFile, n.alone, n.deaths, n.cause)
	return err
}

// follow adds to the note what the next process cannot learn otherwise: the kernel
// kills for memory without a word. Its result deletes the note.
func (n *note) follow(ctx context.Context) (end func()) {
	// After a failure the note says less, or stays, which at worst makes the message run alone.
	exec := func(statement string) {
		_, _ = n.db.ExecContext(ctx, statement+` WHERE consumer = $1 AND digest = ANY($2)`, n.step, n.digests)
	}
	before := memoryInUse()
	finished := make(chan struct{})
	var following sync.WaitGroup
	following.Go(func() {
		outlived := time.After(firstMoment)
		ticker := time.NewTicker(5 * time.Millisecond)
		defer ticker.Stop()
		for {
			select {
			case <-finished:
				return
			case <-outlived:
				exec(`UPDATE millrace_suspects SET outlived = true`)
			case <-ticker.C:
				if memoryInUse() > before+max(before, 64<<20) {
					ticker.Stop()
					exec(`UPDATE millrace_suspects SET grew = true`)
				}
			}
		}
	})
	return func() {
		close(finished)
		following.Wait()
		exec(`DELETE FROM millrace_suspects`)
	}
}

func memoryInUse() uint64 {
	readings := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(readings)
	return readings[0].Value.Uint64() - readings[1].Value.Uint64()
}
