package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/handlers"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
)

// BrokerSettings name the brokers in errors, in the order of [Parts].
var BrokerSettings = [...]string{"BROKER_URL", "PREVIOUS_BROKER_URL"}

func (s *Service) openBrokers() error {
	if err := s.checkConsumerGroups(); err != nil {
		return err
	}
	for i, url := range []string{s.config.BrokerURL, s.config.PreviousBrokerURL} {
		if url == "" {
			break
		}
		broker, err := pubsub.Open(pubsub.Config{
			URL: url, TopicPrefix: s.config.TopicPrefix, DB: s.config.DB, Log: s.config.Log,
			Reporter: brokerReports{s, BrokerSettings[i]},
		})
		if errors.Is(err, backend.ErrNoDatabase) {
			return ErrNoDatabase
		} else if err != nil {
			return fmt.Errorf("%s: %w", BrokerSettings[i], err)
		}
		s.brokers = append(s.brokers, broker)
		for _, c := range s.consumers {
			if binding := c.Options.Binding; binding != nil {
				broker.Bind(s.Group(c), backend.Binding(*binding))
			}
			broker.Adopt(s.Group(c), c.Options.ConsumerGroup)
			if at := c.Options.StartAt; !at.IsZero() && broker.StartAt(s.Group(c), at) != nil && i == 0 {
				return fmt.Errorf("the consumer %s has the option StartAt, but %w. Remove the option: "+
					"a new consumer gets what is published once its queue is made", c.PresentName, backend.ErrNoHistory)
			}
		}
	}
	return nil
}

// checkConsumerGroups refuses two consumers that would read one topic in one group.
func (s *Service) checkConsumerGroups() error {
	readers := map[[2]string]string{}
	for _, c := range s.consumers {
		group := cmp.Or(c.Options.ConsumerGroup, s.config.TopicPrefix+s.Group(c))
		if other, taken := readers[[2]string{group, c.Topic}]; taken {
			return fmt.Errorf("the consumers %s and %s both read %s in the group %q, so each would get only some of it; "+
				"join them with handlers.Group, or give each a ConsumerGroup of its own", other, c.PresentName, c.Topic, group)
		}
		readers[[2]string{group, c.Topic}] = c.PresentName
	}
	return nil
}

// Group returns the name of a consumer's group or queue. A broker puts the topics' prefix before it.
func (s *Service) Group(c handlers.Consumer) string { return s.config.Name + "." + c.Name }

// Declare creates the topics and queues of every consumer, also those that
// other replicas run. Until then RabbitMQ would drop their messages. [Service.Run] begins with it.
func (s *Service) Declare(ctx context.Context) error {
	if len(s.brokers) == 0 {
		return ErrNoBroker
	}
	for _, c := range s.consumers {
		if c.Schedule != nil {
			continue
		}
		if err := s.brokers[0].CheckAdoption(ctx, c.Topic, s.Group(c)); err != nil {
			return fmt.Errorf("BROKER_URL: the consumer %s: %w", c.PresentName, err)
		}
		if err := s.brokers[0].Declare(ctx, c.Topic, s.Group(c)); err != nil {
			return fmt.Errorf("BROKER_URL: %w", err)
		}
	}
	return nil
}

// subscribe gives a consumer's messages from one broker to receive, until ctx ends.
func (s *Service) subscribe(ctx context.Context, broker *pubsub.Broker, c handlers.Consumer, receive func([]backend.Delivery)) {
	c.Handlers = slices.Clone(c.Handlers)
	for i, inherited := range s.runtime.Ledger.Handlers(c.Name) {
		c.Handlers[i].KeyPrefix = inherited.KeyPrefix // A hook that makes markers needs the one that is in use.
	}
	awaitAlone := func(ctx context.Context) error { return broker.AwaitAlone(ctx, c.Topic, s.Group(c)) }
	prepare := func(ctx context.Context) error {
		for _, hooks := range s.runtime.Hooks {
			if hooks.BeforeSubscribe == nil {
				continue
			}
			if err := hooks.BeforeSubscribe(ctx, handlers.Subscription{Consumer: c, DB: s.config.DB, AwaitAlone: awaitAlone}); err != nil {
				return err
			}
		}
		return nil
	}
	broker.Subscribe(ctx, pubsub.Subscription{Topic: c.Topic, Group: s.Group(c), Window: c.Options.Window, Prepare: prepare, Receive: receive})
}

// brokerReports takes what one broker says of a group, and files it under the consumer.
type brokerReports struct {
	service *Service
	setting string
}

func (r brokerReports) consumer(group string) string {
	return strings.TrimPrefix(group, r.service.config.Name+".")
}

func (r brokerReports) Problem(group string, err error) {
	if err != nil {
		err = fmt.Errorf("%s: %w", r.setting, err)
	}
	r.service.runtime.Health.Set(r.consumer(group), r.setting, err)
}

func (r brokerReports) Lost(group string, messages int64, _ string) {
	r.service.metrics.lose(r.consumer(group), messages)
}
