// Package format lists the named formats. To be rid of one and its dependencies,
// delete its folder and its lines here, and run go mod tidy.
package format

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync" // with:confluent

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/cloudevents"
	"example.com/millrace/pubsub/format/confluent"   // with:confluent
	"example.com/millrace/pubsub/format/debezium"    // with:debezium
	"example.com/millrace/pubsub/format/masstransit" // with:masstransit
	"example.com/millrace/pubsub/format/watermill"   // with:watermill
)

// Settings are what formats take from the service's settings.
type Settings struct {
	SchemaRegistryURL string
	TopicPrefix       string
}

// maker makes a format, or names the setting that it lacks.
type maker func() (event.Format, error)

// builtin returns the formats that a module or TOPIC_FORMATS can name.
func (s Settings) builtin() map[string]maker {
	withRegistry := func() (event.Format, error) { return confluent.New(s.SchemaRegistryURL, s.TopicPrefix) } // with:confluent
	return map[string]maker{
		"flat":               always(event.Flat),
		"cloudevents":        always(cloudevents.Structured),
		"cloudevents-binary": always(cloudevents.Binary),
		"confluent":          sync.OnceValues(withRegistry), // with:confluent
		"debezium":           always(debezium.Format),       // with:debezium
		"masstransit":        always(masstransit.Format),    // with:masstransit
		"watermill":          always(watermill.JSON),        // with:watermill
		"watermill-protobuf": always(watermill.Protobuf),    // with:watermill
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
			return nil, fmt.Errorf("the topic %s: there is no format %q; choose from %s, or add it as docs/upgrading.md says",
				topic, name, known)
		}
		f, err := makers[name]()
		if err != nil {
			return nil, fmt.Errorf("the topic %s: %w", topic, err)
		}
		formats[topic] = f
	}
	return formats, nil
}

func always(f event.Format) maker { return func() (event.Format, error) { return f, nil } }
