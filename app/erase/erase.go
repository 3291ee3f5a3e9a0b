// Package erase finds a text wherever the service keeps messages and answers, and removes what the promise does not need.
// The rows are searched here and not by PostgreSQL, so the text reaches no server's log.
//
// List [Module] among the service's modules, and then:
//
//	eraser := erase.New(operator.New(svc))
//	found, err := eraser.Search(ctx, erase.Request{Text: "ada@example.com"})
//	err = eraser.Erase(ctx, found)
package erase

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"example.com/millrace/app/erase/internal/match"
	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/topiclog"
)

// Eraser finds a text, and erases it.
type Eraser struct {
	op  *operator.Operator
	svc operate.Service
}

// New returns the eraser of op's service. That it has erased is in op's list of actions.
func New(op *operator.Operator) *Eraser { return &Eraser{op, operate.Of(op.Service())} }

// Request says what to search for, and where.
type Request struct {
	Text string // such as an email address

	AlsoUnsure bool // Also erase what would be [Doubtful], and may be someone else's.
	AlsoUnread bool // Also erase from the topics on sql:// that have no consumer.

	// Topics are all that the modules with no Emits send to. If it is empty, any topic may be one.
	Topics []string
}

// Search reads the database and the brokers, and changes nothing. It fails if a server is away, since
// waiting mends that. What can never be searched is among the findings.
func (e *Eraser) Search(ctx context.Context, r Request) (*Search, error) {
	text, err := match.NewText(r.Text)
	if err != nil {
		return nil, err
	}
	if err := e.checkEnvironment(ctx); err != nil {
		return nil, err
	}
	s := &Search{svc: e.svc, request: r, text: text}
	var unstarted []string
	for _, broker := range e.svc.Brokers {
		read, err := e.readersOn(ctx, broker)
		switch {
		case err != nil:
		case !manage.Of(broker).Keeps():
			e.countQueued(ctx, s, broker)
		case broker.InDatabase():
			unstarted = read.unstarted()
		default:
			err = e.searchTopics(ctx, s, broker, read, r.Topics)
		}
		if err != nil {
			return nil, fmt.Errorf("search %s: %w", broker, err)
		}
		if len(e.svc.Brokers) == 1 && read.elsewhere() {
			const step = "To search it, name it in PREVIOUS_BROKER_URL."
			s.add(Finding{Place: "a broker that the service has read before", Kind: OutOfReach, Stays: step}, "")
		}
	}
	return s, s.searchDatabase(ctx, unstarted)
}

// checkEnvironment fails unless the search would see all that the service sees.
// Under another TOPIC_PREFIX, it would look at other topics than the service's.
func (e *Eraser) checkEnvironment(ctx context.Context) error {
	switch {
	case e.svc.DB == nil:
		return service.ErrNoDatabase
	case len(e.svc.Brokers) == 0:
		return service.ErrNoBroker
	case !slices.ContainsFunc(e.svc.Config.Modules, func(m handlers.Module) bool { return m.Name == moduleName }):
		return errors.New("the service lacks the table of erased records; add erase.Module() to its modules, and migrate")
	}
	if err := e.op.Ping(ctx); err != nil {
		return err
	}
	return e.svc.CheckPrefix(ctx)
}

// Erase removes what a search has found. The log of actions says that it did, and not what.
func (e *Eraser) Erase(ctx context.Context, s *Search) error {
	_, err := e.op.Record(ctx, "erase", "a text", func() (string, error) {
		return fmt.Sprintf("%d erased, %d marked on the broker", len(s.rows), len(s.marks)), s.erase(ctx)
	})
	return err
}

// readers holds where each consumer of a topic stands on one broker, by topic.
type readers map[string][]topiclog.Span

// brokerPatience is how long a search waits for one answer of a broker.
const brokerPatience = 20 * time.Second

func spanOf(ctx context.Context, broker *pubsub.Broker, topic, group string) (topiclog.Span, error) {
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	return manage.Of(broker).Span(ctx, topic, group, time.Time{})
}

func (e *Eraser) readersOn(ctx context.Context, broker *pubsub.Broker) (readers, error) {
	ping, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	if err := broker.Ping(ping); err != nil {
		return nil, err
	}
	if !manage.Of(broker).Keeps() {
		return nil, nil
	}
	found := readers{}
	for _, c := range e.svc.Consumers {
		if c.Topic == "" {
			continue
		}
		span, err := spanOf(ctx, broker, c.Topic, e.svc.Group(c))
		if err != nil {
			return nil, err
		}
		found[c.Topic] = append(found[c.Topic], span)
	}
	return found, nil
}

// unread reports whether some consumer has yet to come to a position.
func (r readers) unread(topic string, partition int32, position int64) bool {
	return slices.ContainsFunc(r[topic], func(span topiclog.Span) bool {
		return slices.ContainsFunc(span.Parts, func(p topiclog.Part) bool { return p.Partition == partition && p.Next <= position })
	})
}

// unstarted lists the topics on sql:// of which some consumer has not read the first position.
func (r readers) unstarted() (topics []string) {
	for topic := range r {
		if r.unread(topic, 0, 1) {
			topics = append(topics, topic)
		}
	}
	return topics
}

func (r readers) elsewhere() bool {
	for _, spans := range r {
		if slices.ContainsFunc(spans, func(span topiclog.Span) bool { return span.Elsewhere }) {
			return true
		}
	}
	return false
}

// countQueued is for a broker that cannot be searched. It matters only while a queue holds something.
func (e *Eraser) countQueued(ctx context.Context, s *Search, broker *pubsub.Broker) {
	const why = "Its queues cannot be searched. They hold only what is still to be applied."
	s.add(Finding{Place: broker.String(), Kind: OutOfReach, Stays: why}, "")
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	for _, c := range e.svc.Consumers {
		if c.Topic == "" {
			continue
		}
		backlog, err := broker.Backlog(ctx, c.Topic, e.svc.Group(c))
		queued := Finding{Place: "the queues of " + broker.String(), Kind: NotSearched, Count: backlog}
		switch {
		case errors.Is(err, errors.ErrUnsupported):
		case err != nil:
			queued.Count, queued.Stays = 1, "Its backlog is unknown: "+printable.Line(err.Error())
			s.add(queued, c.PresentName)
		case backlog > 0:
			queued.Stays = "Erase again once they are applied."
			s.add(queued, c.PresentName)
		}
	}
}

// maxUndeclared is how many records are read of topics that are not known to be the service's. A shared cluster may hold any number.
const maxUndeclared = 1_000_000

func (e *Eraser) searchTopics(ctx context.Context, s *Search, broker *pubsub.Broker, read readers, named []string) error {
	known, err := e.knownTopics(ctx)
	if err != nil {
		return err
	}
	known = append(known, named...)
	topics := known
	undeclared := e.modulesWithNoEmits()
	if len(undeclared) > 0 && len(named) == 0 {
		all, err := manage.Of(broker).Topics(ctx)
		if err != nil {
			return err
		}
		topics = slices.Concat(known, all)
	}

	allowance := int64(maxUndeclared)
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		skip := func(step string) {
			s.add(Finding{Place: "topics of " + broker.String(), Kind: NotSearched, Count: 1, Stays: step}, topic)
		}
		span, err := spanOf(ctx, broker, topic, "")
		if err == nil && !slices.Contains(known, topic) {
			if span.Size() > allowance {
				skip("They are large, and a module with no Emits (" + strings.Join(undeclared, ", ") + ") may have sent to them. " +
					"Declare its Emits, or name each topic that it sends to with --topic.")
				continue
			}
			allowance -= span.Size()
		}
		if err == nil {
			err = manage.Of(broker).Read(ctx, topic, span, func(r backend.Record) {
				s.searchRecord(ctx, broker.String(), topic, r, read.unread(topic, r.Partition, r.Position))
			})
		}
		if errors.Is(err, backend.ErrRefused) {
			skip("This user may not read them. Erase again as one that may.")
		} else if err != nil {
			return err
		}
	}
	return nil
}

// knownTopics lists those that this build or an earlier one reads, or declares that it sends to.
func (e *Eraser) knownTopics(ctx context.Context) ([]string, error) {
	topics, err := postgres.Select(ctx, e.svc.DB, func(topic *string) []any { return []any{topic} },
		`SELECT topic FROM millrace_consumer_versions UNION SELECT topic FROM millrace_consumer_emits`)
	for _, c := range e.svc.Consumers {
		topics = append(topics, c.Topic)
	}
	for _, emission := range e.svc.Runtime.Emits {
		topics = append(topics, emission.Topic)
	}
	return slices.DeleteFunc(topics, func(topic string) bool { return topic == "" }), err
}

// modulesWithNoEmits names those that may send to any topic.
func (e *Eraser) modulesWithNoEmits() (names []string) {
	for _, m := range e.svc.Config.Modules {
		runs := len(m.Consumers) > 0 || len(m.Routes) > 0 || m.Background != nil
		if runs && len(m.Emits) == 0 {
			names = append(names, m.Name)
		}
	}
	return names
}
