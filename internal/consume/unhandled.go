package consume

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/ledger"
)

// errIgnored is the error of a message whose type someone has decided that the consumer does not need.
var errIgnored = errors.New("the consumer ignores this event type")

// otherVersion is the error of a message that waits for another version of its consumer.
type otherVersion struct{ eventType string }

func (o otherVersion) Error() string {
	return fmt.Sprintf("it waits for a version of the consumer that handles the type %s", o.eventType)
}

// decide says what becomes of a message whose type no handler takes. The first rule that fits decides.
func (c *Consumer) decide(ctx context.Context, d *delivery) error {
	eventType := d.envelope.Type
	if ledger.Named(c.options.Ignore, eventType) != "" {
		return errIgnored
	}
	known, err := c.types.asOf(ctx, c, d.At)
	if err != nil {
		return failure.Outage(fmt.Errorf("read the ledger: %w", err))
	}
	named := ledger.Named
	if named(c.handles(), eventType) != "" { // It looks like one of this build's own and is not, so likeness says nothing.
		named = namedExactly
	}
	var waitsFor string
	var fields []string // that the versions with the type are ordered by
	for _, h := range known.Own {
		if name := named(h.Types, eventType); name != "" {
			waitsFor = name
			fields = append(fields, h.OrderedByField)
		}
	}
	if waitsFor != "" {
		return c.awaitVersion(d, waitsFor, slices.Compact(fields))
	}
	switch {
	case c.options.ParkUnhandled:
	case named(known.Handled, eventType) != "":
		return errIgnored
	case d.Message.Metadata[emit.ScheduledBy] == c.rt.Service && c.rt.Service != "": // Nobody takes this timer.
	case c.options.IgnoreOthers, named(known.Declared, eventType) != "":
		return errIgnored
	}
	return c.parkUnhandled(ctx, eventType)
}

func namedExactly(names []string, eventType string) string {
	if eventType = strings.TrimSpace(eventType); slices.Contains(names, eventType) {
		return eventType
	}
	return ""
}

// awaitVersion lets a message be stored under its key. If that is in the event, this build can find it only in a field
// that is declared. Otherwise the message is an outage, and stays on the broker with those behind it, which might be of its key.
func (c *Consumer) awaitVersion(d *delivery, eventType string, fields []string) error {
	if !c.decoder.orderedByEvent || d.state.Row != 0 || d.state.Replayed {
		return otherVersion{eventType}
	}
	orderingKey := stringField(d.data, fields[0])
	if orderingKey == "" || len(fields) > 1 {
		return failure.Outage(errors.New(otherVersion{eventType}.Error()))
	}
	d.orderingKey = orderingKey
	d.keyIsFromEvent = true
	return otherVersion{eventType}
}

// stringField reads one field of an event as a handler's struct would. It returns "" if there is none.
func stringField(data []byte, name string) string {
	if name == "" {
		return ""
	}
	field := reflect.StructField{Name: "Field", Type: reflect.TypeFor[string](), Tag: reflect.StructTag(fmt.Sprintf("json:%q", name))}
	into := reflect.New(reflect.StructOf([]reflect.StructField{field}))
	if json.Unmarshal(data, into.Interface()) != nil {
		return ""
	}
	return into.Elem().Field(0).String()
}

// takes returns the types that need not wait for another version than this.
func (c *Consumer) takes() []string { return append(c.handles(), c.options.Ignore...) }

func (c *Consumer) handles() (types []string) {
	for _, h := range c.spec.Handlers {
		types = append(types, h.Types...)
	}
	return types
}

// maxUnhandled is how many messages of undecided types a consumer parks. Further ones wait, as in an outage.
const maxUnhandled = 100_000

func (c *Consumer) parkUnhandled(ctx context.Context, eventType string) error {
	const advice = "handle it, or name it in the option Ignore, and replay"
	parked, err := c.types.countUnhandled(ctx, c)
	switch {
	case err != nil:
		return failure.Outage(err)
	case parked > maxUnhandled:
		return failure.Outage(fmt.Errorf("%d messages of unhandled types are parked, so further ones wait: %s", maxUnhandled, advice))
	}
	return failure.Permanent(fmt.Errorf("%w %s; %s", errUnhandled, shorten(eventType), advice))
}

// knownTypes is what a consumer has last read of the ledger and of its dead letters.
type knownTypes struct {
	mu        sync.Mutex
	readAt    time.Time
	types     ledger.Types
	countedAt time.Time
	unhandled int64
}

// asOf returns what was known when a message arrived. A build enters the ledger before it can emit anything.
func (k *knownTypes) asOf(ctx context.Context, c *Consumer, arrival time.Time) (ledger.Types, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if arrival.Before(k.readAt) {
		return k.types, nil
	}
	started := time.Now()
	var types ledger.Types
	if c.rt.Ledger != nil {
		var err error
		if types, err = c.rt.Ledger.Types(ctx, c.spec.Name, c.spec.Topic); err != nil {
			return types, err
		}
	}
	// The test kit has no ledger, and a command's build is not in it.
	types.Handled = slices.Concat(types.Handled, c.decoder.neighbours)
	for _, e := range c.rt.Emits {
		if e.Topic == c.spec.Topic {
			types.Declared = append(types.Declared, e.Type)
		}
	}
	k.types = types
	k.readAt = started
	return types, nil
}

// countUnhandled counts one more. It asks the database now and then, so several replicas can overshoot a little.
func (k *knownTypes) countUnhandled(ctx context.Context, c *Consumer) (_ int64, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Since(k.countedAt) > 3*time.Second {
		if k.unhandled, err = deadletter.CountUnhandled(ctx, c.db, c.spec.Name); err != nil {
			return 0, err
		}
		k.countedAt = time.Now()
	}
	k.unhandled++
	return k.unhandled, nil
}
