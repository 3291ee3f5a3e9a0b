package demo

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/citus"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/process"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

// These are the sample's consumers. Faults are aimed at the charger.
const (
	placer  = "orders.place"
	charger = "payments.charge"
	settler = "orders.settle"
)

// stage is where one run takes place: a schema, topics and workers of its own.
type stage struct {
	job     job
	service *process.Process // never run: for its pool, its broker and its names
	db      *sql.DB
	broker  *pubsub.Broker
	drop    func() error

	main      *child
	processes []*child
	rivalled  bool // the rival's group exists
	kills     int

	direct atomic.Pointer[director]          // decides where the workers are held
	watch  func(worker, what string, s step) // optional; set before the first worker
}

func newStage(ctx context.Context, on *servers, j job) (_ *stage, err error) {
	name := "demo-" + strings.ToLower(rand.Text()[:8])
	j.Settings = on.settings
	c := &j.Settings
	c.ServiceName = name
	c.TopicPrefix = name + "."
	c.Consumers = nil
	c.HTTPAddr, c.AdminAddr = "127.0.0.1:0", "127.0.0.1:0"
	c.APIToken, c.AdminToken = "", ""
	s := &stage{}
	if c.DatabaseURL, s.drop, err = embedded.NewSchema(ctx, c.DatabaseURL, "demo"); err != nil {
		return nil, fmt.Errorf("DATABASE_URL: %w", err)
	}
	s.job = j
	if s.service, err = process.New(j.Settings, j.modules(), slog.New(slog.DiscardHandler)); err != nil {
		return nil, errors.Join(err, s.drop())
	}
	s.db, s.broker = s.service.Runtime.DB.Pool(), s.service.Brokers[0]
	if err = s.service.Migrate(ctx); err == nil {
		_, err = s.db.ExecContext(ctx, auditTables)
	}
	if err == nil && j.Bench != "" {
		_, err = s.db.ExecContext(ctx, benchTables)
	}
	if err == nil && on.cluster != nil {
		err = citus.Distribute(ctx, s.db, s.service.Parts().Config.Modules, io.Discard)
	}
	if err == nil {
		err = s.service.Declare(ctx)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// close removes all that the stage made, also after Ctrl-C.
func (s *stage) close() {
	for _, p := range s.processes {
		p.kill()
	}
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	groups := map[string][]string{}
	for _, c := range s.service.Runtime.Consumers {
		if c.Schedule != nil {
			continue
		}
		groups[c.Topic] = append(groups[c.Topic], s.service.Group(c))
		if s.rivalled {
			groups[c.Topic] = append(groups[c.Topic], s.rivalName()+"."+c.Name)
		}
	}
	_ = s.broker.Ping(ctx) // This replaces the connections that a fault cut while they were idle.
	var err error
	for topic, names := range groups {
		if err == nil {
			err = manage.Of(s.broker).Delete(ctx, topic, names...)
		}
	}
	s.service.Close()
	if err := errors.Join(err, s.drop()); err != nil {
		progress("Not everything named %s could be removed: %v", s.job.Settings.ServiceName, err)
	}
}

func (s *stage) rivalName() string { return s.job.Settings.ServiceName + "-rival" }

// launch starts a worker and waits until it is ready.
func (s *stage) launch(ctx context.Context, name string, j job) (*child, error) {
	if url := j.Settings.BrokerURL; strings.HasPrefix(url, "kafka") && j.Checkpoints {
		// The successor of a killed worker then takes over at once.
		j.Settings.BrokerURL = withOption(url, "instance_id="+name)
	}
	p, err := spawn(j, func(p *child, at step) func() bool {
		direct := s.direct.Load()
		var hold func() bool
		if direct != nil {
			hold = (*direct)(p, at)
		}
		s.tell(name, string(at.Point), at)
		return hold
	})
	if err != nil {
		return nil, err
	}
	s.processes = append(s.processes, p)
	return p, p.await(ctx, p.ready)
}

func (s *stage) tell(worker, what string, at step) {
	if s.watch != nil {
		s.watch(worker, what, at)
	}
}

func (s *stage) start(ctx context.Context) (err error) {
	s.main, err = s.launch(ctx, "A", s.job)
	return err
}

// crash kills the worker, and starts another.
func (s *stage) crash(ctx context.Context) error {
	s.main.kill()
	s.kills++
	s.tell("A", "killed", step{Consumer: charger})
	return s.start(ctx)
}

// trap holds the nth step that matches, until release is called or ctx ends.
func (s *stage) trap(
	ctx context.Context, consumer string, at point, nth int64,
) (caught <-chan struct{}, release func()) {
	held, release := context.WithCancel(ctx)
	signal := make(chan struct{})
	var seen atomic.Int64
	s.direct.Store(new(director(func(_ *child, st step) func() bool {
		if st.Consumer != consumer || st.Point != at || seen.Add(1) != nth {
			return nil
		}
		close(signal)
		return func() bool { <-held.Done(); return false }
	})))
	return signal, release
}

// body is any of the sample's events, as another service would send it.
type body struct {
	EventID    string    `json:"eventId"`
	Type       string    `json:"type"`
	OccurredAt time.Time `json:"occurredAt,omitzero"`
	OrderID    string    `json:"orderId,omitempty"`
	WalletID   string    `json:"walletId"`
	Amount     int64     `json:"amount"`
}

func (s *stage) send(ctx context.Context, topic string, bodies ...body) error {
	msgs := make([]*message.Message, len(bodies))
	for i, b := range bodies {
		payload, err := json.Marshal(b)
		if err != nil {
			return err
		}
		msgs[i] = message.NewMessageWithContext(ctx, b.EventID, payload)
		msgs[i].Metadata[event.Key] = b.WalletID
	}
	return s.broker.Publish(topic, msgs...)
}

// waiting counts the outbox's rows, the stored messages and the backlogs, but for one consumer's.
func (s *stage) waiting(ctx context.Context, except string) (total int64, err error) {
	err = s.db.QueryRowContext(ctx, `
		SELECT (SELECT count(*) FROM millrace_outbox) + (SELECT count(*) FROM millrace_waiting_messages WHERE key <> 'ticks')`).Scan(&total)
	if err != nil {
		return 0, err
	}
	for _, c := range s.service.Runtime.Consumers {
		if c.Name != except && c.Schedule == nil {
			n, err := s.broker.Backlog(ctx, c.Topic, s.service.Group(c))
			if err != nil {
				return 0, err
			}
			total += n
		}
	}
	return total, nil
}

// settle waits until nothing moves. held messages are in a trap, and except's
// backlog does not count.
func (s *stage) settle(ctx context.Context, held int64, except string) error {
	for quiet, lastSteps := 0, int64(-1); quiet < 3; {
		if !pause.For(ctx, 30*time.Millisecond) {
			return context.Cause(ctx)
		}
		if s.main.gone() {
			return s.main.failure()
		}
		waiting, err := s.waiting(ctx, except)
		if err != nil {
			return err
		}
		var steps, busy int64
		for _, p := range s.processes {
			if !p.gone() {
				steps += p.steps.Load()
				busy += p.busy.Load()
			}
		}
		quiet++
		if waiting > 0 || busy > held || steps != lastSteps {
			quiet = 0
		}
		lastSteps = steps
	}
	return nil
}

// finish settles, and then makes sure with the worker stopped, since RabbitMQ
// does not count a message on its way to a consumer.
func (s *stage) finish(ctx context.Context) error {
	for {
		if err := s.settle(ctx, 0, ""); err != nil {
			return err
		}
		s.main.stop(ctx)
		if waiting, err := s.waiting(ctx, ""); err != nil || waiting == 0 {
			return err
		}
		if err := s.start(ctx); err != nil {
			return err
		}
	}
}

// perform runs script on a new stage with one worker and some wallets, and cleans up.
func perform(ctx context.Context, on *servers, j job, wallets int, script func(context.Context, *stage) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 2*time.Minute,
		errors.New("a run did not finish in two minutes; LOG_LEVEL=debug shows the workers' logs"))
	defer cancel()
	j.Checkpoints = true
	s, err := newStage(ctx, on, j)
	if err != nil {
		return err
	}
	defer s.close()
	if err := s.openWallets(ctx, wallets, pocketMoney); err != nil {
		return err
	}
	if err := s.start(ctx); err != nil {
		return err
	}
	return script(ctx, s)
}
