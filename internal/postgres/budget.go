package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"
	"sync"
	"time"
)

// Budget is all the connections that a process may have. Each of its users has a share, which borrows them.
//
// A connection cannot be taken back from a slow statement, so some always stay free for those who have none.
// Of those who wait, the one that holds the fewest goes first.
type Budget struct {
	connector *connector
	size      int

	mu        sync.Mutex
	lent      int
	consumers []*share
	idle      []*conn // The one that came back last is at the end.
	waiting   []*claim
	shares    []*sql.DB
	sweep     *time.Timer
	closed    chan struct{}
}

// Share describes one user of a budget.
type Share struct {
	Consumer bool
	Most     int           // Default: no limit of its own.
	Timeout  time.Duration // as in [Options]
}

// share is a driver.Connector. Its sql.DB keeps no idle connection, so each use begins with Connect and ends with Close.
type share struct {
	Share
	budget *Budget
	held   int
}

type claim struct {
	share   *share
	granted chan struct{}
}

const maxIdleTime = time.Minute

// NewBudget returns a budget of o.Size connections. It does not connect.
func NewBudget(url string, o Options) (*Budget, error) {
	c, err := newConnector(url, o)
	if err != nil {
		return nil, err
	}
	b := &Budget{connector: c, size: o.Size, closed: make(chan struct{})}
	b.sweep = time.AfterFunc(maxIdleTime, b.closeUnused)
	return b, nil
}

// Open returns a pool for one user. The budget closes it.
func (b *Budget) Open(s Share) *sql.DB {
	opened := &share{Share: s, budget: b}
	db := sql.OpenDB(opened)
	db.SetMaxOpenConns(s.Most)
	db.SetMaxIdleConns(0)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.shares = append(b.shares, db)
	if s.Consumer {
		b.consumers = append(b.consumers, opened)
	}
	return db
}

// Usage returns how many connections are in use, and how many are waited for.
func (b *Budget) Usage() (inUse, awaited int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.lent, len(b.waiting)
}

// Close closes the idle connections, and each other one as it comes back. It gives running statements a second to end.
func (b *Budget) Close() {
	b.mu.Lock()
	shares := b.shares
	if !b.isClosed() {
		close(b.closed)
	}
	b.sweep.Stop()
	b.closeIdle(len(b.idle))
	b.mu.Unlock()
	for _, db := range shares {
		db.Close()
	}
	for range 100 {
		if inUse, _ := b.Usage(); inUse == 0 {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (b *Budget) isClosed() bool {
	select {
	case <-b.closed:
		return true
	default:
		return false
	}
}

func (s *share) Driver() driver.Driver { return s.budget.connector.Driver() }

func (s *share) Connect(ctx context.Context) (driver.Conn, error) {
	b := s.budget
	if err := b.await(ctx, s); err != nil {
		return nil, err
	}
	c := b.takeIdle(s.Timeout)
	var err error
	if c == nil {
		c, err = b.connector.connectAny(ctx)
	}
	if err == nil {
		err = c.setTimeout(ctx, s.Timeout)
	}
	if err != nil {
		b.giveBack(s, c)
		return nil, err
	}
	return borrowed{c, s}, nil
}

type borrowed struct {
	*conn
	share *share
}

func (b borrowed) Close() error {
	b.share.budget.giveBack(b.share, b.conn)
	return nil
}

// await returns once s may have another connection.
func (b *Budget) await(ctx context.Context, s *share) (err error) {
	c := &claim{s, make(chan struct{})}
	b.mu.Lock()
	b.waiting = append(b.waiting, c)
	b.grant()
	b.mu.Unlock()
	select {
	case <-c.granted:
		return nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-b.closed:
		err = errors.New("the pool is closed")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.waiting, c)
	if i < 0 { // It has been granted meanwhile.
		return nil
	}
	b.waiting = slices.Delete(b.waiting, i, i+1)
	return err
}

// grant serves those who wait, as far as it can. The caller holds mu.
func (b *Budget) grant() {
	for {
		first, forConsumers := -1, b.consumersWithNone()
		for i, c := range b.waiting {
			if b.size-b.lent > b.mustLeave(c.share, forConsumers) && (first < 0 || c.share.held < b.waiting[first].share.held) {
				first = i
			}
		}
		if first < 0 {
			return
		}
		b.lent++
		b.waiting[first].share.held++
		close(b.waiting[first].granted)
		b.waiting = slices.Delete(b.waiting, first, first+1)
	}
}

func (b *Budget) consumersWithNone() (n int) {
	for _, s := range b.consumers {
		if s.held == 0 {
			n++
		}
	}
	return n
}

// mustLeave returns how many connections must stay free when s takes one.
func (b *Budget) mustLeave(s *share, forConsumers int) int {
	forOthers := max(b.size/8, 1)
	switch {
	case !s.Consumer:
		return min(s.held, b.size/4)
	case s.held == 0:
		return forOthers
	}
	return min(max(forOthers+forConsumers, b.size/4), b.size/2)
}

// takeIdle returns nil if a connection must be opened. It prefers one that has the right timeout already.
func (b *Budget) takeIdle(timeout time.Duration) *conn {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.idle) > 0 {
		chosen := len(b.idle) - 1
		for i, c := range b.idle {
			if c.timeout == orDefault(timeout) {
				chosen = i
			}
		}
		c := b.idle[chosen]
		b.idle = slices.Delete(b.idle, chosen, chosen+1)
		if c.IsValid() {
			return c
		}
		c.Close()
	}
	return nil
}

// giveBack ends a loan. c is nil if no connection could be opened.
func (b *Budget) giveBack(s *share, c *conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case c == nil:
	case c.IsValid() && !b.isClosed():
		c.usedAt = time.Now()
		b.idle = append(b.idle, c)
	case c.lost: // The server may have restarted, and each idle connection would then fail one use.
		b.closeIdle(len(b.idle))
		fallthrough
	default:
		c.Close()
	}
	s.held--
	b.lent--
	b.grant()
}

func (b *Budget) closeUnused() {
	b.mu.Lock()
	defer b.mu.Unlock()
	unused := 0
	for unused < len(b.idle) && time.Since(b.idle[unused].usedAt) > maxIdleTime {
		unused++
	}
	b.closeIdle(unused)
	if !b.isClosed() {
		b.sweep.Reset(maxIdleTime / 4)
	}
}

// closeIdle closes the n connections that have been idle for longest. The caller holds mu.
func (b *Budget) closeIdle(n int) {
	for _, c := range b.idle[:n] {
		c.Close()
	}
	b.idle = slices.Delete(b.idle, 0, n)
}
