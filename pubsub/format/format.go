// Package format lists the named formats.
package format

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/cloudevents"
	"example.com/millrace/pubsub/format/confluent"
	"example.com/millrace/pubsub/format/debezium"
	"example.com/millrace/pubsub/format/masstransit"
	"example.com/millrace/pubsub/format/watermill"
)

// Settings are what formats take from the service's settings.
type Settings struct {
	SchemaRegistryURL string
	TopicPrefix       string
}

// maker makes a topic's format, or names the setting that it lacks.
type maker func(topic string) (event.Format, error)

// builtin returns the formats that a module or TOPIC_FORMATS can name.
func (s Settings) builtin() map[string]maker {
	registry := sync.OnceValues(func() (event.Format, error) { return confluent.New(s.SchemaRegistryURL, s.TopicPrefix) })
	withRegistry := func(topic string) (event.Format, error) {
		f, err := registry()
		return confluent.ForTopic(f, topic), err
	}
	router := func(topic string) (event.Format, error) {
		if s.SchemaRegistryURL == "" {
			return debezium.Format, nil
		}
		f, err := withRegistry(topic)
		return debezium.WithRegistry(f), err
	}
	return map[string]maker{
		"flat":               always(event.Flat),
		"cloudevents":        always(cloudevents.Structured),
		"cloudevents-binary": always(cloudevents.Binary),
		"confluent":          withRegistry,
		"debezium":           router,
		"masstransit":        always(masstransit.Format),
		"watermill":          always(watermill.JSON),
		"watermill-protobuf": always(watermill.Protobuf),
	}
}

// ForTopics makes each topic's format from its name, which may also be that of one of the owner's own.
func ForTopics(names map[string]string, own []event.Format, s Settings) (map[string]event.Format, error) {
	makers := s.builtin()
	for _, f := range own {
		if f.Name == "" || f.Read == nil || makers[f.Name] != nil {
			return nil, fmt.Errorf("the format %q needs a Read function, and a Name that no other format has", f.Name)
		}
		makers[f.Name] = always(f)
	}
	formats := map[string]event.Format{}
	for topic, name := range names {
		if makers[name] == nil {
			known := strings.Join(slices.Sorted(maps.Keys(makers)), ", ")
			return nil, fmt.Errorf("the topic %s: there is no format %q; choose from %s", topic, name, known)
		}
		f, err := makers[name](topic)
		if err != nil {
			return nil, fmt.Errorf("the topic %s: %w", topic, err)
		}
		formats[topic] = f
	}
	return formats, nil
}

// CheckNames fails on a name that [ForTopics] would not know.
func CheckNames(names map[string]string, own []event.Format) error {
	_, err := ForTopics(names, own, Settings{SchemaRegistryURL: "https://registry.invalid"}) // Making a format calls no server.
	return err
}

func always(f event.Format) maker {
	return func(string) (event.Format, error) { return f, nil }
}
