// Package handlers is what a handler is written against. A handler gets a typed
// event and a transaction; it never commits, acks or deduplicates.
//
// Write a function, wrap it with [Plain], [Batch], [External], [Call] or [Group],
// and list it in a [Module].
package handlers

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"example.com/millrace/internal/engine"
	"example.com/millrace/pubsub/event"
)

// Event is a struct that travels as flat JSON, and has the method Validate() error.
// One that is not valid is parked when it arrives, and refused when it is emitted.
//
// Its "type" on the wire is its Go name. To be free to rename it, or to use a name
// such as "order.placed.v2", also give it the method EventType() string.
type Event = engine.Event

// Module is one area of the service: a Name, and optionally Migrations, Consumers,
// Routes, TopicFormats, Formats of its own, Background work and a Ready check.
type Module = engine.Module

// WithSettings returns a module that has settings of its own. Each field of S becomes a flag,
// and its tags are those of github.com/alecthomas/kong, such as env, default and help.
// build gets the values. Its error stops the service, so it should name the setting.
func WithSettings[S any](name string, build func(S) (Module, error)) Module {
	return engine.WithSettings(name, build)
}

// Meta describes a message: its ID, Type, OccurredAt, Key, Headers, CorrelationID and Attempt.
type Meta = engine.Meta

// MetaOf describes the message of a handler's or a middleware's context. In a batch, use [BatchTx.Meta].
func MetaOf(ctx context.Context) Meta { return engine.MetaOf(ctx) }

// CheckID is for Validate methods. It refuses a value that could not serve as
// both a text primary key and an ordering key.
func CheckID(field, value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return fmt.Errorf("%q is missing", field)
	case len(value) > event.MaxKey:
		return fmt.Errorf("%q is longer than %d bytes", field, event.MaxKey)
	case strings.ContainsRune(value, 0) || strings.ContainsRune(value, utf8.RuneError):
		return fmt.Errorf("%q holds a NUL or is not valid Unicode", field)
	}
	return nil
}
