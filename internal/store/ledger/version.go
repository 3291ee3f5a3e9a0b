package ledger

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/fingerprint"
	"example.com/millrace/internal/job"
	"example.com/millrace/pubsub/event"
)

// Version is one consumer as one build has it.
type Version struct {
	ID                             int64
	Consumer, Service, Topic, Cron string
	Handlers                       Handlers

	// No message waits for a version that is retired. No build is compared with one that is forgotten.
	Retired, Forgotten bool
}

// isUndescribed is true of a consumer from before the ledger, which only its markers tell of.
func (v Version) isUndescribed() bool { return v.Service == "" && len(v.Handlers) == 0 }

func (v Version) handles(eventType string) bool {
	return slices.ContainsFunc(v.Handlers, func(h Handler) bool { return h.takes(eventType) })
}

// keyRetention is zero for a version that keeps its business keys for good.
func (v Version) keyRetention() (retention time.Duration, hasKeys bool) {
	for _, h := range v.Handlers {
		if h.KeyedBy != nil {
			return h.KeyRetention, true
		}
	}
	return 0, false
}

func (v Version) letsKeysExpire() bool {
	retention, _ := v.keyRetention()
	return retention > 0
}

// Handler describes one of its handlers. It is stored as JSON.
type Handler struct {
	Types []string `json:"types"`

	// KeyedBy is what the business key is made of, first by the fields' names in JSON and then by those in Go.
	// So a field may be renamed in either. It is empty for a handler that goes by the event id.
	KeyedBy []string `json:"keyedBy,omitempty"`

	// OrderedByField is the field that the handler has declared to be its ordering key, if any.
	OrderedByField string `json:"orderedByField,omitempty"`

	// KeyRetention is its consumer's, if it has business keys. KeysExpire says that any version has had one.
	// Keys may have been pruned then, so from there on each message must be checked against the horizon.
	KeyRetention time.Duration `json:"keyRetention,omitempty"`
	KeysExpire   bool          `json:"-"`

	// The rest are inherited from the first version that had one of these types.

	// KeyPrefix stands before each business key, whatever the event or the consumer has become since.
	KeyPrefix string `json:"keyPrefix,omitempty"`

	// FirstNames gives the earlier name of each type that is a new name for it.
	FirstNames map[string]string `json:"firstNames,omitempty"`

	// Fields are those that the first version read. Markers from before the ledger were made from them.
	Fields []string `json:"fields"`
}

// takes reports whether the handler and one for this type would get some of the same messages.
func (h Handler) takes(eventType string) bool { return h.spelling(eventType) != "" }

// spelling returns the handler's own name for a type, or "".
func (h Handler) spelling(eventType string) string {
	if name := Named(h.Types, eventType); name != "" {
		return name
	}
	for _, name := range h.Types {
		if Named([]string{eventType}, name) != "" {
			return name
		}
	}
	return ""
}

// Named returns the one of the names that a producer's type stands for, or "".
func Named(names []string, eventType string) string {
	if slices.Contains(names, eventType) {
		return eventType
	}
	eventType = strings.TrimSpace(eventType)
	class := event.LastPart(eventType)
	for _, name := range names {
		if strings.EqualFold(name, eventType) || name == class && class != strings.ToLower(class) {
			return name
		}
	}
	return ""
}

// firstName returns the name that a type had when it was first handled.
func (h Handler) firstName(eventType string) string {
	name := cmp.Or(h.spelling(eventType), eventType)
	return cmp.Or(h.FirstNames[name], name)
}

// Past returns what the markers of one of the handler's types may have been made from.
func (h Handler) Past(eventType string) fingerprint.Past {
	names := []string{h.firstName(eventType)}
	for name, first := range h.FirstNames {
		if first == names[0] {
			names = append(names, name)
		}
	}
	return fingerprint.Past{Names: names, Fields: h.Fields}
}

// Handlers is a column.
type Handlers []Handler

// Scan implements sql.Scanner.
func (h *Handlers) Scan(value any) error { return json.Unmarshal(fmt.Appendf(nil, "%s", value), h) }

func describe(service string, c handlers.Consumer) Version {
	v := Version{Consumer: c.Name, Service: service, Topic: c.Topic}
	if c.Schedule != nil {
		v.Cron = c.Schedule.Line.String()
	}
	for _, h := range c.Handlers {
		v.Handlers = append(v.Handlers, describeHandler(h, c.Options.KeyRetention))
	}
	return v
}

// describeHandler learns what a key function reads by giving it an event in which each field holds its own name.
func describeHandler(h job.Handler, keyRetention time.Duration) Handler {
	described := Handler{Types: h.Types, OrderedByField: h.OrderingField, Fields: fingerprint.FieldNames(h.GoType)}
	if h.BusinessKey != nil {
		inJSON, _ := fingerprint.Specimen(h.GoType, false)
		inGo, _ := fingerprint.Specimen(h.GoType, true)
		described.KeyedBy = []string{keyOf(h.BusinessKey, inJSON), keyOf(h.BusinessKey, inGo)}
		described.KeyPrefix = h.KeyPrefix
		described.KeyRetention = keyRetention
	}
	return described
}

func keyOf(key func(emit.Event) string, specimen any) string {
	text, err := contain.Call(context.Background(), func() (string, error) { return key(specimen.(emit.Event)), nil })
	if err != nil { // It counts on what Validate would have checked.
		return "a function that needs a valid event"
	}
	return idempotency.StoredID(text)
}
