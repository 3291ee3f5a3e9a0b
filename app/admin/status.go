package admin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"example.com/millrace/internal/timers"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub/outbox"
	"github.com/lib/pq"
)

// Status is the state of the whole service.
type Status struct {
	Brokers   []string         `json:"brokers"` // the current one first
	Consumers []ConsumerStatus `json:"consumers"`
	Outbox    []outbox.Waiting `json:"outbox"`
	Timers    timers.Summary   `json:"timers"`
}

// ConsumerStatus counts over the last hour, except where a field says otherwise.
type ConsumerStatus struct {
	Name        string    `json:"name"`
	Topic       string    `json:"topic"`
	PerSecond   float64   `json:"perSecond"` // over the last minute
	Applied     int64     `json:"applied"`
	Duplicates  int64     `json:"duplicates"`
	Retries     int64     `json:"retries"`
	Lost        int64     `json:"lost"`        // dropped by the broker before they were read, at least
	DeadLetters int64     `json:"deadLetters"` // now
	Backlogs    []Backlog `json:"backlogs"`    // now, in the order of Status.Brokers

	// Waiting counts the messages that have been taken from the broker and not finished, and that the
	// backlog leaves out. Stored is those of them that are in the database. These are as of now.
	Waiting              int64   `json:"waiting"`
	Stored               int64   `json:"stored"`
	OldestWaitingSeconds float64 `json:"oldestWaitingSeconds"`
	Paused               bool    `json:"paused"`

	// Ignored counts the events of types that the consumer does not handle. IgnoredTypes has up to 20 of those types.
	Ignored      int64    `json:"ignored"`
	IgnoredTypes TypeList `json:"ignoredTypes"`

	// Problem is why the consumer is not making progress now, or empty.
	Problem      string     `json:"problem"`
	ProblemSince *time.Time `json:"problemSince,omitempty"`
}

// TypeList holds event types as their producers wrote them.
type TypeList []string

func (l TypeList) String() string { return Printable(strings.Join(l, ", ")) }

// Backlog is what waits on one broker. Messages is null if the broker could not say.
type Backlog struct {
	Broker   string `json:"broker"`
	Messages *int64 `json:"messages"`
	Error    string `json:"error,omitempty"`
}

func (b Backlog) String() string {
	if b.Messages == nil {
		return "unknown"
	}
	return fmt.Sprint(*b.Messages)
}

// Status fails if the database does. A broker's failure is part of the answer.
func (o *Operator) Status(ctx context.Context) (s Status, err error) {
	var names, topics []string
	for _, c := range o.Consumers {
		names, topics = append(names, c.Name), append(topics, c.Topic)
	}
	// Dead letters of a consumer that is no longer registered get a row too.
	s.Consumers, err = postgres.Select(ctx, o.db(), func(c *ConsumerStatus) []any {
		return []any{&c.Name, &c.Topic, &c.PerSecond, &c.Applied, &c.Duplicates, &c.Retries, &c.Lost, &c.DeadLetters,
			&c.Ignored, (*pq.StringArray)(&c.IgnoredTypes)}
	}, `
		SELECT consumer, coalesce(topic, ''), coalesce(recent, 0) / 60.0, coalesce(applied, 0), coalesce(duplicates, 0),
		       coalesce(retries, 0), coalesce(lost, 0), coalesce(parked, 0), coalesce(ignored, 0),
		       ARRAY(SELECT type FROM consumer_ignored
		             WHERE consumer = c.consumer AND seen_at > now() - interval '1 hour' ORDER BY type)
		FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS c (consumer, topic, n)
		FULL JOIN (SELECT consumer, count(*) AS parked FROM dead_letters GROUP BY consumer) d USING (consumer)
		LEFT JOIN (
			SELECT consumer,
				sum(count) FILTER (WHERE outcome NOT IN ('retried', 'waited', 'stored', 'lost') AND at > now() - interval '1 minute') AS recent,
				sum(count) FILTER (WHERE outcome = 'applied') AS applied,
				sum(count) FILTER (WHERE outcome = 'duplicate') AS duplicates,
				sum(count) FILTER (WHERE outcome IN ('retried', 'waited')) AS retries,
				sum(count) FILTER (WHERE outcome = 'ignored') AS ignored,
				sum(count) FILTER (WHERE outcome = 'lost') AS lost
			FROM consumer_activity WHERE at > now() - interval '1 hour' GROUP BY consumer) a USING (consumer)
		ORDER BY n, consumer`, names, topics)
	if err == nil {
		err = o.findProblems(ctx, s.Consumers)
	}
	if err == nil {
		err = o.findWaiting(ctx, &s)
	}
	if err != nil {
		return s, postgres.Explain(err)
	}
	if s.Outbox, err = outbox.Inspect(ctx, o.db()); err != nil {
		return s, err
	}

	ctx, cancel := context.WithTimeout(ctx, 4*time.Second)
	defer cancel()
	for i := range s.Consumers {
		s.Consumers[i].Backlogs = make([]Backlog, len(o.Brokers))
	}
	s.Brokers = make([]string, len(o.Brokers))
	var asking sync.WaitGroup
	for b, broker := range o.Brokers {
		s.Brokers[b] = broker.String()
		asking.Go(func() {
			for i, c := range o.Consumers {
				backlog := Backlog{Broker: broker.String()}
				if c.Topic == "" { // It has a schedule.
					backlog.Messages = new(int64)
				} else if n, err := broker.Backlog(ctx, c.Topic, o.Group(c)); err == nil {
					backlog.Messages = &n
				} else if !errors.Is(err, errors.ErrUnsupported) {
					backlog.Error = err.Error()
				}
				s.Consumers[i].Backlogs[b] = backlog
			}
		})
	}
	asking.Wait()
	return s, nil
}

// BrokerErrors returns the first error of each broker that had one.
func (s Status) BrokerErrors() (errs []string) {
	for b, name := range s.Brokers {
		for _, c := range s.Consumers {
			if cause := c.Backlogs[b].Error; cause != "" {
				errs = append(errs, name+": "+cause)
				break
			}
		}
	}
	return errs
}
