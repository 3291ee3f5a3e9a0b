package consume

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/rates"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/pubsub/backend"
)

// Store is one consumer's [scheduler.Store] in PostgreSQL.
type Store struct {
	*Consumer
	name string
	rate rates.Request

	ignoresPause, rebuilding bool // are set by a rereading

	// hadLetters saves working out digests for a consumer that has no letters. If it is wrong, the transaction asks instead.
	hadLetters atomic.Bool

	// What is stored is counted now and then. In between only this replica's messages are added, so several can overshoot a little.
	counting        sync.Mutex
	countedAt       time.Time
	messages, bytes int64
}

func newStore(c *Consumer) *Store {
	s := &Store{Consumer: c, name: c.spec.Name}
	s.hadLetters.Store(true)
	if rate := c.options.Rate; rate.Name != "" && !c.rt.Unpaced {
		s.rate = rates.For(rate.Name, rate.PerSecond, s.name, rand.Text())
	}
	return s
}

// Store returns the consumer's store as of a reset, and a function that reads a message for it. It is for the contract test.
func (c *Consumer) Store(resetAt time.Time, rebuilding bool) (*Store, func(*message.Message) *scheduler.Message) {
	c.store.rebuilding = rebuilding
	return c.store, func(msg *message.Message) *scheduler.Message {
		d := c.readSome(c.life, []*delivery{{Delivery: backend.Delivery{Message: msg}, resetAt: resetAt}})[0]
		c.chooseQueue(d)
		return c.describe(d)
	}
}

// Digest implements [scheduler.Body]. A replay finds its letter even if the message now reads differently.
func (d *delivery) Digest() []byte {
	if d.replay.Digest != nil {
		return d.replay.Digest
	}
	return deadletter.Digest(d.envelope, d.Message)
}

// digests adds the one that the message had before digests held the type.
func (d *delivery) digests() [][]byte {
	return [][]byte{d.Digest(), deadletter.UntypedDigest(d.envelope.ID, d.Message.Payload)}
}

func (d *delivery) hasNoLetter() bool { return time.Since(d.state.NoLetterAsOf) < scheduler.LookLife }

// Look implements [scheduler.Store].
func (s *Store) Look(ctx context.Context, keys []string, msgs []*scheduler.Message) (scheduler.View, error) {
	var digests [][]byte
	if s.hadLetters.Load() {
		for _, m := range msgs {
			digests = append(digests, deliveryOf(m).digests()...)
		}
	}
	found, err := waiting.Look(ctx, s.db, s.name, keys, digests)
	if err != nil {
		return scheduler.View{}, fmt.Errorf("look for waiting keys: %w", err)
	}
	s.hadLetters.Store(found.HasLetters)
	view := scheduler.View{Paused: found.Paused && !s.ignoresPause, Waiting: found.Waiting}
	for i := range msgs {
		none := !found.HasLetters || digests != nil && !found.Letters[string(digests[2*i])] && !found.Letters[string(digests[2*i+1])]
		view.NoLetter = append(view.NoLetter, none)
	}
	return view, nil
}

// lettersOf returns the digests under which the messages are parked or discarded.
func (s *Store) lettersOf(ctx context.Context, db postgres.Querier, deliveries []*delivery) (own [][]byte, _ error) {
	if len(deliveries) == 0 {
		return nil, nil
	}
	var digests [][]byte
	for _, d := range deliveries {
		digests = append(digests, d.digests()...)
	}
	found, err := deadletter.Under(ctx, db, s.name, digests)
	for i, digest := range digests {
		d := deliveries[i/2]
		parked, exists := found[string(digest)]
		// Two events share an untyped digest if only a header gives their types.
		if exists && (i%2 == 0 || d.replay.Digest == nil && (parked == nil || s.decoder.typeOf(ctx, parked) == d.envelope.Type)) {
			own = append(own, digest)
		}
	}
	return own, err
}

// change runs statements that make a message or its key wait. That must not happen across a rebuild.
func (s *Store) change(ctx context.Context, d *delivery, statements func(context.Context, *postgres.Tx) error) error {
	return s.db.Transact(ctx, func(ctx context.Context, tx *postgres.Tx) error {
		if s.options.Reset != nil {
			if _, err := readmodel.Enter(ctx, tx, s.name, d.resetAt); err != nil {
				return err
			}
		}
		return statements(ctx, tx)
	})
}

// Save implements [scheduler.Store].
func (s *Store) Save(ctx context.Context, key string, w scheduler.Wait, msgs []*scheduler.Message) (saved int, err error) {
	if saved, err = s.reserveRoom(ctx, msgs); err != nil {
		return 0, fmt.Errorf("store a waiting message: %w", err)
	}
	rows := make([]waiting.Message, saved)
	digests := make([][]byte, saved)
	for i := range rows {
		d := deliveryOf(msgs[i])
		digests[i] = d.Digest()
		rows[i] = waiting.Message{EventID: d.envelope.ID, BusinessKey: d.businessKey, OtherID: d.marker.ID, Digest: digests[i], Message: d.Message}
		if d.marker.Former != nil {
			rows[i].OtherID = d.marker.Former.ID
		}
	}
	if err := s.change(ctx, deliveryOf(msgs[0]), func(ctx context.Context, tx *postgres.Tx) error {
		if s.rebuilding {
			if err := deadletter.TakeBack(ctx, tx, s.name, digests); err != nil {
				return err
			}
		}
		return waiting.Store(ctx, tx, s.name, key, waiting.Wait(w), rows...)
	}); err != nil {
		return 0, fmt.Errorf("store a waiting message: %w", err)
	}
	return saved, nil
}

const maxWaitingBytes = 1 << 30

// reserveRoom returns how many of the messages may be stored, or an error if that is none.
func (s *Store) reserveRoom(ctx context.Context, msgs []*scheduler.Message) (fit int, err error) {
	s.counting.Lock()
	defer s.counting.Unlock()
	if time.Since(s.countedAt) > 3*time.Second {
		if s.messages, s.bytes, err = waiting.Usage(ctx, s.db, s.name); err != nil {
			return 0, err
		}
		s.countedAt = time.Now()
	}
	for ; fit < len(msgs) && s.messages < int64(s.options.MaxWaiting) && s.bytes < maxWaitingBytes; fit++ {
		s.messages++
		s.bytes += int64(len(deliveryOf(msgs[fit]).Message.Payload))
	}
	if fit == 0 {
		return 0, fmt.Errorf("too much is waiting: the limit is %d messages or 1 GiB, so more stay on the broker", s.options.MaxWaiting)
	}
	return fit, nil
}

// Park implements [scheduler.Store]. The letter, its hold on the key and the end of its wait commit together.
func (s *Store) Park(ctx context.Context, m *scheduler.Message, l scheduler.Letter) (discarded bool, err error) {
	d := deliveryOf(m)
	letter := deadletter.Letter{Consumer: s.name, MessageID: d.envelope.ID, Reason: l.Cause.Error(), Attempts: max(m.Attempts, 1), Blocks: l.Blocks}
	if m.Ordering == scheduler.ByKey {
		letter.Key = m.Key
	}
	var id int64
	err = s.change(ctx, d, func(ctx context.Context, tx *postgres.Tx) error {
		earlier, err := s.lettersOf(ctx, tx, []*delivery{d})
		if err != nil {
			return err
		}
		digest := slices.Concat([][]byte{d.Digest()}, earlier)[len(earlier)]
		if id, err = deadletter.Store(ctx, tx, letter, digest, d.Message, d.names()...); err != nil {
			return err
		}
		if l.Holds {
			if err := waiting.Hold(ctx, tx, s.name, m.Key, id); err != nil {
				return err
			}
		}
		return waiting.Remove(ctx, tx, s.name, m.Row, digest)
	})
	switch {
	case errors.Is(err, deadletter.ErrDiscarded):
		return true, nil
	case err != nil:
		return false, fmt.Errorf("park a message: %w", err)
	}
	// The cause is left out of the log, because it may quote the payload.
	s.observer.about(d).Error("message parked; see dead-letters show", "deadLetter", id)
	return false, nil
}

// Claim implements [scheduler.Store].
func (s *Store) Claim(ctx context.Context, limit int) (turns []scheduler.Turn, _ error) {
	claimed, err := waiting.Claim(ctx, s.db, s.name, s.takes(), limit, scheduler.Lease)
	for _, t := range claimed {
		turns = append(turns, scheduler.Turn{Key: t.Key, Lease: t.Lease})
	}
	return turns, s.warn(err)
}

func (s *Store) turn(t scheduler.Turn) waiting.Turn {
	return waiting.Turn{Consumer: s.name, Key: t.Key, Lease: t.Lease}
}

// Renew implements [scheduler.Store].
func (s *Store) Renew(ctx context.Context, t scheduler.Turn) error {
	return s.turn(t).Renew(ctx, s.db, scheduler.Lease)
}

// Load implements [scheduler.Store].
func (s *Store) Load(ctx context.Context, t scheduler.Turn) (msgs []*scheduler.Message, _ error) {
	resetAt := *s.resetAt.Load()
	if err := s.db.AwaitCommits(ctx); err != nil { // On Citus, a replay can free the key before its own work can be read.
		return nil, s.warn(err)
	}
	page, err := s.turn(t).Page(ctx, s.db)
	if err != nil || len(page) == 0 {
		return nil, s.warn(err)
	}
	if page[0].FailingFor > 0 { // It will probably fail again, so the rest are not decoded before it has run.
		page = page[:1]
	}
	deliveries := make([]*delivery, len(page))
	for i, row := range page {
		d := &delivery{Delivery: backend.Delivery{Message: row.Message, At: time.Now()}, resetAt: resetAt, horizon: row.Horizon, source: ctx}
		d.state = scheduler.Message{Key: t.Key, Row: row.ID, StoredAt: time.Now().Add(-row.StoredFor), Attempts: row.Attempts}
		if row.FailingFor > 0 {
			d.state.FailingSince = time.Now().Add(-row.FailingFor)
		}
		deliveries[i] = d
	}
	for _, d := range s.readSome(ctx, deliveries) {
		d.state.Ordering = s.orderingUnder(t.Key, d)
		msgs = append(msgs, s.describe(d))
	}
	return msgs, nil
}

// Finish implements [scheduler.Store]. It is tried even at a shutdown, so that the key need not wait for its lease.
func (s *Store) Finish(ctx context.Context, t scheduler.Turn, done []int64, failed int64, w scheduler.Wait) error {
	finishing, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopTimeout, cancel) })()
	return s.warn(s.turn(t).Finish(finishing, s.db, done, failed, waiting.Wait(w)))
}

// Book implements [scheduler.Store].
func (s *Store) Book(ctx context.Context, wanted int) (wait time.Duration, calls int, err error) {
	request := s.rate
	request.Wanted = wanted
	if wait, calls, err = rates.Take(ctx, s.db, request); err != nil {
		err = fmt.Errorf("take a turn at the rate %s: %w", request.Name, err)
	}
	return wait, calls, err
}

func (s *Store) warn(err error) error {
	if err != nil && s.life.Err() == nil {
		s.observer.log.Warn("cannot run waiting messages, will try again", "error", err)
	}
	return err
}
