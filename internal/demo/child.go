package demo

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"

	"example.com/millrace/internal/embedded"
)

// child is a worker, seen from its parent.
type child struct {
	cmd    *exec.Cmd
	log    bytes.Buffer
	ready  chan struct{}
	exited chan struct{}

	steps atomic.Int64
	busy  atomic.Int64 // messages delivered and not finished
}

// director hears of each step in order, and must not block. It may return a
// hold, for which the worker waits at that checkpoint.
type director func(p *child, s step) (hold func() (drop bool))

func spawn(j job, direct director) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &child{
		cmd:    exec.Command(self, "demo", "worker"),
		ready:  make(chan struct{}),
		exited: make(chan struct{}),
	}
	p.cmd.Env = append(os.Environ(), "PGAPPNAME="+j.Settings.TopicPrefix)
	p.cmd.Stderr = &p.log
	if j.Settings.LogLevel <= slog.LevelDebug {
		p.cmd.Stderr = os.Stderr
	}
	embedded.Detach(p.cmd)
	stdin, err := p.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}

	var writing sync.Mutex
	replies := json.NewEncoder(stdin)
	_ = replies.Encode(j) // a worker that has died is noticed below
	answer := func(r reply) {
		writing.Lock()
		defer writing.Unlock()
		_ = replies.Encode(r)
	}
	go func() {
		defer close(p.exited)
		for steps := json.NewDecoder(stdout); ; {
			var s step
			if steps.Decode(&s) != nil {
				_ = p.cmd.Wait() // it was killed, or its log says why
				return
			}
			p.note(s)
			hold := direct(p, s)
			go func() { answer(reply{s.Seq, hold != nil && hold()}) }()
		}
	}()
	return p, nil
}

func (p *child) note(s step) {
	p.steps.Add(1)
	switch s.Point {
	case ready:
		close(p.ready)
	case delivered:
		p.busy.Add(1)
	case finished:
		p.busy.Add(-1)
	}
}

// await waits for a signal, unless the worker or ctx ends first.
func (p *child) await(ctx context.Context, signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-p.exited:
		return p.failure()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (p *child) failure() error {
	log := p.log.Bytes()
	return fmt.Errorf("a worker ended with %s: %s", p.cmd.ProcessState, log[max(0, len(log)-1500):])
}

func (p *child) gone() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

func (p *child) kill() {
	_ = p.cmd.Process.Kill() // it may be gone
	<-p.exited
}

// stop lets the worker drain, where there are signals.
func (p *child) stop(ctx context.Context) {
	if p.cmd.Process.Signal(syscall.SIGTERM) == nil {
		select {
		case <-p.exited:
		case <-ctx.Done():
		}
	}
	p.kill()
}
