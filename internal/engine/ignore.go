package engine

import (
	"fmt"
	"strings"
	"sync"
)

// maxIgnoredTypes keeps a producer that sends endless types from filling the log, or memory.
const maxIgnoredTypes = 100

// ignoredTypes are those that a consumer has logged.
type ignoredTypes struct {
	mu   sync.Mutex
	seen map[string]bool
}

// ignore reports a message that is acked without a handler, and logs the first of each type.
func (p *Pipeline) ignore(d *Delivery, eventType string) {
	eventType = shorten(eventType)
	p.note(d, Ignored, eventType)
	p.ignored.mu.Lock()
	defer p.ignored.mu.Unlock()
	if p.ignored.seen[eventType] || len(p.ignored.seen) == maxIgnoredTypes {
		return
	}
	p.ignored.seen[eventType] = true
	p.rt.log().Warn("ignoring an event type that the consumer does not handle; status counts them",
		"consumer", p.consumer.Name, "type", eventType)
}

// shorten returns a producer's text in a form that suits a log, a span or a text column.
func shorten(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(fmt.Sprintf("%.100s", text), "\x00", "?"), "?")
}
