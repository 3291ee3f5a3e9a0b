package handlers_test

import (
	"context"
	"fmt"
	"io"
	"slices"
	"testing"
	"testing/fstest"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

// Subscribed is the event that most examples handle.
type Subscribed struct {
	Customer string `json:"customer"`
}

func (e Subscribed) Validate() error { return handlers.CheckID("customer", e.Customer) }

// Cancelled ends a subscription.
type Cancelled struct{ Subscribed }

var tables = fstest.MapFS{"migrations/001_tables.sql": {Data: []byte(`-- +goose Up
	CREATE TABLE subscriptions (customer text, state text);`)}}

// start returns a test kit for a module with the table above. In a test, call handlertest.New with its t.
func start(m handlers.Module) (kit *handlertest.Kit, stop func()) {
	if m.Name == "" {
		m.Name = "billing"
	}
	t := &exampleT{}
	kit = handlertest.New(t, m, handlers.Module{Name: "tables", Migrations: tables})
	return kit, func() {
		for _, cleanup := range slices.Backward(t.cleanups) {
			cleanup()
		}
	}
}

func consuming(c ...handlers.Consumer) handlers.Module { return handlers.Module{Consumers: c} }
func serving(r ...handlers.Route) handlers.Module      { return handlers.Module{Routes: r} }

// exampleT stands in for the testing.T that an example does not get.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (t *exampleT) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }
func (*exampleT) Context() context.Context          { return context.Background() }
func (*exampleT) Errorf(format string, args ...any) { fmt.Printf(format, args...) }
func (*exampleT) FailNow()                          { panic("the example failed") }
func (*exampleT) Helper()                           {}
func (*exampleT) Name() string                      { return "example" }
func (*exampleT) Output() io.Writer                 { return io.Discard }
