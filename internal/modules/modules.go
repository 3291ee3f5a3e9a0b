// Package modules checks the owner's modules, and lists what they have together.
package modules

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Schemas lists the tables that the core and the modules need, in order.
func Schemas(modules ...handlers.Module) []postgres.Schema {
	schemas := append([]postgres.Schema{store.Schema}, pubsub.Schemas()...)
	for _, m := range modules {
		if m.Migrations != nil {
			schemas = append(schemas, postgres.Schema{Name: "module_" + m.Name, Files: m.Migrations})
		}
	}
	return schemas
}

var moduleName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,39}$`)

// Consumers lists the modules' consumers, or says what is wrong with them.
func Consumers(modules ...handlers.Module) (consumers []handlers.Consumer, err error) {
	seen := map[string]bool{}
	moduleOf := map[string]string{}
	for _, m := range modules {
		if !moduleName.MatchString(m.Name) {
			return nil, fmt.Errorf("module %q: name it with up to 40 lower-case letters, digits and underscores", m.Name)
		}
		if seen[m.Name] {
			return nil, fmt.Errorf("module %q is registered twice", m.Name)
		}
		seen[m.Name] = true
		for _, c := range m.Consumers {
			if err := cmp.Or(checkHandlers(c.Handlers), checkOptions(c), checkSource(c)); err != nil {
				return nil, fmt.Errorf("consumer %q in module %s: %w", c.Name, m.Name, err)
			}
			c.Emits = m.Emits
			c.PresentName = c.Name
			c.Name = cmp.Or(c.Options.RenamedFrom, c.Name)
			for _, name := range slices.Compact([]string{c.PresentName, c.Name}) {
				if other, taken := moduleOf[name]; taken {
					return nil, fmt.Errorf("consumer %q is registered twice, in modules %s and %s: each needs a name "+
						"of its own, or they would skip each other's messages", name, other, m.Name)
				}
				if err := event.CheckName(name); err != nil {
					return nil, fmt.Errorf("consumer %q in module %s: %w", c.PresentName, m.Name, err)
				}
				moduleOf[name] = m.Name
			}
			consumers = append(consumers, c)
		}
	}
	return consumers, checkRates(consumers)
}

func checkRates(consumers []handlers.Consumer) error {
	const slowest, fastest = 1.0 / 3600, 100_000
	first := map[string]handlers.Consumer{}
	for _, c := range consumers {
		rate := c.Options.Rate
		if rate == (handlers.Rate{}) {
			continue
		}
		if inRange := rate.PerSecond >= slowest && rate.PerSecond <= fastest; !inRange || event.CheckName(rate.Name) != nil {
			return fmt.Errorf("consumer %q: its Rate needs a Name of letters, digits, dots, dashes and underscores, "+
				"and a PerSecond from one an hour to 100,000", c.PresentName)
		}
		if other, named := first[rate.Name]; named && other.Options.Rate != rate {
			return fmt.Errorf("the rate %s is %g a second in the consumer %q and %g in %q: give both the same",
				rate.Name, other.Options.Rate.PerSecond, other.PresentName, rate.PerSecond, c.PresentName)
		}
		first[rate.Name] = c
	}
	return nil
}

func checkHandlers(all []job.Handler) error {
	if len(all) == 0 {
		return errors.New("make it with Plain, Batch or External, with Call, or with Group and at least one On")
	}
	for i, h := range all {
		if h.Apply == nil {
			return errors.New("make each member of a group with On or OnCall")
		}
		if h.Err != nil {
			return h.Err
		}
		if h.GoType.Kind() != reflect.Struct {
			return fmt.Errorf("its event must be a struct, not %s", h.GoType)
		}
		for _, name := range h.Types {
			if slices.ContainsFunc(all[:i], func(other job.Handler) bool { return slices.Contains(other.Types, name) }) {
				return fmt.Errorf("two of its handlers take the type %q", name)
			}
		}
	}
	return nil
}

func checkOptions(c handlers.Consumer) error {
	switch o := c.Options; {
	case o.Timeout < 0 || o.Timeout > 24*time.Hour || o.MaxAttempts < 0 || o.Concurrency < 0:
		return errors.New("its Timeout, MaxAttempts and Concurrency must not be negative, nor its Timeout over 24 hours")
	case min(o.Retry.First, o.Retry.Longest, o.Retry.MaxAge, o.ProviderKeyLifetime, o.KeyRetention) < 0 || o.MaxWaiting < 0:
		return errors.New("its Retry, MaxWaiting, KeyRetention and ProviderKeyLifetime must not be negative")
	case o.KeyRetention > 0 && !slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.BusinessKey != nil }):
		return errors.New("KeyRetention is for business keys, and it has no handler with KeyedBy")
	case min(o.BatchSize, o.FailureThreshold, o.Window) < 0 || o.Window > backend.LargestWindow:
		return errors.New("its BatchSize, FailureThreshold and Window must not be negative, nor its Window over 50,000")
	case o.HoldKey && o.SkipParked:
		return errors.New("HoldKey and SkipParked contradict each other")
	case o.IgnoreOthers && o.ParkUnhandled:
		return errors.New("IgnoreOthers and ParkUnhandled contradict each other")
	case slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return overlap(h.Types, o.Ignore) }):
		return errors.New("it handles a type that its option Ignore names")
	case o.SharedTx && !slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.Call == nil }):
		return errors.New("SharedTx is for plain and batch handlers, and it has none")
	case o.Reset != nil && slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.Call != nil }):
		return errors.New("a rebuild must call no provider, so give the handler that calls one a consumer without Reset")
	case o.Reset != nil && slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.GiveUp != nil }):
		return errors.New("a rebuild would apply what has been given up, so give the handler with OnGiveUp a consumer without Reset")
	case o.ConsumerGroup != "" && !o.StartAt.IsZero():
		return errors.New("ConsumerGroup and StartAt contradict each other: each says where it starts")
	case c.Schedule != nil && (o.Reset != nil || !o.StartAt.IsZero() || o.ConsumerGroup != ""):
		return errors.New("the options ConsumerGroup, Reset and StartAt are for a consumer of a topic, and not of a schedule")
	}
	return nil
}

func overlap(a, b []string) bool {
	return slices.ContainsFunc(a, func(name string) bool { return slices.Contains(b, name) })
}

func checkSource(c handlers.Consumer) error {
	if c.Schedule != nil {
		return c.Schedule.Err
	}
	if err := event.CheckTopic(c.Topic); err != nil {
		return fmt.Errorf("its topic %w", err)
	}
	return nil
}

// Emits lists all that the modules declare.
func Emits(modules ...handlers.Module) (all []handlers.Emission) {
	for _, m := range modules {
		all = append(all, m.Emits...)
	}
	return all
}

// Hooks lists the modules' hooks, in their order.
func Hooks(modules ...handlers.Module) (all []handlers.Hooks) {
	for _, m := range modules {
		all = append(all, m.Hooks)
	}
	return all
}

// TxHooks lists those of the hooks that a [postgres.DB] runs.
func TxHooks(modules ...handlers.Module) (hooks []postgres.Hooks) {
	convert := func(hook func(context.Context, handlers.SQL) error) func(context.Context, postgres.SQL) error {
		if hook == nil {
			return nil
		}
		return func(ctx context.Context, tx postgres.SQL) error { return hook(ctx, tx) }
	}
	for _, h := range Hooks(modules...) {
		hooks = append(hooks, postgres.Hooks{
			AfterBegin: convert(h.AfterBegin), BeforeCommit: convert(h.BeforeCommit), AwaitCommits: h.AwaitCommits, Sharded: h.Sharded,
		})
	}
	return hooks
}

// Formats returns the name of the format that the modules give each topic, and the formats that they bring.
func Formats(modules ...handlers.Module) (names map[string]string, own []event.Format, err error) {
	names = map[string]string{}
	for _, m := range modules {
		own = append(own, m.Formats...)
		for topic, name := range m.TopicFormats {
			if other, taken := names[topic]; taken && other != name {
				return nil, nil, fmt.Errorf("module %s gives the topic %s the format %s, and another gives it %s",
					m.Name, topic, name, other)
			}
			names[topic] = name
		}
	}
	return names, own, nil
}
