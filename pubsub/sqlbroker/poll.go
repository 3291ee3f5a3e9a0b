package sqlbroker

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

const (
	pollInterval = 50 * time.Millisecond

	// After idleAfter without a message, the polls are further apart.
	idleInterval = 200 * time.Millisecond
	idleAfter    = 2 * time.Second
)

// poller looks for new messages, with one statement for all of a replica's subscriptions.
type poller struct {
	db   *postgres.DB
	soon chan struct{} // asks for a poll at once

	mu        sync.Mutex
	listeners map[chan standing]feed
	running   bool
}

// standing is where a group stands in its topic.
type standing struct {
	head   int64
	inLog  bool // The group has an offset, which is not past the topic's end.
	unread bool
	err    error
}

// listen returns a channel that holds what the latest poll has found, until stop is called.
func (p *poller) listen(f feed) (news <-chan standing, stop func()) {
	latest := make(chan standing, 1)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listeners[latest] = f
	if !p.running {
		p.running = true
		go p.run()
	}
	p.wake()
	return latest, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.listeners, latest)
	}
}

func (p *poller) wake() {
	select {
	case p.soon <- struct{}{}:
	default:
	}
}

// run ends when nobody listens.
func (p *poller) run() {
	var busyAt time.Time
	for {
		p.mu.Lock()
		listeners := maps.Clone(p.listeners)
		p.running = len(listeners) > 0
		p.mu.Unlock()
		if len(listeners) == 0 {
			return
		}
		if p.poll(listeners) {
			busyAt = time.Now()
		}
		interval := idleInterval
		if time.Since(busyAt) < idleAfter {
			interval = pollInterval
		}
		select {
		case <-p.soon:
		case <-time.After(interval):
		}
	}
}

// poll reports whether any group has something to read. The pool's own timeouts bound it.
func (p *poller) poll(listeners map[chan standing]feed) (unread bool) {
	channels := slices.Collect(maps.Keys(listeners))
	var topics, groups pq.StringArray
	for _, latest := range channels {
		topics = append(topics, listeners[latest].topic)
		groups = append(groups, listeners[latest].group)
	}
	found, err := postgres.Select(context.Background(), p.db, func(s *standing) []any { return []any{&s.head, &s.inLog, &s.unread} }, `
		SELECT coalesce(head, 0), coalesce(position <= head, false), coalesce(position < head, false)
		FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS feed (topic, consumer_group, n)
		CROSS JOIN pg_advisory_xact_lock_shared(`+presence+`) AS present
		LEFT JOIN millrace_broker_topics USING (topic) LEFT JOIN millrace_broker_offsets USING (topic, consumer_group)
		ORDER BY n`, topics, groups)
	for i, latest := range channels {
		news := standing{err: err}
		if err == nil {
			news = found[i]
		}
		unread = unread || news.unread
		select {
		case <-latest:
		default:
		}
		latest <- news
	}
	return unread
}
