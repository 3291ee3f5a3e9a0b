package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/internal/store/ledger/retire"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/manage"
)

// findGone gives a row to each consumer that the ledger has and this build lacks. In a rollout other replicas still run it.
func (o *Operator) findGone(ctx context.Context, s *Status) error {
	gone, err := retire.Gone(ctx, o.svc.DB, o.svc.Runtime.Ledger)
	for _, v := range gone {
		i := slices.IndexFunc(s.Consumers, func(c ConsumerStatus) bool { return c.Name == v.Consumer })
		if i < 0 {
			i = len(s.Consumers)
			s.Consumers = append(s.Consumers, ConsumerStatus{Name: v.Consumer})
		}
		c := &s.Consumers[i]
		c.Topic = v.Topic
		c.Problem = ""
		if running, err := o.runningVersions(ctx, v.Consumer); err != nil {
			return err
		} else if len(running) == 0 {
			c.Problem = "it is gone from the code; if it is not coming back, run: retire " + v.Consumer
		}
	}
	return err
}

// runningVersions returns the ledger's ids of what the consumer's replicas run. It has 0 for a replica that is too old to say.
func (o *Operator) runningVersions(ctx context.Context, consumer string) ([]int64, error) {
	return postgres.Select(ctx, o.svc.DB, func(id *int64) []any { return []any{id} }, `
		SELECT DISTINCT coalesce(version, 0) FROM millrace_consumer_replicas WHERE consumer = $1 AND seen_at > now() - interval '10 seconds'`, consumer)
}

func stillRunning(consumer string) error {
	return fmt.Errorf("a replica is still running %s; stop it first, and allow 10 s after a kill", consumer)
}

// Retirement is an operator's request to remove what a consumer has left.
type Retirement struct {
	Consumer string
	Force    bool // It goes ahead although messages are on their way to a topic that no other consumer reads.

	// Confirm, if set, is told what would be removed, before anything is.
	Confirm func(plan string) bool
}

// Retire removes what a consumer that is gone from the code has left: its place on the brokers, its pause and its schedule.
// Its waiting messages become dead letters. Its markers stay, in case it comes back.
func (o *Operator) Retire(ctx context.Context, r Retirement) (Action, error) {
	topics, err := o.retirable(ctx, r.Consumer)
	if err != nil {
		return Action{}, o.svc.Explain(err)
	}
	if slices.Contains(topics, "") && !r.Force {
		return Action{}, fmt.Errorf("%s is older than the ledger, so its topic is not known, and what is on its way to it cannot be counted. "+
			"Nothing was removed. If it has no backlog and no timers, add --force", r.Consumer)
	}
	var left []string
	for _, topic := range topics {
		pending, err := o.onTheirWay(ctx, topic, r.Consumer)
		if err != nil {
			return Action{}, o.svc.Explain(err)
		}
		isRead := slices.ContainsFunc(o.svc.Consumers, func(c handlers.Consumer) bool { return c.Topic == topic })
		if len(pending) > 0 && !isRead && !r.Force {
			return Action{}, fmt.Errorf("no other consumer reads the topic %s, and messages are on their way to it (%s). Nothing was removed. "+
				"Deploy a build that has %s until they are applied. If this service does not need them, add --force",
				topic, strings.Join(pending, "; "), r.Consumer)
		}
		left = append(left, pending...)
	}
	leftBehind := "nothing is on its way to it"
	if len(left) > 0 {
		leftBehind = "it will not get what is on its way (" + strings.Join(left, "; ") + ")"
	}
	if r.Confirm != nil && !r.Confirm(fmt.Sprintf("This removes the place of %s on the broker, and parks what waits for it; %s.", r.Consumer, leftBehind)) {
		return Action{}, ErrDeclined
	}
	return o.Record(ctx, "retire", "the consumer "+printable.Shorten(200, r.Consumer), func() (string, error) {
		result, err := o.retire(ctx, r.Consumer, topics)
		return result + "; " + leftBehind, err
	})
}

// retirable returns the topics of a consumer that may be retired. The ledger does not know those of one that is older than itself.
func (o *Operator) retirable(ctx context.Context, consumer string) (topics []string, err error) {
	if _, registered := o.svc.Consumer(consumer); registered {
		return nil, fmt.Errorf("the consumer %s is in this build; remove it from the code, and deploy that first", consumer)
	}
	if len(o.svc.Brokers) == 0 {
		return nil, errors.New("BROKER_URL is not set, so the consumer's queue or group would stay")
	}
	gone, err := retire.Gone(ctx, o.svc.DB, o.svc.Runtime.Ledger)
	if err != nil {
		return nil, err
	}
	gone = slices.DeleteFunc(gone, func(v ledger.Version) bool { return v.Consumer != consumer })
	if len(gone) == 0 {
		return nil, retire.ErrUnknown
	}
	if running, err := o.runningVersions(ctx, consumer); err != nil {
		return nil, err
	} else if len(running) > 0 {
		return nil, stillRunning(consumer)
	}
	for _, v := range gone {
		if v.Cron == "" && !slices.Contains(topics, v.Topic) {
			topics = append(topics, v.Topic)
		}
	}
	return topics, nil
}

// onTheirWay lists the places that hold messages for a consumer's topic, and those of which that cannot be said.
// It looks in the order in which a message moves, so that none slips between two places.
func (o *Operator) onTheirWay(ctx context.Context, topic, consumer string) (places []string, err error) {
	if topic == "" {
		return []string{"not counted, since its topic is not known"}, nil
	}
	var timers, unsent int64
	if err := o.svc.DB.QueryRowContext(ctx, `
		SELECT (SELECT count(*) FROM millrace_timers WHERE topic = $1), (SELECT count(*) FROM millrace_outbox WHERE topic = $1)`,
		topic).Scan(&timers, &unsent); err != nil {
		return nil, err
	}
	add := func(place string, count int64) {
		if count > 0 {
			places = append(places, fmt.Sprint(place, ": ", count))
		}
	}
	add("timers", timers)
	add("in the outbox", unsent)
	for _, broker := range o.svc.Brokers {
		unread, err := operate.Promptly(ctx, func(ctx context.Context) (int64, error) {
			return broker.Backlog(ctx, topic, o.svc.Group(handlers.Consumer{Name: consumer}))
		})
		if err != nil && !errors.Is(err, backend.ErrMissing) {
			places = append(places, fmt.Sprintf("not counted on %s: %s", broker, printable.Line(err.Error())))
		}
		add("unread on "+broker.String(), unread)
	}
	return places, nil
}

func (o *Operator) retire(ctx context.Context, consumer string, topics []string) (result string, err error) {
	place := "its place on the broker is gone"
	for _, broker := range o.svc.Brokers {
		for _, topic := range topics {
			note, err := manage.Of(broker).Retire(ctx, topic, o.svc.Group(handlers.Consumer{Name: consumer}))
			switch {
			case errors.Is(err, errors.ErrUnsupported):
				place = "its place on " + broker.String() + " must be removed with that broker's own tools"
			case err != nil:
				return "", err
			case note != "":
				place = note
			}
		}
	}
	parked, err := o.parkWaiting(ctx, consumer)
	if err != nil {
		return "", err
	}
	if _, err := o.svc.DB.ExecContext(ctx, `
		WITH resumed AS (DELETE FROM millrace_paused_consumers WHERE consumer = $1) DELETE FROM millrace_cron_ticks WHERE consumer = $1`, consumer); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s, and %d waiting messages are parked", place, parked), retire.Consumer(ctx, o.svc.DB, o.svc.Runtime.Ledger, consumer)
}

func (o *Operator) parkWaiting(ctx context.Context, consumer string) (total int64, err error) {
	for {
		keys, err := o.WaitingKeys(ctx, consumer, 0, 100)
		if err != nil || len(keys) == 0 {
			return total, err
		}
		for _, k := range keys {
			parked, err := o.cancelWait(ctx, consumer, k.Key, false)
			if err != nil {
				return total, err
			}
			total += parked
		}
	}
}

// Forget ends the versions of a consumer that no replica runs, so that no message waits for them. Nothing is deleted.
// If none runs at all, it also lets the next build change the consumer in a way that the ledger would refuse.
func (o *Operator) Forget(ctx context.Context, consumer string) (Action, error) {
	consumer = o.svc.FirstName(consumer)
	running, err := o.runningVersions(ctx, consumer)
	if err != nil {
		return Action{}, o.svc.Explain(err)
	}
	if slices.Contains(running, 0) {
		return Action{}, stillRunning(consumer)
	}
	a := Action{Action: "forget", Subject: "the consumer " + printable.Shorten(200, consumer)}
	if len(running) > 0 {
		a.Subject = "the stopped versions of " + a.Subject
	}
	err = o.record(ctx, &a, func() (string, error) {
		result, err := o.forget(ctx, consumer, running)
		return result, errors.Join(err, waiting.Release(ctx, o.svc.DB, consumer, nil))
	})
	return a, err
}

func (o *Operator) forget(ctx context.Context, consumer string, running []int64) (result string, err error) {
	if len(running) == 0 {
		return "the next build is not compared with its earlier versions", retire.Forget(ctx, o.svc.DB, consumer)
	}
	types, err := retire.Withdraw(ctx, o.svc.DB, consumer, running)
	if err != nil {
		return "", err
	}
	if len(types) == 0 {
		return "", stillRunning(consumer)
	}
	return fmt.Sprintf("no message waits for a handler of %s any more. Since replicas run the consumer, "+
		"the next build is still compared with all its versions", strings.Join(types, ", ")), nil
}
