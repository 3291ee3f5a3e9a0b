package process

import (
	"errors"
	"maps"
	"strings"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
	"example.com/millrace/pubsub/format"
)

// Contract returns what a service's contract is made from. That needs no server, and no server's address.
func Contract(settings Settings, owned []handlers.Module) (c contract.Service, err error) {
	if _, err := modules.Consumers(owned...); err != nil {
		return c, err
	}
	names, own, err := modules.Formats(owned...)
	if err != nil {
		return c, err
	}
	set, err := settings.topicFormats(owned)
	if err != nil {
		return c, err
	}
	maps.Copy(names, set)
	c = contract.Service{Name: settings.ServiceName, Modules: owned, Formats: names, TopicPrefix: settings.TopicPrefix}
	return c, format.CheckNames(names, own)
}

// topicFormats reads TOPIC_FORMATS. It also accepts a consumed topic under its name on the broker.
func (s Settings) topicFormats(owned []handlers.Module) (map[string]string, error) {
	consumed := map[string]bool{}
	for _, m := range owned {
		for _, c := range m.Consumers {
			consumed[c.Topic] = true
		}
	}
	names := map[string]string{}
	for _, pair := range s.TopicFormats {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		i := strings.LastIndex(pair, "=")
		topic := strings.TrimSpace(pair[:max(i, 0)])
		if topic == "" {
			return nil, errors.New("TOPIC_FORMATS must be topic=format pairs, like orders=cloudevents,users=debezium")
		}
		if short := strings.TrimPrefix(topic, s.TopicPrefix); !consumed[topic] && consumed[short] {
			topic = short
		}
		names[topic] = strings.TrimSpace(pair[i+1:])
	}
	return names, nil
}
