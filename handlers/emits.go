package handlers

import (
	"reflect"

	"example.com/millrace/internal/emit"
)

// Emission is a type of event that a module sends to a topic. Make it with [Emits] or [EmitsBy].
type Emission struct {
	Topic, Type string

	// These are what the constructor was given, in the form that the service runs.
	GoType      reflect.Type
	OrderingKey func(emit.Event) string
}

// Emits declares, for [Module.Emits], that events of type E are emitted or scheduled to a topic.
func Emits[E Event](topic string) Emission {
	t := reflect.TypeFor[E]()
	return Emission{Topic: topic, Type: emit.WireName(t), GoType: t}
}

// EmitsBy is [Emits] with the event's ordering key, which the contract then names. An emit under another key fails.
func EmitsBy[E Event](topic string, key func(E) string) Emission {
	emission := Emits[E](topic)
	emission.OrderingKey = func(e emit.Event) string { return key(e.(E)) }
	return emission
}
