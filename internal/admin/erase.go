package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/internal/erase"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
)

// Erase removes a text from the database wherever the promise allows. The log of actions says that it did, and not what.
func (o *Operator) Erase(ctx context.Context, text erase.Text) (findings []erase.Finding, err error) {
	err = o.record(ctx, &Action{Action: "erase", Subject: "a text"}, func() (_ string, err error) {
		findings, err = erase.Find(ctx, o.DB, text, true)
		var erased, left int64
		for _, f := range findings {
			if f.Stays == "" {
				erased += f.Count
			} else {
				left += f.Count
			}
		}
		return fmt.Sprintf("%d erased, %d left in the database", erased, left), err
	})
	return findings, err
}

// FindOnBrokers reads all of the service's topics, and lists those that hold a text.
// A broker that cannot be searched is listed with a count of 0.
func (o *Operator) FindOnBrokers(ctx context.Context, text erase.Text) (findings []erase.Finding) {
	if len(o.Brokers) == 0 {
		return []erase.Finding{{Place: "the broker", Stays: "It was not searched, because BROKER_URL is not set."}}
	}
	for _, broker := range o.Brokers {
		if broker.String() == "sql://" { // It is in the database.
			continue
		}
		found := erase.Finding{Place: broker.String(), Stays: "They go when the topic's retention ends."}
		switch err := o.searchBroker(ctx, broker, text, &found); {
		case errors.Is(err, backend.ErrNoHistory):
			found.Stays = "Its queues cannot be searched. They hold only what is still to be applied."
		case err != nil:
			found.Stays = "It could not be searched to the end: " + oneLine(err.Error())
		case found.Count == 0:
			continue
		}
		findings = append(findings, found)
	}
	return findings
}

func (o *Operator) searchBroker(ctx context.Context, broker *pubsub.Broker, text erase.Text, found *erase.Finding) error {
	for _, topic := range o.topics() {
		span, err := broker.Span(ctx, topic, "", time.Time{})
		if err != nil {
			return err
		}
		err = broker.Read(ctx, topic, span, func(r backend.Record) {
			if text.InMessage(ctx, r.Message) {
				found.Add(text, fmt.Sprintf("%s partition %d offset %d", topic, r.Partition, r.Position))
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// topics lists those that the service reads, or declares that it sends to.
func (o *Operator) topics() (topics []string) {
	for _, c := range o.Consumers {
		if c.Topic != "" {
			topics = append(topics, c.Topic)
		}
	}
	for _, e := range o.Runtime.Emits {
		topics = append(topics, e.Topic)
	}
	slices.Sort(topics)
	return slices.Compact(topics)
}
