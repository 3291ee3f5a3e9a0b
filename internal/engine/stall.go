package engine

import (
	"sync"
	"time"
)

// stall follows the messages of one consumer that are waiting out an outage.
type stall struct {
	mu       sync.Mutex
	waiting  int
	loggedAt time.Time
}

// wait counts a try that met an outage, and reports it.
func (p *Pipeline) wait(d *Delivery, err error) {
	p.observe(Waited, d)
	p.stalled(d, err)
}

// stalled reports why a message is waiting in the process. It logs that for one message in every few seconds.
func (p *Pipeline) stalled(d *Delivery, err error) {
	p.stall.mu.Lock()
	defer p.stall.mu.Unlock()
	if !d.waiting {
		d.waiting = true
		p.stall.waiting++
	}
	if p.rt.Stalled != nil {
		p.rt.Stalled(p.consumer.Name, err)
	}
	if time.Since(p.stall.loggedAt) >= 5*time.Second {
		p.stall.loggedAt = time.Now()
		p.rt.log().Warn("waiting out an outage", "consumer", p.consumer.Name, "error", err)
	}
}

// endWait reports the end of the stall when its last message has left.
func (p *Pipeline) endWait(d *Delivery) {
	if !d.waiting {
		return
	}
	p.stall.mu.Lock()
	defer p.stall.mu.Unlock()
	p.stall.waiting--
	if p.stall.waiting == 0 && p.rt.Stalled != nil {
		p.rt.Stalled(p.consumer.Name, nil)
	}
}
