package operator

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/manage"
)

// Status is the state of the whole service.
type Status struct {
	Brokers   []string         `json:"brokers"` // the current one first
	Consumers []ConsumerStatus `json:"consumers"`
	Outbox    []Unsent         `json:"outbox"`
	Timers    TimerSummary     `json:"timers"`

	// Causes holds the five largest groups of dead letters.
	Causes []Cause `json:"causes"`

	// GivenUp holds the latest five messages that were given up in the last day.
	GivenUp []Processed `json:"givenUp"`

	// Keys holds, for each consumer, the keys that wait because something has failed.
	Keys []Trouble `json:"keys"`

	// Unchecked lists what could not be seen to be right.
	Unchecked []string `json:"unchecked"`

	// CountsSince is set if the counts cover less than an hour. They begin again when PostgreSQL crashes or fails over.
	CountsSince *time.Time `json:"countsSince,omitempty"`
}

// ConsumerStatus counts over the last hour, except where a field says otherwise.
type ConsumerStatus struct {
	Name        string    `json:"name"`
	Topic       string    `json:"topic"`
	PerSecond   float64   `json:"perSecond"` // over the last minute
	Applied     int64     `json:"applied"`
	Duplicates  int64     `json:"duplicates"`
	GivenUp     int64     `json:"givenUp"`
	Skipped     int64     `json:"skipped"` // by OnlyIf
	Retries     int64     `json:"retries"`
	Lost        int64     `json:"lost"`        // dropped by the broker before they were read, at least
	DeadLetters int64     `json:"deadLetters"` // now
	Unhandled   int64     `json:"unhandled"`   // those of them whose type nobody has decided about
	Backlogs    []Backlog `json:"backlogs"`    // now, in the order of Status.Brokers

	// Waiting counts the messages that are stored in the database to run later. These are as of now.
	Waiting              int64   `json:"waiting"`
	OldestWaitingSeconds float64 `json:"oldestWaitingSeconds"`
	Paused               bool    `json:"paused"`

	// Ignored counts the events of types that the consumer does not handle. IgnoredTypes has up to 20 of those types.
	Ignored      int64    `json:"ignored"`
	IgnoredTypes TypeList `json:"ignoredTypes"`

	// Replicas names those that run the consumer. PerMinute counts its finished messages, the latest minute last.
	Replicas  []string `json:"replicas"`
	PerMinute []int64  `json:"perMinute"`

	// Problem is why the consumer is not making progress now, or empty.
	Problem      string     `json:"problem"`
	ProblemSince *time.Time `json:"problemSince,omitempty"`

	inHand int64 // the messages that replicas have taken, and that the broker does not count
}

// TypeList holds event types as their producers wrote them.
type TypeList []string

func (l TypeList) String() string { return printable.Text(strings.Join(l, ", ")) }

// Status returns within a few seconds. A broker's failure is part of the answer.
// If the database fails, it returns that error, with what the brokers have said.
func (o *Operator) Status(ctx context.Context) (Status, error) {
	backlogs := make([][]Backlog, len(o.svc.Brokers))
	var asking sync.WaitGroup
	for b, broker := range o.svc.Brokers {
		asking.Go(func() { backlogs[b] = o.backlogs(ctx, broker) })
	}
	s, err := operate.Promptly(ctx, o.readStatus)
	if err != nil {
		s = Status{}
		for _, c := range o.svc.Consumers {
			s.Consumers = append(s.Consumers, ConsumerStatus{Name: c.Name, Topic: c.Topic, inHand: o.svc.InHand(c)})
		}
	}
	for i, group := range s.Causes {
		s.Causes[i].Consumer = o.svc.PresentName(group.Consumer)
	}
	for i, p := range s.GivenUp {
		s.GivenUp[i].Consumer = o.svc.PresentName(p.Consumer)
	}
	for i, trouble := range s.Keys {
		s.Keys[i].Consumer = o.svc.PresentName(trouble.Consumer)
	}
	asking.Wait()

	s.Brokers = make([]string, len(o.svc.Brokers))
	for i := range s.Consumers {
		s.Consumers[i].Name = o.svc.PresentName(s.Consumers[i].Name)
		s.Consumers[i].Backlogs = make([]Backlog, len(o.svc.Brokers))
	}
	for b, broker := range o.svc.Brokers {
		s.Brokers[b] = broker.String()
		for i, backlog := range backlogs[b] { // The registered consumers come first, in their order.
			if backlog.Messages != nil && manage.Of(broker).LeavesOutHeld() {
				*backlog.Messages += s.Consumers[i].inHand
				s.Consumers[i].inHand = 0
				backlog.AtLeast = err != nil
			}
			s.Consumers[i].Backlogs[b] = backlog
		}
	}
	s.Unchecked = s.unchecked()
	return s, o.svc.Explain(err)
}

// readStatus reads the database's part.
func (o *Operator) readStatus(ctx context.Context) (s Status, err error) {
	if s.Consumers, err = o.countOutcomes(ctx); err != nil {
		return s, err
	}
	if err := o.findProblems(ctx, s.Consumers); err != nil {
		return s, err
	}
	if err := o.findWaiting(ctx, &s); err != nil {
		return s, err
	}
	if err := o.findGone(ctx, &s); err != nil {
		return s, err
	}
	if s.Outbox, err = o.unsent(ctx); err != nil {
		return s, err
	}
	if s.GivenUp, err = o.latestGivenUp(ctx); err != nil {
		return s, err
	}
	if s.Causes, err = o.Causes(ctx, Filter{Limit: 5}); err != nil {
		return s, err
	}
	err = o.svc.DB.QueryRowContext(ctx, `
		SELECT CASE WHEN since > now() - interval '59 minutes' THEN since END
		FROM least(now(), (SELECT at FROM millrace_consumer_activity WHERE id = 0),
		           (SELECT min(at) FROM millrace_consumer_activity WHERE count > 0)) AS since`).
		Scan(&s.CountsSince)
	return s, err
}

// countOutcomes gives a row to each consumer, and to one that is no longer registered but has dead letters.
func (o *Operator) countOutcomes(ctx context.Context) ([]ConsumerStatus, error) {
	var names, topics []string
	for _, c := range o.svc.Consumers {
		names = append(names, c.Name)
		topics = append(topics, c.Topic)
	}
	return postgres.Select(ctx, o.svc.DB, func(c *ConsumerStatus) []any {
		return []any{
			&c.Name, &c.Topic, &c.PerSecond, &c.Applied, &c.Duplicates, &c.GivenUp, &c.Skipped,
			&c.Retries, &c.Lost, &c.DeadLetters, &c.Unhandled, &c.Ignored,
			(*pq.StringArray)(&c.IgnoredTypes), (*pq.StringArray)(&c.Replicas), (*pq.Int64Array)(&c.PerMinute),
		}
	}, `
		WITH minutes AS (
			SELECT consumer, outcome, floor(extract(epoch FROM now() - at) / 60)::int AS ago, sum(count) AS count,
			       outcome NOT IN ('retried', 'waited', 'stored', 'lost') AS finished
			FROM millrace_consumer_activity WHERE count > 0 AND at > now() - interval '1 hour' GROUP BY 1, 2, 3),
		ignored_types AS (
			SELECT consumer, type, row_number() OVER (PARTITION BY consumer ORDER BY max(at) DESC) AS place
			FROM millrace_consumer_activity, unnest(types) AS type
			WHERE count > 0 AND outcome = 'ignored' AND at > now() - interval '1 hour' GROUP BY 1, 2)
		SELECT consumer, coalesce(topic, ''), coalesce(recent, 0) / 60.0, coalesce(applied, 0), coalesce(duplicates, 0),
		       coalesce(given_up, 0), coalesce(skipped, 0),
		       coalesce(retries, 0), coalesce(lost, 0), coalesce(parked, 0), coalesce(unhandled, 0), coalesce(ignored, 0),
		       ARRAY(SELECT type FROM ignored_types WHERE consumer = c.consumer AND place <= 20 ORDER BY type),
		       ARRAY(SELECT replica FROM millrace_consumer_replicas
		             WHERE consumer = c.consumer AND seen_at > now() - interval '10 seconds' ORDER BY replica),
		       ARRAY(SELECT coalesce(sum(count), 0) FROM generate_series(0, 59) AS minute
		             LEFT JOIN minutes m ON m.consumer = c.consumer AND ago = minute AND finished
		             GROUP BY minute ORDER BY minute DESC)
		FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS c (consumer, topic, n)
		FULL JOIN (
			SELECT consumer, count(*) AS parked, count(*) FILTER (WHERE starts_with(reason, $3)) AS unhandled
			FROM millrace_dead_letters GROUP BY consumer) d USING (consumer)
		LEFT JOIN (
			SELECT consumer,
				sum(count) FILTER (WHERE finished AND ago <= 0) AS recent,
				sum(count) FILTER (WHERE outcome = 'applied') AS applied,
				sum(count) FILTER (WHERE outcome = 'duplicate') AS duplicates,
				sum(count) FILTER (WHERE outcome = 'given up') AS given_up,
				sum(count) FILTER (WHERE outcome = 'skipped') AS skipped,
				sum(count) FILTER (WHERE outcome IN ('retried', 'waited')) AS retries,
				sum(count) FILTER (WHERE outcome = 'ignored') AS ignored,
				sum(count) FILTER (WHERE outcome = 'lost') AS lost
			FROM minutes GROUP BY consumer) a USING (consumer)
		ORDER BY n, consumer`, names, topics, deadletter.Unhandled)
}
