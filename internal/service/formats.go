package service

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/contract"
	"example.com/millrace/internal/modules"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
)

// Contract returns what a service's contract is made from. That needs no server, and no server's address.
func Contract(settings Settings, owned []handlers.Module) (c contract.Service, err error) {
	s := &Service{settings: settings, modules: owned}
	if s.consumers, err = modules.Consumers(owned...); err != nil {
		return c, err
	}
	names, own, err := s.formatNames()
	if err == nil {
		err = format.CheckNames(names, own)
	}
	return contract.Service{Name: settings.ServiceName, Modules: owned, Formats: names}, err
}

// formatNames names each topic's format: the one in TOPIC_FORMATS, or else the one that a module gives.
func (s *Service) formatNames() (names map[string]string, own []event.Format, err error) {
	if names, own, err = modules.Formats(s.modules...); err != nil {
		return nil, nil, err
	}
	for _, pair := range s.settings.TopicFormats {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		i := strings.LastIndex(pair, "=")
		topic := strings.TrimSpace(pair[:max(i, 0)])
		if topic == "" {
			return nil, nil, errors.New("TOPIC_FORMATS must be topic=format pairs, like orders=cloudevents,users=debezium")
		}
		names[s.withoutPrefix(topic)] = strings.TrimSpace(pair[i+1:])
	}
	return names, own, nil
}

func (s *Service) formats() (map[string]event.Format, error) {
	names, own, err := s.formatNames()
	if err != nil {
		return nil, err
	}
	formats, err := format.ForTopics(names, own, format.Settings{
		SchemaRegistryURL: s.settings.SchemaRegistryURL,
		TopicPrefix:       s.settings.TopicPrefix,
	})
	if err != nil {
		return nil, fmt.Errorf("TOPIC_FORMATS: %w", err)
	}
	return formats, nil
}

// withoutPrefix also accepts a consumed topic under its name on the broker.
func (s *Service) withoutPrefix(topic string) string {
	for _, c := range s.consumers {
		if c.Topic == topic {
			return topic
		}
	}
	for _, c := range s.consumers {
		if s.settings.TopicPrefix+c.Topic == topic {
			return c.Topic
		}
	}
	return topic
}

// prepareFormats fetches what the formats need for writing, so that a route's first emit does not have to.
// A failure is left for an emit to report, since the topic may only be read.
func (s *Service) prepareFormats(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	for topic, f := range s.Runtime.Formats {
		if f.Prepare != nil {
			_ = f.Prepare(ctx, topic)
		}
	}
}
