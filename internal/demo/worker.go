package demo

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/orders"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/process"
)

// A worker is the service in a child process. It reads a job from standard
// input, and writes a step to standard output at each checkpoint, where it waits
// for its parent's reply. So the parent can kill it at an exact point.

type job struct {
	Settings    process.Settings
	Mode        mode
	Checkpoints bool
	ReceiptURL  string
	CarrierURL  string    // set by chaos only, if it is asked to
	Build       *build    // set by chaos only
	Bench       contender // set by the benchmark only
}

type point string

const (
	ready     point = "ready"
	delivered point = "delivered"
	started   point = "started" // past any check for duplicates, before the handler
	handled   point = "handled" // before the commit
	committed point = "committed"
	finished  point = "finished" // about to be acked, or tried again
	acked     point = "acked"
)

type step struct {
	Seq      int
	Point    point
	Consumer string
	Key      string
	Amount   int64
	Skipped  bool // the handler did not run for this message alone
}

type reply struct {
	Seq  int
	Drop bool // ack the delivery without handling it
}

func (j job) modules() []handlers.Module {
	modules := []handlers.Module{orders.Module(), payments.Module(j.ReceiptURL)}
	if j.CarrierURL != "" {
		modules = append(modules, shippingTo(j.CarrierURL))
	}
	if j.auditsMore() {
		modules = append(modules, reminders, j.Build.Edits.Module())
	}
	return modules
}

// auditsMore reports whether the job has the modules that put waits, timers and deploys in the way of faults.
func (j job) auditsMore() bool { return j.Build != nil && j.Mode == idempotent }

type workerCmd struct{}

func (workerCmd) Run(ctx context.Context) error {
	input := json.NewDecoder(os.Stdin)
	var j job
	if err := input.Decode(&j); err != nil {
		return err
	}
	p := &parent{output: json.NewEncoder(os.Stdout), waiting: map[int]chan reply{}}
	go p.listen(input)
	if j.Bench != "" {
		return runContender(ctx, j, p)
	}

	s, err := process.New(j.Settings, j.modules(), slog.Default())
	if err != nil {
		return err
	}
	defer s.Close()
	if j.auditsMore() && j.Build.Bad {
		s.Runtime.Middleware = append(s.Runtime.Middleware, failEverything)
	}
	if j.Checkpoints || j.Mode != idempotent { // Otherwise it runs just as serve does.
		s.Runtime.Guard = func(c handlers.Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware {
			return func(handler message.HandlerFunc) message.HandlerFunc {
				if !j.Checkpoints {
					noCheckpoint := func(next message.HandlerFunc) message.HandlerFunc { return next }
					return assemble(j.Mode, s, c, standard, noCheckpoint, handler)
				}
				return p.aroundAll(c, assemble(j.Mode, s, c, standard, p.afterCommit, p.aroundHandler(handler)))
			}
		}
	}
	return s.Run(ctx, func() { p.report(step{}, ready) })
}

type parent struct {
	mu      sync.Mutex
	output  *json.Encoder
	seq     int
	waiting map[int]chan reply
}

func (p *parent) listen(input *json.Decoder) {
	for {
		var r reply
		if input.Decode(&r) != nil {
			os.Exit(1) // the parent is gone
		}
		p.mu.Lock()
		p.waiting[r.Seq] <- r
		delete(p.waiting, r.Seq)
		p.mu.Unlock()
	}
}

func (p *parent) report(s step, at point) reply {
	answer := make(chan reply, 1)
	p.mu.Lock()
	p.seq++
	s.Seq = p.seq
	s.Point = at
	p.waiting[p.seq] = answer
	_ = p.output.Encode(s) // listen notices if the parent is gone
	p.mu.Unlock()
	return <-answer
}

type stepKey struct{}

func stepOf(msg *message.Message) *step { return msg.Context().Value(stepKey{}).(*step) }

func (p *parent) aroundAll(c handlers.Consumer, next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		var body struct{ Amount int64 }
		_ = json.Unmarshal(msg.Payload, &body) // The consumer has decoded it already
		s := step{Consumer: c.Name, Key: consume.MarkerOf(msg).ID, Amount: body.Amount, Skipped: true}
		defer func() { p.report(s, finished) }()
		if p.report(s, delivered).Drop {
			return nil, nil
		}
		ack := consume.AckOf(msg)
		asDelivered, toBroker := s, *ack
		*ack = func() {
			toBroker()
			go p.report(asDelivered, acked)
		}
		msg.SetContext(context.WithValue(msg.Context(), stepKey{}, &s))
		return next(msg)
	}
}

func (p *parent) aroundHandler(handler message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		s := stepOf(msg)
		s.Skipped = false
		p.report(*s, started)
		emitted, err := handler(msg)
		if err == nil {
			p.report(*s, handled)
		}
		return emitted, err
	}
}

func (p *parent) afterCommit(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		emitted, err := next(msg)
		if err == nil {
			p.report(*stepOf(msg), committed)
		}
		return emitted, err
	}
}
