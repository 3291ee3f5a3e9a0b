package handlers

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Options adjust one consumer. A zero value means the default.
type Options struct {
	// Timeout limits one call of the handler. Default: HANDLER_TIMEOUT.
	Timeout time.Duration

	// MaxAttempts is how often a failing handler runs before its message is parked.
	// Default: MAX_ATTEMPTS, or no limit if Retry has a MaxAge.
	MaxAttempts int

	// Retry is how long a failing message waits between its attempts, and for how long in all.
	Retry Retry

	// A message that is parked after its last attempt holds its key: later ones wait until it is replayed or discarded.
	// With HoldKey, so does one that is invalid, in conflict or has failed with Permanent. With SkipParked, none does.
	HoldKey, SkipParked bool

	// ProviderKeyLifetime is how long the provider remembers a key. A call that may have taken
	// effect is not repeated after that, and its message is parked as "outcome unknown". Default: 24 hours.
	ProviderKeyLifetime time.Duration

	// KeyRetention is how long a consumer with KeyedBy keeps its markers. After that a business key counts as new, unless its
	// event is dated before markers that were pruned. Keys from before the option was first set stay. Default: for good.
	KeyRetention time.Duration

	// MaxWaiting is how many messages may wait in the database. Past it, or past 1 GiB of them,
	// they wait on the broker, where they can hold up other keys. Default: 1,000,000.
	MaxWaiting int

	// Concurrency is how many handlers run at once. Default: as many as DATABASE_POOL has connections
	// to spare, or 64 for a consumer that calls a provider, since a call holds none.
	Concurrency int

	// Rate limits the calls to a provider. Default: none.
	Rate Rate

	// FailureThreshold is how many messages must fail in a row before that is taken for the handler's own trouble.
	// Its failures then spend no attempts, and its messages stay on the broker but for a few probes. Default: 5.
	FailureThreshold int

	// Window is the most messages that a replica has taken from a broker and not yet acked, up to 50,000.
	// A key that is slow holds up no other until they are all its own. They never have over 16 MiB. Default: 2,000.
	Window int

	// BatchSize is the most messages in one transaction, of a batch handler or with SharedTx. Default: 500.
	BatchSize int

	// SharedTx lets the messages that are already waiting share one transaction, which is several times faster.
	// Plain handlers run in it one after another, so they share now(), SET LOCAL and their locks. A batch handler
	// may then get several events of one ordering key, in order. Default: a transaction for each message or batch.
	SharedTx bool

	// Unordered lets messages with no ordering key run at once, which is faster, and lets one overtake another.
	// Default: they run one after another, in the order of their queue or partition.
	Unordered bool

	// Middleware wraps each try, outermost first. It runs after the event has been
	// decoded, and outside the transaction, so it sees duplicates too.
	Middleware []message.HandlerMiddleware

	// Ignore names the types on the topic that the consumer does not need. They are counted and acked.
	// It is also how a handler is retired: without it, the type waits for a version that handles it.
	Ignore []string

	// IgnoreOthers acks every type that no version of the consumer handles. Default: it acks those that the service
	// declares in Emits or handles in another consumer, and parks any other, since nobody has decided about it.
	IgnoreOthers bool

	// ParkUnhandled parks even the types that the service emits or handles elsewhere, unless Ignore names them.
	ParkUnhandled bool

	// RenamedFrom is the consumer's first name. Its markers, group, queue, ids and provider keys go on under that name.
	// Keep it for good, also through further renames.
	RenamedFrom string

	// StartAt is the time of the topic at which a new consumer starts. Give a fixed one, which may be in
	// the future. RabbitMQ keeps no history, and refuses it. Default: the topic's oldest message.
	StartAt time.Time

	// Reset empties what the consumer has built, in the transaction that begins a rebuild. It marks the consumer as a read
	// model, which the rebuild command may give its whole topic again. Such a consumer cannot call a provider.
	Reset func(context.Context, *Tx) error

	// Binding says how the consumer is fed on RabbitMQ, from someone else's exchange or queue.
	// Other brokers ignore it. Default: a queue of its own, which gets all of the topic.
	Binding *Binding

	// ConsumerGroup is the Kafka group that the consumer had before Millrace. It goes on from that group's offsets, under that
	// very name, once the group's other members have left the topic. A group with no offsets for the topic is refused.
	// Keep it for good. Other brokers ignore it. Default: a group of its own, which starts at the oldest record.
	ConsumerGroup string
}

// Rate is calls a second, shared by every consumer and replica of the service that names it. The consumers
// that have calls waiting get equal turns, and one alone gets all of it. Each try of a plain or batch handler counts as a call.
type Rate struct {
	Name      string
	PerSecond float64 // may be below 1
}

// Retry is a schedule of attempts. The pause doubles from First up to Longest, and gets up to a tenth more at random.
type Retry struct {
	First   time.Duration // Default: 100 ms.
	Longest time.Duration // Default: 3 s, or 64 times First if that is set.

	// MaxAge parks a message that is still failing this long after its first failure,
	// whatever the error. The time that it spent behind others does not count. Default: none.
	//
	// With OnGiveUp it is a deadline. That also runs while the message is stored behind
	// others, and ends at once if the handler asks for a wait that would pass it.
	MaxAge time.Duration
}

// Binding says how a consumer is fed on RabbitMQ, where its topic is the name of an exchange that someone else has made.
type Binding struct {
	// Queue names the queue. Without Keys or Headers it must exist, and its bindings are left alone.
	// Default: a queue of the consumer's own.
	Queue string

	// Keys are bound on a direct or topic exchange, such as "order.*". Removing one here does not unbind it.
	Keys []string

	// Headers are bound on a headers exchange. A message must have them all, unless "x-match" is "any".
	Headers map[string]string
}

// With returns the consumer with the options that o sets. Middleware is added to what it has.
func (c Consumer) With(o Options) Consumer {
	had := c.Options
	c.Options = Options{
		Timeout:       cmp.Or(o.Timeout, had.Timeout),
		MaxAttempts:   cmp.Or(o.MaxAttempts, had.MaxAttempts),
		Retry:         cmp.Or(o.Retry, had.Retry),
		HoldKey:       o.HoldKey || had.HoldKey,
		SkipParked:    o.SkipParked || had.SkipParked,
		MaxWaiting:    cmp.Or(o.MaxWaiting, had.MaxWaiting),
		Concurrency:   cmp.Or(o.Concurrency, had.Concurrency),
		Window:        cmp.Or(o.Window, had.Window),
		BatchSize:     cmp.Or(o.BatchSize, had.BatchSize),
		Rate:          cmp.Or(o.Rate, had.Rate),
		SharedTx:      o.SharedTx || had.SharedTx,
		Unordered:     o.Unordered || had.Unordered,
		Middleware:    slices.Concat(had.Middleware, o.Middleware),
		Ignore:        slices.Concat(had.Ignore, o.Ignore),
		IgnoreOthers:  o.IgnoreOthers || had.IgnoreOthers,
		RenamedFrom:   cmp.Or(o.RenamedFrom, had.RenamedFrom),
		ParkUnhandled: o.ParkUnhandled || had.ParkUnhandled,
		Binding:       cmp.Or(o.Binding, had.Binding),
		ConsumerGroup: cmp.Or(o.ConsumerGroup, had.ConsumerGroup),
		KeyRetention:  cmp.Or(o.KeyRetention, had.KeyRetention),
		StartAt:       cmp.Or(o.StartAt, had.StartAt),
		Reset:         had.Reset,

		FailureThreshold:    cmp.Or(o.FailureThreshold, had.FailureThreshold),
		ProviderKeyLifetime: cmp.Or(o.ProviderKeyLifetime, had.ProviderKeyLifetime),
	}
	if o.Reset != nil {
		c.Options.Reset = o.Reset
	}
	return c
}
