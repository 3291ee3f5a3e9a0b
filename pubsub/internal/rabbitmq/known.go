package rabbitmq

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// knownTopology is what this process has seen on the broker, so that it can tell
// what was deleted from what never existed. The zero value is ready.
type knownTopology struct {
	mu        sync.Mutex
	exchanges map[string]*knownExchange
	deletions atomic.Int64 // how often an exchange was found missing
	deleted   sync.Map     // of names such as "queue orders", until they are seen again
}

type knownExchange struct {
	kind   string
	queues map[string]bool // true for one that this process created
}

// lock returns an exchange's entry. The caller unlocks mu.
func (k *knownTopology) lock(topic string) *knownExchange {
	k.mu.Lock()
	if k.exchanges == nil {
		k.exchanges = map[string]*knownExchange{}
	}
	if k.exchanges[topic] == nil {
		k.exchanges[topic] = &knownExchange{queues: map[string]bool{}}
	}
	return k.exchanges[topic]
}

// kindOf returns "" for an exchange that has not been seen.
func (k *knownTopology) kindOf(topic string) string {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	return exchange.kind
}

func (k *knownTopology) setKind(topic, kind string) {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	exchange.kind = kind
	k.deleted.Delete("exchange " + topic)
}

// markDeleted reports whether that is news.
func (k *knownTopology) markDeleted(name string) bool {
	_, before := k.deleted.Swap(name, nil)
	return !before
}

func (k *knownTopology) queue(topic, group string) (created, known bool) {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	created, known = exchange.queues[group]
	return created, known
}

func (k *knownTopology) setQueue(topic, group string, created bool) {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	exchange.queues[group] = exchange.queues[group] || created
	k.deleted.Delete("queue " + group)
}

func (k *knownTopology) groupsOf(topic string) []string {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	return slices.Collect(maps.Keys(exchange.queues))
}

func (k *knownTopology) forgetQueue(topic, group string) {
	exchange := k.lock(topic)
	defer k.mu.Unlock()
	delete(exchange.queues, group)
}
