package handlertest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
)

// CheckProcess fails the test unless a process of several steps ends well, whichever step fails or is repeated.
//
// It calls start, lets the time within pass, and calls check, which asserts that the process is either done or undone.
// start resets your mocks, and begins the process with [Kit.Publish], or with [Kit.Request] and [Kit.Follow].
//
// It does that first with no fault, and notes the handlers that run. Then each of those in turn fails for good, and then
// is down for the whole time and gets as long again to recover. All of these runs are made once more with every
// step repeated, by a failure on each side of its commit. Each run starts from the tables as they are now, and so does what follows.
//
// mustSucceed names the consumers that have nothing to fall back on. They are only down and repeated.
func (k *Kit) CheckProcess(within time.Duration, start, check func(), mustSucceed ...string) {
	k.t.Helper()
	for _, name := range mustSucceed {
		k.consumer(name)
	}
	restoreTables, consumers, elapsed := k.snapshot(), k.consumers, k.elapsed
	play := func(t *trial) {
		k.t.Helper()
		k.trial, k.consumers = t, t.meddleWith(consumers)
		defer func(failedBefore bool) {
			if k.t.Failed() && !failedBefore {
				k.t.Errorf("the process did not end well when %s", t)
				k.t.FailNow()
			}
		}(k.t.Failed())

		start()
		k.Advance(within)
		if t.isDown() {
			t.recover()
			k.Advance(within)
		}
		require.Empty(k.t, k.Text(`SELECT coalesce(string_agg(consumer || ': ' || cause, '; '), '') FROM millrace_waiting_keys`),
			"messages are still waiting")
		check()
		restoreTables()
		k.trial, k.consumers, k.elapsed = nil, consumers, elapsed
	}

	calm := &trial{}
	play(calm)
	require.NotEmpty(k.t, calm.ran, "no handler ran. Does start follow what its request emits?")
	play(&trial{repeats: true})
	for _, s := range calm.ran {
		for _, err := range []error{handlers.Permanent(errInjected), handlers.Outage(errInjected)} {
			if failure.IsOutage(err) || !slices.Contains(mustSucceed, s.consumer) {
				play(&trial{failing: s, err: err})
				play(&trial{failing: s, err: err, repeats: true})
			}
		}
	}
}

// errInjected may park a message. Whether the process has ended well all the same is for the test's check to say.
var errInjected = errors.New("a failure that CheckProcess injected")

// step is one handler.
type step struct{ consumer, eventType string }

// trial is one run of a process.
type trial struct {
	failing step
	err     error
	repeats bool

	mu        sync.Mutex
	recovered bool
	ran       []step
	repeated  sync.Map // has each side of each commit that has failed
}

func (t *trial) String() string {
	what := "no step failed"
	if t.isDown() {
		what = fmt.Sprintf("%s was down at %s", t.failing.consumer, t.failing.eventType)
	} else if t.err != nil {
		what = fmt.Sprintf("%s failed for good at %s; it may need OnGiveUp", t.failing.consumer, t.failing.eventType)
	}
	if t.repeats {
		return "every step was repeated, and " + what
	}
	return what
}

func (t *trial) isDown() bool { return failure.IsOutage(t.err) }

func (t *trial) recover() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recovered = true
}

// enter notes that a step runs, and returns the error that it gets in place of that.
func (t *trial) enter(s step) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(t.ran, s) {
		t.ran = append(t.ran, s)
	}
	if s != t.failing || t.recovered {
		return nil
	}
	return handlers.NoEffect(t.err)
}

// meddleWith returns copies of the consumers whose handlers first ask the trial.
func (t *trial) meddleWith(consumers []handlers.Consumer) (copies []handlers.Consumer) {
	for _, c := range consumers {
		c.Handlers = slices.Clone(c.Handlers)
		for i, own := range c.Handlers {
			s := step{c.PresentName, own.GoType.Name()}
			if own.Call != nil {
				c.Handlers[i].Call = func(ctx context.Context, j *job.Job) (any, error) {
					if err := t.enter(s); err != nil {
						return nil, err
					}
					return own.Call(ctx, j)
				}
				continue
			}
			c.Handlers[i].Apply = func(ctx context.Context, jobs []*job.Job) error {
				if err := t.enter(s); err != nil {
					return err
				}
				return own.Apply(ctx, jobs)
			}
		}
		copies = append(copies, c)
	}
	return copies
}

// guard fails each message once before its commit and once after, in a trial that repeats.
func (t *trial) guard() fault {
	if t == nil || !t.repeats {
		return nil
	}
	return func(c handlers.Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware {
		once := func(side string) func(*message.Message) bool {
			return func(msg *message.Message) bool {
				_, seen := t.repeated.LoadOrStore([3]string{c.Name, consume.MarkerOf(msg).ID, side}, true)
				return !seen
			}
		}
		return func(handler message.HandlerFunc) message.HandlerFunc {
			return failAfter(standard(failAfter(handler, once("before"))), once("after"))
		}
	}
}
