// Package format knows the formats by name. It links only the flat one: each of the others registers itself when it is imported.
//
//	import _ "example.com/millrace/pubsub/format/cloudevents"
package format

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Settings are what formats take from the service's settings.
type Settings struct {
	SchemaRegistryURL string
	TopicPrefix       string
}

// Maker makes a topic's format, or names the setting that it lacks. It calls no server.
type Maker func(topic string, s Settings) (event.Format, error)

var registered sync.Map // of Maker, by name

// Register gives a format a name that a module or TOPIC_FORMATS can use.
func Register(name string, maker Maker) { registered.Store(name, maker) }

// Always is the maker of a format that takes no settings.
func Always(f event.Format) Maker {
	return func(string, Settings) (event.Format, error) { return f, nil }
}

// packages says which import makes a name known. It serves only the error for one that is missing.
var packages = map[string]string{
	"cloudevents": "cloudevents", "cloudevents-binary": "cloudevents", "confluent": "confluent", "debezium": "debezium",
	"masstransit": "masstransit", "watermill": "watermill", "watermill-protobuf": "watermill",
}

// ForTopics makes each topic's format from its name, which may also be that of one of the owner's own.
func ForTopics(names map[string]string, own []event.Format, s Settings) (map[string]event.Format, error) {
	makers := map[string]Maker{event.Flat.Name: Always(event.Flat)}
	for name, maker := range registered.Range {
		makers[name.(string)] = maker.(Maker)
	}
	for _, f := range own {
		if f.Name == "" || f.Read == nil || makers[f.Name] != nil {
			return nil, fmt.Errorf("the format %q needs a Read function, and a Name that no other format has", f.Name)
		}
		makers[f.Name] = Always(f)
	}
	formats := map[string]event.Format{}
	for topic, name := range names {
		if makers[name] == nil && packages[name] != "" {
			return nil, fmt.Errorf("the topic %s: %w", topic, backend.NotLinked("the format "+name, "format/"+packages[name]))
		}
		if makers[name] == nil {
			known := strings.Join(slices.Sorted(maps.Keys(makers)), ", ")
			return nil, fmt.Errorf("the topic %s: there is no format %q; choose from %s", topic, name, known)
		}
		f, err := makers[name](topic, s)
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
