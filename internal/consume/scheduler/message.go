package scheduler

import "time"

// Options are a consumer's, with the defaults filled in. Those of handlers.Options have the same meaning here.
type Options struct {
	Handlers int // how many the consumer has

	Concurrency           int
	BatchSize, FirstBatch int
	Turns                 int           // how many stored keys it runs at once
	CallInterval          time.Duration // of its Rate, if it has one

	MaxAttempts, FailureThreshold    int
	FirstRetry, LongestRetry, MaxAge time.Duration
	HoldKey, SkipParked              bool

	// OutagesInProcess never stores a message for an outage. It is for tests of other things.
	OutagesInProcess bool
}

// Source stands for the messages that come in one order and are taken back together, such as in one session with a broker.
type Source struct{ revoked bool }

// Message is what the scheduler knows of one. Whoever carries out a command may use its messages until the answer.
type Message struct {
	Body Body

	Key      string // names its queue, and is what it would be stored under
	Ordering Ordering
	Behind   string // another key, whose stored messages it must not overtake

	Handler  int  // counts from 1, and is 0 for a message that no handler can take
	Calls    bool // Its handler calls a provider.
	Shares   bool // It may be in one transaction with others,
	Follows  bool // and even with the one before it in its queue.
	Ignored  bool
	Replayed bool // It is a dead letter to which an operator gives one attempt.
	Overdue  bool // That letter was parked with ErrGiveUpFailed.

	// MayGiveUp says that its handler has OnGiveUp. While GiveUp is set, a run calls that with this cause, in place of the handler.
	MayGiveUp bool
	GiveUp    error

	Row          int64     // its id in the store, if it comes from there,
	StoredAt     time.Time // and when it was put there
	Attempts     int
	FailingSince time.Time

	// NoLetterAsOf is when the store last had no dead letter of it, and no discard. It is zero if that is not known.
	NoLetterAsOf time.Time

	queue   *queue
	arrived time.Time
	last    Result    // of its last failure
	due     time.Time // when it may run again
	outages int
	alone   bool // It has failed, or was in a transaction that did.
	toPark  bool
	stalled bool
	running bool
}

// Body is the message itself.
type Body interface {
	// Digest is the same for all its copies, and names its stored row, its dead letter and its discard.
	Digest() []byte
}

// Ordering says what a message's queue stands for.
type Ordering int

// Only a message with an ordering key of its own can hold its queue once it is parked.
const (
	ByKey       Ordering = iota
	ByPartition          // It has no key, and keeps the order of its partition or of the broker's queue.
	Unordered            // It has no key, and only its copies wait for it.
)

// Result is what became of a message, or of one try at it.
type Result struct {
	Outcome Outcome
	Took    time.Duration

	Cause   error
	Failure Failure
	Delay   time.Duration // that a Postponed message has asked for
	Needs   string        // the type of a message for OtherVersion
	ByOwner bool          // The owner's code has called the failure Permanent, and no check of ours.
}

// Outcome names a result, also in the metrics.
type Outcome string

// A message is acked with one of the first nine.
const (
	Applied   Outcome = "applied"
	Duplicate Outcome = "duplicate"
	GivenUp   Outcome = "given up" // OnGiveUp has committed with its marker.
	Skipped   Outcome = "skipped"  // OnlyIf has said that its call is not needed, and that has committed with its marker.
	Ignored   Outcome = "ignored"  // The consumer does not need its type, or a middleware let it go.
	Parked    Outcome = "parked"
	Discarded Outcome = "discarded" // It is a copy of a dead letter that an operator has discarded.
	TooOld    Outcome = "too old"   // It was read again, and is older than markers that were pruned.
	Stored    Outcome = "stored"    // It waits in the database, and will run later.

	Retried Outcome = "retried" // The handler failed, and will run again.
	Waited  Outcome = "waited"  // An outage or a lock was in the way, or the handler fails for key after key.

	Unfinished Outcome = ""
)

// Failure is the kind of a try's error. It is zero if there was none.
type Failure int

// The last three are never tried again without an operator.
const (
	Error        Failure = iota + 1 // It spends an attempt.
	Outage                          // It is not the message's fault.
	Postponed                       // The handler has asked for a wait.
	OtherVersion                    // Another version of the consumer handles its type.
	Permanent
	Unsettled // It may yet be applied: its call has an unknown outcome, or it kills the process.
	Unhandled // Nobody has decided about its type.
)

// Event is [Arrived], [Revoked], [Polled], [Drain], [Tick], or a [Run] or [Query] that has been carried out.
type Event interface{ isEvent() }

// Command is [End], [Notice], [Problem], [Run] or a [Query].
type Command interface{ isCommand() }

type (
	// Arrived brings a source's next messages.
	Arrived struct {
		Source   *Source
		Messages []*Message
	}

	// Revoked says that a source has taken its messages back. A run that has begun may finish.
	Revoked struct{ Source *Source }

	// Polled brings what the replica's poll has found.
	Polled struct{ Paused, KeysDue bool }

	// Drain lets nothing more start.
	Drain struct{}

	// Tick says that time has passed.
	Tick struct{}

	// End comes once for each message. Ack it, unless the outcome is [Unfinished].
	End struct {
		*Message
		Result
	}

	// Notice tells of a failure after which the message goes on.
	Notice End

	// Problem says why messages are not getting on. A nil cause says that they are again.
	Problem struct{ Cause error }
)

func (Arrived) isEvent()   {}
func (Revoked) isEvent()   {}
func (Polled) isEvent()    {}
func (Drain) isEvent()     {}
func (Tick) isEvent()      {}
func (End) isCommand()     {}
func (Notice) isCommand()  {}
func (Problem) isCommand() {}

// answer is a command that has come back.
type answer interface {
	Event
	takeIn(*Scheduler)
}

// roundTrip makes a type both a command and the event that answers it.
type roundTrip struct{ err error }

func (roundTrip) isEvent()   {}
func (roundTrip) isCommand() {}
