package backend

import (
	"container/list"
	"sync"
)

// Tracker follows positions that start in rising order and finish in any. It
// holds only the unfinished ones. The zero value is ready.
type Tracker struct {
	mu         sync.Mutex
	unfinished list.List
	next       int64
}

// Start records a position. Its finish returns the position below which
// everything is finished.
func (t *Tracker) Start(position int64) (finish func() int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	element := t.unfinished.PushBack(position)
	t.next = position + 1
	return func() int64 {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.unfinished.Remove(element)
		if first := t.unfinished.Front(); first != nil {
			return first.Value.(int64)
		}
		return t.next
	}
}
