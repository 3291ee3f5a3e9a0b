package demo

import (
	"context"
	"math/rand/v2"
	"time"

	"example.com/millrace/app/embedded"
	"example.com/millrace/internal/pause"
)

// havoc is what the chaos test strikes at.
type havoc struct {
	random   *rand.Rand
	stage    *stage
	targets  []target
	replicas [3]replica
	fired    map[string]int
}

type target struct {
	name   string
	server *embedded.Server
	proxy  *embedded.Proxy
}

type replica struct {
	job     job
	process *process
}

// strike waits a moment and causes one fault. It does not wait for a recovery,
// so faults overlap.
func (h *havoc) strike(ctx context.Context) (err error) {
	if !pause.For(ctx, time.Duration(300+h.random.IntN(2000))*time.Millisecond) {
		return context.Cause(ctx)
	}
	if err := h.checkAlive(); err != nil {
		return err
	}
	r, t := &h.replicas[h.random.IntN(len(h.replicas))], h.targets[h.random.IntN(len(h.targets))]
	var kind string
	switch roll := h.random.IntN(100); {
	case roll < 30:
		kind = "SIGKILL"
		r.process.kill()
		err = h.respawn(r)
	case roll < 45:
		kind = "SIGSTOP"
		// From half a second to longer than any timeout.
		frozen, d := r.process.cmd.Process, 500*time.Millisecond<<h.random.IntN(7)
		err = embedded.Freeze(frozen, true)
		time.AfterFunc(d, func() { _ = embedded.Freeze(frozen, false) }) // it may have been killed since
	case roll < 55:
		kind = "rolling restart"
		for i := 0; i < len(h.replicas) && err == nil; i++ {
			r := &h.replicas[i]
			grace, cancel := context.WithTimeout(ctx, 2*time.Second)
			r.process.stop(grace)
			if err = h.respawn(r); err == nil {
				_ = r.process.await(grace, r.process.ready) // roll on if it is slow
			}
			cancel()
		}
	case roll < 78:
		kind = "cut " + t.name + " connections"
		t.proxy.Cut()
	case roll < 88 || len(h.fired) < 3: // crash only after three other kinds: RabbitMQ may not recover a queue that it has only just created
		kind = "silent " + t.name + " connections"
		t.proxy.Silence()
	default:
		kind = t.name + " crash"
		err = t.server.Restart(ctx)
	}
	h.fired[kind]++
	progress("%s %s", time.Now().Format(time.TimeOnly), kind)
	return err
}

func (h *havoc) respawn(r *replica) error {
	p, err := spawn(r.job, func(*process, step) func() bool { return nil })
	if err == nil {
		r.process, h.stage.processes = p, append(h.stage.processes, p)
	}
	return err
}

// checkAlive fails if a replica has ended by itself.
func (h *havoc) checkAlive() error {
	for _, r := range h.replicas {
		if r.process.gone() {
			return r.process.failure()
		}
	}
	return nil
}

func (h *havoc) close() {
	for _, t := range h.targets {
		t.proxy.Cut() // silent connections may hold locks
		defer t.proxy.Close()
	}
	if h.stage != nil {
		h.stage.close()
	}
}
