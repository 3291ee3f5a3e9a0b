package simulator

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// Database is a model of one consumer's waiting keys, dead letters and discards, with an operator's
// commands on them. Each method is one transaction. A contract test holds it to PostgreSQL.
type Database struct {
	Now        func() time.Time
	MaxWaiting int
	Paused     bool
	Resets     int // of the read model

	Keys      []*Key
	Letters   []*Letter // in the order of their ids
	Discarded []scheduler.Body

	lastID int64
}

// Key is an ordering key that waits.
type Key struct {
	Name         string
	Rows         []Row
	HeldBy       *Letter
	Cause, Needs string

	due, freedAt time.Time
	lease        int64
}

// Row is a stored message.
type Row struct {
	scheduler.Body
	Attempts int

	id           int64
	key          string
	failingSince time.Time
	storedAt     time.Time
}

// Letter is a parked message.
type Letter struct {
	scheduler.Body
	Key    string
	Blocks bool

	parkedAt, replayingUntil time.Time
}

func same(a, b scheduler.Body) bool { return bytes.Equal(a.Digest(), b.Digest()) }

func (db *Database) key(name string) *Key {
	for _, k := range db.Keys {
		if k.Name == name {
			return k
		}
	}
	return nil
}

func (db *Database) addKey(name string, due time.Time) *Key {
	k := &Key{Name: name, due: due}
	db.Keys = append(db.Keys, k)
	return k
}

func (db *Database) deleteKey(k *Key) {
	db.Keys = slices.DeleteFunc(db.Keys, func(other *Key) bool { return other == k })
}

// keyOf returns the key under which a message waits, or nil.
func (db *Database) keyOf(b scheduler.Body) *Key {
	for _, k := range db.Keys {
		for _, r := range k.Rows {
			if same(r.Body, b) {
				return k
			}
		}
	}
	return nil
}

// LetterOf returns a message's dead letter, or nil.
func (db *Database) LetterOf(b scheduler.Body) *Letter {
	for _, l := range db.Letters {
		if same(l.Body, b) {
			return l
		}
	}
	return nil
}

func (db *Database) isDiscarded(b scheduler.Body) bool {
	return slices.ContainsFunc(db.Discarded, func(other scheduler.Body) bool { return same(other, b) })
}

func (db *Database) waiting() (rows int) {
	for _, k := range db.Keys {
		rows += len(k.Rows)
	}
	return rows
}

func (db *Database) isDue(k *Key) bool { return k.HeldBy == nil && !k.due.After(db.Now()) }

func (db *Database) firstThatBlocks(key string) *Letter {
	for _, l := range db.Letters {
		if l.Key == key && l.Blocks {
			return l
		}
	}
	return nil
}

// deleteLetter passes its hold on to the next letter of the key.
func (db *Database) deleteLetter(l *Letter) {
	db.Letters = slices.DeleteFunc(db.Letters, func(other *Letter) bool { return other == l })
	for _, k := range db.Keys {
		if k.HeldBy == l {
			k.HeldBy, k.freedAt = db.firstThatBlocks(k.Name), db.Now()
		}
	}
}

// Store is one replica's [scheduler.Store] in the model. It keeps no rate.
type Store struct {
	*Database
	KnownResets              int
	Takes                    string // a type that needs no other version
	IgnoresPause, Rebuilding bool
}

var (
	errReset = errors.New("a rebuild has taken the consumer over")
	errFull  = errors.New("too much is waiting")
)

// Look implements [scheduler.Store].
func (s Store) Look(_ context.Context, keys []string, msgs []*scheduler.Message) (scheduler.View, error) {
	view := scheduler.View{Paused: s.Paused && !s.IgnoresPause, NoLetter: make([]bool, len(msgs))}
	for _, name := range keys {
		if k := s.key(name); k != nil {
			if view.Waiting == nil {
				view.Waiting = map[string]bool{}
			}
			view.Waiting[name] = k.HeldBy == nil && k.lease != 0 || s.isDue(k)
		}
	}
	for i, m := range msgs {
		view.NoLetter[i] = s.LetterOf(m.Body) == nil && !s.isDiscarded(m.Body)
	}
	return view, nil
}

// Save implements [scheduler.Store].
func (s Store) Save(_ context.Context, key string, w scheduler.Wait, msgs []*scheduler.Message) (int, error) {
	if s.KnownResets != s.Resets {
		return 0, errReset
	}
	msgs = msgs[:min(len(msgs), max(s.MaxWaiting-s.waiting(), 0))]
	if len(msgs) == 0 {
		return 0, errFull
	}
	k := s.key(key)
	if k == nil {
		k = s.addKey(key, s.Now().Add(w.Delay))
		k.Needs = w.Needs
	}
	k.Cause = cmp.Or(k.Cause, w.Cause)
	for i, m := range msgs {
		if l := s.LetterOf(m.Body); l != nil && s.Rebuilding && !l.Blocks {
			s.deleteLetter(l)
		}
		if s.LetterOf(m.Body) != nil || s.keyOf(m.Body) != nil {
			continue
		}
		s.lastID++
		row := Row{Body: m.Body, id: s.lastID, key: key, storedAt: s.Now()}
		if i == 0 && w.Cause != "" && w.Needs == "" {
			row.Attempts, row.failingSince = w.Attempts, s.Now().Add(-w.FailingFor)
		}
		k.Rows = append(k.Rows, row)
	}
	return len(msgs), nil
}

// Park implements [scheduler.Store].
func (s Store) Park(_ context.Context, m *scheduler.Message, letter scheduler.Letter) (discarded bool, _ error) {
	if s.KnownResets != s.Resets {
		return false, errReset
	}
	if s.isDiscarded(m.Body) {
		return true, nil
	}
	l := s.LetterOf(m.Body)
	if l == nil {
		l = &Letter{Body: m.Body, parkedAt: s.Now()}
		s.Letters = append(s.Letters, l)
	}
	if l.Blocks = letter.Blocks; m.Ordering == scheduler.ByKey {
		l.Key = m.Key
	}
	if letter.Holds {
		if s.key(m.Key) == nil {
			s.addKey(m.Key, s.Now())
		}
		s.key(m.Key).HeldBy = l
	}
	if k := s.keyOf(m.Body); k != nil {
		k.Rows = slices.DeleteFunc(k.Rows, func(r Row) bool { return same(r.Body, m.Body) })
	}
	return false, nil
}

// Claim implements [scheduler.Store].
func (s Store) Claim(_ context.Context, limit int) (turns []scheduler.Turn, _ error) {
	var due []*Key
	for _, k := range s.Keys {
		if k.Needs != "" && k.Needs == s.Takes {
			if k.Needs = ""; k.lease == 0 {
				k.due = s.Now()
			}
		}
		if s.isDue(k) && !s.Paused {
			due = append(due, k)
		}
	}
	slices.SortStableFunc(due, func(a, b *Key) int { return a.due.Compare(b.due) })
	s.lastID++
	for _, k := range due[:min(len(due), limit)] {
		k.lease, k.due = s.lastID, s.Now().Add(scheduler.Lease)
		turns = append(turns, scheduler.Turn{Key: k.Name, Lease: leaseName(k.lease)})
	}
	return turns, nil
}

func leaseName(id int64) string { return strconv.FormatInt(id, 36) }

// leased returns the key if the turn is still the caller's, or nil.
func (s Store) leased(t scheduler.Turn) *Key {
	if k := s.key(t.Key); k != nil && leaseName(k.lease) == t.Lease {
		return k
	}
	return nil
}

// Renew implements [scheduler.Store].
func (s Store) Renew(_ context.Context, t scheduler.Turn) error {
	if k := s.leased(t); k != nil {
		k.due = s.Now().Add(scheduler.Lease)
	}
	return nil
}

// Load implements [scheduler.Store].
func (s Store) Load(_ context.Context, t scheduler.Turn) (page []*scheduler.Message, _ error) {
	k := s.leased(t)
	if k == nil || k.HeldBy != nil {
		return nil, nil
	}
	for _, r := range k.Rows {
		page = append(page, &scheduler.Message{
			Body: r.Body, Key: k.Name, Row: r.id, StoredAt: r.storedAt, Attempts: r.Attempts, FailingSince: r.failingSince,
		})
		if !k.Rows[0].failingSince.IsZero() {
			break
		}
	}
	return page, nil
}

// Finish implements [scheduler.Store].
func (s Store) Finish(_ context.Context, t scheduler.Turn, done []int64, failed int64, w scheduler.Wait) error {
	if k := s.leased(t); k != nil {
		k.lease, k.due, k.Cause, k.Needs = 0, s.Now().Add(w.Delay), w.Cause, w.Needs
	}
	k := s.key(t.Key)
	if k == nil {
		return nil
	}
	k.Rows = slices.DeleteFunc(k.Rows, func(r Row) bool { return slices.Contains(done, r.id) })
	for i, r := range k.Rows {
		if r.id == failed {
			k.Rows[i].Attempts, k.Rows[i].failingSince = max(r.Attempts, w.Attempts), s.Now().Add(-w.FailingFor)
		}
	}
	if len(k.Rows) == 0 && k.HeldBy == nil {
		s.deleteKey(k)
	}
	return nil
}

// Book implements [scheduler.Store].
func (Store) Book(_ context.Context, wanted int) (time.Duration, int, error) { return 0, wanted, nil }

// The rest are an operator's commands. Each reports whether it was carried out.

// RunKey makes a key due.
func (db *Database) RunKey(name string) bool {
	k := db.key(name)
	if k == nil || db.Paused {
		return false
	}
	if k.lease == 0 {
		k.due = db.Now()
	}
	return k.HeldBy == nil
}

// CancelKey parks a key's messages. With hold, its later ones wait for those letters.
func (db *Database) CancelKey(name string, hold bool) bool {
	k := db.key(name)
	if k == nil || k.lease != 0 && k.due.After(db.Now()) {
		return false
	}
	db.deleteKey(k)
	db.parkRows(k.Rows)
	if first := db.firstThatBlocks(name); hold && first != nil {
		db.addKey(name, db.Now()).HeldBy = first
	}
	return true
}

func (db *Database) parkRows(rows []Row) {
	for _, r := range rows {
		if !db.isDiscarded(r.Body) && db.LetterOf(r.Body) == nil {
			db.Letters = append(db.Letters, &Letter{Body: r.Body, Key: r.key, Blocks: true, parkedAt: db.Now()})
		}
	}
}

// Discard gives up on a letter.
func (db *Database) Discard(l *Letter) bool {
	if l.replayingUntil.After(db.Now()) {
		return false
	}
	db.deleteLetter(l)
	db.Discarded = append(db.Discarded, l.Body)
	return true
}

// MayReplay is false of a letter that would overtake another.
func (db *Database) MayReplay(l *Letter) bool {
	earlier := db.Letters[:slices.Index(db.Letters, l)]
	overtakes := l.Key != "" && slices.ContainsFunc(earlier, func(e *Letter) bool { return e.Key == l.Key && e.Blocks })
	return !overtakes && !db.Paused && !l.replayingUntil.After(db.Now())
}

// Release is what a message's transaction does once it has got through. It reports false for one that is discarded.
func (db *Database) Release(b scheduler.Body) bool {
	if l := db.LetterOf(b); l != nil {
		db.deleteLetter(l)
	}
	return !db.isDiscarded(b)
}

// Reset begins a rebuild. What was waiting is parked, and all letters leave their keys' order, since the rebuild will come to each in its turn.
func (db *Database) Reset() {
	db.Resets++
	var rows []Row
	for _, k := range db.Keys {
		rows = append(rows, k.Rows...)
	}
	slices.SortFunc(rows, func(a, b Row) int { return cmp.Compare(a.id, b.id) })
	db.parkRows(rows)
	db.Keys = nil
	for _, l := range db.Letters {
		l.Blocks = false
	}
}
