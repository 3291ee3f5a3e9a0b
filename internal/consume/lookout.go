package consume

import (
	"context"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/waiting"
)

const wakePoll = 250 * time.Millisecond

// lookout watches the database for all of a replica's consumers, with one statement for each poll.
type lookout struct {
	mu   sync.Mutex
	next *survey
}

// survey is one poll, for the consumers that asked before it began.
type survey struct {
	consumers []string
	done      chan struct{}
	found     map[string]waiting.Condition
	err       error
}

// ask returns the next poll. The pool's own timeouts bound it.
func (l *lookout) ask(db *postgres.DB, consumer string) *survey {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.next == nil {
		s := &survey{done: make(chan struct{})}
		l.next = s
		time.AfterFunc(wakePoll, func() {
			l.mu.Lock()
			l.next = nil
			l.mu.Unlock()
			s.found, s.err = waiting.Survey(context.Background(), db, s.consumers)
			close(s.done)
		})
	}
	l.next.consumers = append(l.next.consumers, consumer)
	return l.next
}

// awaitNews returns once a poll has failed or has found news, interrupt has a value, or ctx has ended.
func (c *Consumer) awaitNews(ctx context.Context, db *postgres.DB, interrupt <-chan struct{}, isNews func(waiting.Condition) bool) error {
	for {
		s := c.rt.lookout.ask(db, c.spec.Name)
		select {
		case <-s.done:
			if s.err != nil || isNews(s.found[c.spec.Name]) {
				return s.err
			}
		case <-interrupt:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}
