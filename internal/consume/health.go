package consume

import (
	"sync"
	"time"
)

// blip is how long a problem lasts before it is told. A deadlock or a reconnect is over sooner.
const blip = time.Second

// Health holds what keeps each of a replica's consumers from making progress, from several sources. The zero value is ready.
type Health struct {
	mu       sync.Mutex
	problems map[string]map[string]Problem // by consumer, then by source
}

// Problem is why a consumer is stalled. Err is nil if it is not.
type Problem struct {
	Err   error
	Since time.Time
}

// Set records what a source, such as a broker or the handler, says of a consumer. A nil error ends its problem.
func (h *Health) Set(consumer, source string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		delete(h.problems[consumer], source)
		return
	}
	if h.problems == nil {
		h.problems = map[string]map[string]Problem{}
	}
	if h.problems[consumer] == nil {
		h.problems[consumer] = map[string]Problem{}
	}
	problem, ongoing := h.problems[consumer][source]
	if !ongoing {
		problem.Since = time.Now()
	}
	problem.Err = err
	h.problems[consumer][source] = problem
}

// Of returns a consumer's oldest problem.
func (h *Health) Of(consumer string) Problem {
	h.mu.Lock()
	defer h.mu.Unlock()
	var oldest Problem
	for _, p := range h.problems[consumer] {
		if time.Since(p.Since) >= blip && (oldest.Err == nil || p.Since.Before(oldest.Since)) {
			oldest = p
		}
	}
	return oldest
}
