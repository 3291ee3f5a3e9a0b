package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"example.com/millrace/internal/erase"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
)

// Erasure says what to search for, and where.
type Erasure struct {
	Text                   erase.Text
	AlsoUnsure, AlsoUnread bool

	// Topics are all that the modules with no Emits send to. If it is empty, any topic may be one.
	Topics []string
}

// Search reads the database and the brokers, and changes nothing. It fails if a server is away, since
// waiting mends that. What can never be searched is among the findings. The operator must have a broker.
func (o *Operator) Search(ctx context.Context, e Erasure) (*erase.Search, error) {
	s := &erase.Search{
		Text: e.Text, DB: o.DB, Prefix: o.Brokers[0].Prefix(), Consumers: o.Consumers, Formats: o.Runtime.Formats,
		AlsoUnsure: e.AlsoUnsure, AlsoUnread: e.AlsoUnread,
	}
	var unstarted []string
	for _, broker := range o.Brokers {
		read, err := o.readersOn(ctx, broker)
		switch {
		case err != nil:
		case !broker.Keeps():
			o.countQueued(ctx, s, broker)
		case broker.InDatabase():
			unstarted = read.unstarted()
		default:
			err = o.searchTopics(ctx, s, broker, read, e.Topics)
		}
		if err != nil {
			return nil, fmt.Errorf("search %s: %w", broker, err)
		}
		if len(o.Brokers) == 1 && read.elsewhere() {
			const step = "To search it, name it in PREVIOUS_BROKER_URL."
			s.Add(erase.Finding{Place: "a broker that the service has read before", Kind: erase.OutOfReach, Stays: step}, "")
		}
	}
	return s, s.Database(ctx, unstarted)
}

// Erase removes what a search has found. The log of actions says that it did, and not what.
func (o *Operator) Erase(ctx context.Context, s *erase.Search) error {
	return o.record(ctx, &Action{Action: "erase", Subject: "a text"}, func() (string, error) {
		rows, records := s.Totals()
		return fmt.Sprintf("%d erased, %d marked on the broker", rows, records), s.Erase(ctx)
	})
}

// readers holds where each consumer of a topic stands on one broker, by topic.
type readers map[string][]backend.Span

// brokerPatience is how long a search waits for one answer of a broker.
const brokerPatience = 20 * time.Second

func spanOf(ctx context.Context, broker *pubsub.Broker, topic, group string) (backend.Span, error) {
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	return broker.Span(ctx, topic, group, time.Time{})
}

func (o *Operator) readersOn(ctx context.Context, broker *pubsub.Broker) (readers, error) {
	ping, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	if err := broker.Ping(ping); err != nil {
		return nil, err
	}
	if !broker.Keeps() {
		return nil, nil
	}
	found := readers{}
	for _, c := range o.Consumers {
		if c.Topic == "" {
			continue
		}
		span, err := spanOf(ctx, broker, c.Topic, o.Group(c))
		if err != nil {
			return nil, err
		}
		found[c.Topic] = append(found[c.Topic], span)
	}
	return found, nil
}

// unread reports whether some consumer has yet to come to a position.
func (r readers) unread(topic string, partition int32, position int64) bool {
	return slices.ContainsFunc(r[topic], func(span backend.Span) bool {
		return slices.ContainsFunc(span.Parts, func(p backend.Part) bool { return p.Partition == partition && p.Next <= position })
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
		if slices.ContainsFunc(spans, func(span backend.Span) bool { return span.Elsewhere }) {
			return true
		}
	}
	return false
}

// countQueued is for a broker that cannot be searched. It matters only while a queue holds something.
func (o *Operator) countQueued(ctx context.Context, s *erase.Search, broker *pubsub.Broker) {
	const why = "Its queues cannot be searched. They hold only what is still to be applied."
	s.Add(erase.Finding{Place: broker.String(), Kind: erase.OutOfReach, Stays: why}, "")
	ctx, cancel := context.WithTimeout(ctx, brokerPatience)
	defer cancel()
	for _, c := range o.Consumers {
		if c.Topic == "" {
			continue
		}
		backlog, err := broker.Backlog(ctx, c.Topic, o.Group(c))
		queued := erase.Finding{Place: "the queues of " + broker.String(), Kind: erase.NotSearched, Count: backlog}
		switch {
		case errors.Is(err, errors.ErrUnsupported):
		case err != nil:
			queued.Count, queued.Stays = 1, "Its backlog is unknown: "+oneLine(err.Error())
			s.Add(queued, c.PresentName)
		case backlog > 0:
			queued.Stays = "Erase again once they are applied."
			s.Add(queued, c.PresentName)
		}
	}
}

// maxUndeclared is how many records are read of topics that are not known to be the service's. A shared cluster may hold any number.
const maxUndeclared = 1_000_000

func (o *Operator) searchTopics(ctx context.Context, s *erase.Search, broker *pubsub.Broker, read readers, named []string) error {
	known, err := o.knownTopics(ctx)
	if err != nil {
		return err
	}
	known = append(known, named...)
	topics := known
	undeclared := o.modulesWithNoEmits()
	if len(undeclared) > 0 && len(named) == 0 {
		all, err := broker.Topics(ctx)
		if err != nil {
			return err
		}
		topics = slices.Concat(known, all)
	}

	allowance := int64(maxUndeclared)
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		skip := func(step string) {
			s.Add(erase.Finding{Place: "topics of " + broker.String(), Kind: erase.NotSearched, Count: 1, Stays: step}, topic)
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
			err = broker.Read(ctx, topic, span, func(r backend.Record) {
				s.Record(ctx, broker.String(), topic, r, read.unread(topic, r.Partition, r.Position))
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
func (o *Operator) knownTopics(ctx context.Context) ([]string, error) {
	topics, err := postgres.Select(ctx, o.DB, func(topic *string) []any { return []any{topic} },
		`SELECT topic FROM millrace_consumer_versions UNION SELECT topic FROM millrace_consumer_emits`)
	for _, c := range o.Consumers {
		topics = append(topics, c.Topic)
	}
	for _, e := range o.Runtime.Emits {
		topics = append(topics, e.Topic)
	}
	return slices.DeleteFunc(topics, func(topic string) bool { return topic == "" }), err
}

// modulesWithNoEmits names those that may send to any topic.
func (o *Operator) modulesWithNoEmits() (names []string) {
	for _, m := range o.Modules {
		runs := len(m.Consumers) > 0 || len(m.Routes) > 0 || m.Background != nil
		if runs && len(m.Emits) == 0 {
			names = append(names, m.Name)
		}
	}
	return names
}
