package process_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/consume/simulator"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// contractStore is the scheduler's store, with the clock and the operator's commands that act on it.
type contractStore interface {
	// store is that of a replica which knows of so many resets.
	store(resets int, rebuilding bool) scheduler.Store
	pass(time.Duration)
	setPaused(bool)
	runKey(key string) bool
	cancelKey(key string) bool
	discard(letter int) bool // by its place among them
	replay(letter int) bool
	reset()
	contents() (keys, letters []string)
}

// The simulator proves something of PostgreSQL only as far as its model answers alike. So both get
// the same seeded requests, and after each they must have given the same answer and hold the same.
func TestTheModelsStoreAndPostgreSQLKeepOneContract(t *testing.T) {
	t.Parallel()
	var all []string
	for seed := range uint64(testenv.Long(3, 20)) {
		database := newRealStore(t)
		want := exercise(t, seed, database, database)
		got := exercise(t, seed, newModelStore(database.names), database)
		for i := range want {
			require.Equal(t, want[i], got[i], "seed %d, after:\n%s", seed, strings.Join(want[max(i-8, 0):i], "\n"))
		}
		all = append(all, want...)
	}
	for _, seen := range []string{
		"save.* true", "save.* false", "park.*: true true", "park.*: false true", "load.*attempts 2", "finish", "look.*:true", "look.*:false",
		"run.* true", "cancel.* true", "cancel.* false", "discard.* true", "replay.* true", "replay.* false", "reset", "held by [1-9]",
	} {
		assert.True(t, slices.ContainsFunc(all, regexp.MustCompile(seen).MatchString), "no request was like %q", seen)
	}
}

// exercise returns a line for each request, with its answer and all that is stored afterwards. reader makes the messages.
func exercise(t *testing.T, seed uint64, c contractStore, reader *realStore) (lines []string) {
	ctx, random := t.Context(), rand.New(rand.NewPCG(seed, 30))
	wait := func() scheduler.Wait {
		return []scheduler.Wait{
			{},
			{Delay: time.Hour, Cause: "not yet", Attempts: 2, FailingFor: time.Minute},
			{Cause: "away", Outage: true, Attempts: 1, FailingFor: time.Minute},
			{Delay: time.Hour, Cause: "another version", Needs: []string{"Counted", "Newer"}[random.IntN(2)]},
		}[random.IntN(4)]
	}
	var resets int
	var paused bool
	var turns []scheduler.Turn
	for step := range 600 {
		key := fmt.Sprint("k", random.IntN(3))
		knows := max(resets-random.IntN(12)/11, 0)
		var msgs []*scheduler.Message
		for n := step/40 + random.IntN(4); len(msgs) == 0 || random.IntN(2) == 0; n++ {
			msgs = append(msgs, reader.read(knows, key, n))
		}
		store := c.store(knows, random.IntN(4) == 0)
		_, letters := c.contents()

		var line string
		switch choice := random.IntN(100); {
		case choice < 22:
			saved, err := store.Save(ctx, key, wait(), msgs)
			line = fmt.Sprint("save ", key, ": ", saved, err == nil)
		case choice < 32:
			blocks := random.IntN(3) > 0
			discarded, err := store.Park(ctx, msgs[0], scheduler.Letter{Cause: errors.New("a bug"), Blocks: blocks, Holds: blocks && random.IntN(2) == 0})
			line = fmt.Sprint("park ", key, ": ", discarded, err == nil)
		case choice < 42:
			view, err := store.Look(ctx, []string{"k0", "k1", "k2"}, msgs)
			require.NoError(t, err)
			if slices.Contains(view.NoLetter, false) { // A store may fail to vouch for a message once, when it first finds that there are letters.
				view, _ = store.Look(ctx, []string{"k0", "k1", "k2"}, msgs)
			}
			line = fmt.Sprint("look: ", view.Paused, slices.Sorted(maps.Keys(view.Waiting)), view.Waiting, view.NoLetter)
		case choice < 54:
			claimed, err := store.Claim(ctx, 10)
			require.NoError(t, err)
			slices.SortFunc(claimed, func(a, b scheduler.Turn) int { return strings.Compare(a.Key, b.Key) })
			turns = append(turns, claimed...)
			line = fmt.Sprint("claim: ", len(claimed))
		case choice < 57 && len(turns) > 0:
			require.NoError(t, store.Renew(ctx, turns[0]))
			line = "renew " + turns[0].Key
		case choice < 67 && len(turns) > 0:
			page, err := store.Load(ctx, turns[0])
			require.NoError(t, err)
			line = "load " + turns[0].Key + ":"
			var done []int64
			var failed int64
			for i, m := range page {
				line += fmt.Sprint(" ", reader.names[string(m.Body.Digest())], " attempts ", m.Attempts, m.FailingSince.IsZero())
				if i == len(done) && random.IntN(3) > 0 {
					done = append(done, m.Row)
				} else if i == len(done) {
					failed = m.Row
				}
			}
			w := wait()
			if w.Cause == "" || w.Needs != "" {
				failed = 0
			}
			require.NoError(t, store.Finish(ctx, turns[0], done, failed, w))
			line, turns = line+", and finish", turns[1:]
		case choice < 71:
			c.pass(scheduler.Lease + time.Second)
			line = "the leases end"
		case choice < 74:
			paused = random.IntN(3) == 0
			c.setPaused(paused)
			line = fmt.Sprint("paused: ", paused)
		case choice < 79:
			line = fmt.Sprint("run ", key, ": ", c.runKey(key))
		case choice < 84:
			line = fmt.Sprint("cancel ", key, ": ", c.cancelKey(key))
		case choice < 89 && len(letters) > 0:
			line = fmt.Sprint("discard: ", c.discard(random.IntN(len(letters))))
		case choice < 99 && len(letters) > 0:
			line = fmt.Sprint("replay: ", c.replay(random.IntN(len(letters))))
		case choice == 99 && !paused:
			c.reset()
			resets++
			line = "reset"
		}
		keys, letters := c.contents()
		lines = append(lines, fmt.Sprintf("%s => %q %q", line, keys, letters))
	}
	return lines
}

type realStore struct {
	*fleet
	*operator.Operator
	consumer *consume.Consumer
	resetAts []time.Time
	names    map[string]string // of the messages, by digest
}

func newRealStore(t *testing.T) *realStore {
	f := newFleet(t, "sql://").asReadModel()
	p := f.build(f.settings)
	t.Cleanup(p.Close)
	r := &realStore{fleet: f, Operator: p.Operator, consumer: p.Runtime.Start(p.Parts().Consumers[0]), resetAts: []time.Time{{}}}
	t.Cleanup(r.consumer.Stop)
	r.names = map[string]string{}
	return r
}

func (r *realStore) read(resets int, key string, n int) *scheduler.Message {
	_, read := r.consumer.Store(r.resetAts[resets], false)
	m := read(counted(key, n))
	r.names[string(m.Body.Digest())] = fmt.Sprint(key, "/", n)
	return m
}

func (r *realStore) store(resets int, rebuilding bool) scheduler.Store {
	store, _ := r.consumer.Store(r.resetAts[resets], rebuilding)
	return store
}

func (r *realStore) pass(d time.Duration) {
	testenv.Exec(r.t, r.db, `UPDATE millrace_waiting_keys SET due_at = due_at - make_interval(secs => $1)`, d.Seconds())
}

func (r *realStore) setPaused(paused bool) {
	act := r.Resume
	if paused {
		act = r.Pause
	}
	require.True(r.t, succeeds(act(r.t.Context(), "first")))
}

func succeeds(_ operator.Action, err error) bool { return err == nil }

func (r *realStore) runKey(key string) bool { return succeeds(r.RunKey(r.t.Context(), "first", key)) }

func (r *realStore) cancelKey(key string) bool {
	return succeeds(r.CancelKey(r.t.Context(), "first", key))
}

func (r *realStore) letter(place int) int64 {
	return testenv.Value[int64](r.t, r.db, `SELECT id FROM millrace_dead_letters ORDER BY id OFFSET $1 LIMIT 1`, place)
}

func (r *realStore) discard(place int) bool {
	return succeeds(r.Discard(r.t.Context(), r.letter(place)))
}

func (r *realStore) replay(place int) bool {
	return succeeds(r.Replay(r.t.Context(), r.letter(place), false))
}

// reset is a whole rebuild, from a topic that has nothing.
func (r *realStore) reset() {
	testenv.Exec(r.t, r.db, `DELETE FROM processed_messages`)
	r.mustRebuild()
	r.resetAts = append(r.resetAts, testenv.Value[time.Time](r.t, r.db, `SELECT reset_at FROM millrace_consumer_rebuilds`))
}

func (r *realStore) contents() (keys, letters []string) {
	lines := func(query string) []string {
		found, err := postgres.Select(r.t.Context(), r.db, func(line *string) []any { return []any{line} }, query)
		require.NoError(r.t, err)
		return found
	}
	return lines(`
			SELECT format('%s [%s] (%s, %s) held by %s', key,
				(SELECT string_agg(event_id || ':' || attempts, ' ' ORDER BY id) FROM millrace_waiting_messages WHERE key = k.key),
				cause, needs, (SELECT count(*) FROM millrace_dead_letters WHERE id <= held_by))
			FROM millrace_waiting_keys k ORDER BY key`),
		lines(`SELECT message_id || ' ' || blocks FROM millrace_dead_letters ORDER BY id`)
}

type modelStore struct {
	simulator.Database
	now   time.Time
	names map[string]string
}

func newModelStore(names map[string]string) *modelStore {
	m := &modelStore{now: time.Now(), names: names}
	m.Now, m.MaxWaiting = func() time.Time { return m.now }, 1_000_000
	return m
}

func (m *modelStore) store(resets int, rebuilding bool) scheduler.Store {
	return simulator.Store{Database: &m.Database, KnownResets: resets, Rebuilding: rebuilding, Takes: "Counted"}
}

func (m *modelStore) pass(d time.Duration)      { m.now = m.now.Add(d) }
func (m *modelStore) setPaused(paused bool)     { m.Paused = paused }
func (m *modelStore) runKey(key string) bool    { return m.RunKey(key) }
func (m *modelStore) cancelKey(key string) bool { return m.CancelKey(key, true) }
func (m *modelStore) discard(place int) bool    { return m.Discard(m.Letters[place]) }
func (m *modelStore) reset()                    { m.Reset() }

func (m *modelStore) replay(place int) bool {
	return m.MayReplay(m.Letters[place]) && m.Release(m.Letters[place].Body)
}

func (m *modelStore) contents() (keys, letters []string) {
	for _, k := range m.Keys {
		var rows []string
		for _, row := range k.Rows {
			rows = append(rows, fmt.Sprint(m.names[string(row.Digest())], ":", row.Attempts))
		}
		keys = append(keys, fmt.Sprintf("%s %s (%s, %s) held by %d", k.Name, rows, k.Cause, k.Needs, 1+slices.Index(m.Letters, k.HeldBy)))
	}
	slices.Sort(keys)
	for _, l := range m.Letters {
		letters = append(letters, fmt.Sprint(m.names[string(l.Digest())], " ", l.Blocks))
	}
	return keys, letters
}
