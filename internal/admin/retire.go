package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/ledger"
	"example.com/millrace/internal/store/waiting"
)

// findGone gives a row to each consumer that the ledger has and this build lacks. In a rollout other replicas still run it.
func (o *Operator) findGone(ctx context.Context, s *Status) error {
	gone, err := o.Runtime.Ledger.Gone(ctx)
	for _, v := range gone {
		i := slices.IndexFunc(s.Consumers, func(c ConsumerStatus) bool { return c.Name == v.Consumer })
		if i < 0 {
			i = len(s.Consumers)
			s.Consumers = append(s.Consumers, ConsumerStatus{Name: v.Consumer})
		}
		c := &s.Consumers[i]
		c.Topic = v.Topic
		c.Problem = ""
		if running, err := o.isRunning(ctx, v.Consumer); err != nil {
			return err
		} else if !running {
			c.Problem = "it is gone from the code; if it is not coming back, run: retire " + v.Consumer
		}
	}
	return err
}

func (o *Operator) isRunning(ctx context.Context, consumer string) (running bool, err error) {
	err = o.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM consumer_replicas WHERE consumer = $1 AND seen_at > now() - interval '10 seconds')`,
		consumer).Scan(&running)
	return running, err
}

// Retire removes what a consumer that is gone from the code has left: its place on the brokers, its pause and its schedule.
// Its waiting messages become dead letters. Its markers stay, in case it comes back.
func (o *Operator) Retire(ctx context.Context, consumer string) (Action, error) {
	if _, registered := o.consumer(consumer); registered {
		return Action{}, fmt.Errorf("the consumer %s is in this build; remove it from the code, and deploy that first", consumer)
	}
	if len(o.Brokers) == 0 {
		return Action{}, errors.New("BROKER_URL is not set, so the consumer's queue or group would stay")
	}
	gone, err := o.Runtime.Ledger.Gone(ctx)
	if err != nil {
		return Action{}, o.explain(err)
	}
	gone = slices.DeleteFunc(gone, func(v ledger.Version) bool { return v.Consumer != consumer })
	if len(gone) == 0 {
		return Action{}, ledger.ErrUnknown
	}
	return o.endVersions(ctx, "retire", consumer, func() (string, error) {
		for _, broker := range o.Brokers {
			for _, v := range gone {
				err := broker.Retire(ctx, v.Topic, o.Group(handlers.Consumer{Name: consumer}))
				if err != nil && v.Cron == "" && !errors.Is(err, errors.ErrUnsupported) {
					return "", err
				}
			}
		}
		parked, err := o.parkWaiting(ctx, consumer)
		if err == nil {
			_, err = o.DB.ExecContext(ctx, `
				WITH resumed AS (DELETE FROM paused_consumers WHERE consumer = $1) DELETE FROM cron_ticks WHERE consumer = $1`, consumer)
		}
		return fmt.Sprintf("its place on the broker is gone, and %d waiting messages are parked", parked), err
	})
}

func (o *Operator) parkWaiting(ctx context.Context, consumer string) (total int64, err error) {
	for {
		keys, err := waiting.List(ctx, o.DB, consumer, 0, 100)
		if err != nil || len(keys) == 0 {
			return total, err
		}
		for _, k := range keys {
			parked, err := waiting.Cancel(ctx, o.DB, consumer, k.Key)
			if err != nil {
				return total, err
			}
			total += parked
		}
	}
}

// Forget lets the next build change a consumer in a way that the ledger would refuse. Nothing is deleted.
func (o *Operator) Forget(ctx context.Context, consumer string) (Action, error) {
	consumer = o.FirstName(consumer)
	return o.endVersions(ctx, "forget", consumer, func() (string, error) {
		return "the next build is not compared with its earlier versions", waiting.Release(ctx, o.DB, consumer, nil)
	})
}

// endVersions retires a consumer's versions in the ledger, once no replica runs it and tidy has succeeded.
func (o *Operator) endVersions(ctx context.Context, action, consumer string, tidy func() (string, error)) (Action, error) {
	if running, err := o.isRunning(ctx, consumer); err != nil {
		return Action{}, o.explain(err)
	} else if running {
		return Action{}, fmt.Errorf("a replica is still running %s; stop it first, and allow 10 s after a kill", consumer)
	}
	a := Action{Action: action, Subject: "the consumer " + clip(200, consumer)}
	err := o.record(ctx, &a, func() (string, error) {
		result, err := tidy()
		if err != nil {
			return "", err
		}
		return result, o.Runtime.Ledger.Retire(ctx, consumer)
	})
	return a, err
}

// FirstName returns the name under which a consumer's rows are stored. Any other text is returned as it is.
func (o *Operator) FirstName(name string) string {
	if c, registered := o.consumer(name); registered {
		return c.Name
	}
	return name
}

// Meant is [Operator.FirstName] for a filter, in which letter case and surrounding spaces do not count.
func (o *Operator) Meant(typed string) string {
	typed = strings.TrimSpace(typed)
	if c, registered := o.consumer(typed); registered {
		return c.Name
	}
	for _, c := range o.Consumers {
		if strings.EqualFold(c.PresentName, typed) {
			return c.Name
		}
	}
	return typed
}

// presentName is the reverse of [Operator.FirstName].
func (o *Operator) presentName(name string) string {
	for i := range o.Consumers {
		if o.Consumers[i].Name == name {
			return o.Consumers[i].PresentName
		}
	}
	return name
}
