package simulator

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// scenario is what a seed chooses before anything happens.
type scenario struct {
	options               scheduler.Options
	window, maxWaiting    int
	sharedTx, batch       bool
	callers               int  // So many of the handlers call a provider.
	givingUp              int  // So many have OnGiveUp.
	onlyIf                bool // Those that call have OnlyIf.
	acksOneByOne          bool
	partitionCount        int
	replicaCount          int
	firstBuild            build
	latency               time.Duration
	handleTime, eachTakes time.Duration // at most for a transaction, and exactly for each of its messages
	openingTakes          time.Duration // for a transaction, before its handlers
	oneCore               bool          // The database is the limit, so transactions slow each other.

	events  []*event
	traffic []publication

	stormLasts                             time.Duration
	strikes                                []strike
	strikesPerStep, flakiness, lostReplies float64
}

type publication struct {
	at    time.Duration
	event *event
}

// event is one message, of which there may be many copies.
type event struct {
	id        int
	digest    []byte
	key       string
	ordering  scheduler.Ordering
	partition int
	before    *event // in its key's order
	handler   int
	fate      fate
	newType   bool          // Only the new build handles it.
	notBefore time.Duration // Until then its handler asks for time.

	hookFails bool          // OnGiveUp has an error for it.
	needless  time.Duration // From then on, OnlyIf says no. It is zero if that never happens.

	applied bool
	process
	letGo  bool // It was parked in a way that lets its key go on.
	errors int  // of its own tries, alone
}

func (e *event) String() string { return fmt.Sprintf("%s#%d%s", e.key, e.id, e.fate) }

// fate is what is wrong with an event for good.
type fate string

const (
	healthy     fate = ""
	poison      fate = "(poison)"       // Its handler always fails.
	refused     fate = "(refused)"      // Its handler says that it never can succeed.
	invalidEmit fate = "(invalid emit)" // It fails for good, but not by its handler's word.
	locked      fate = "(locked)"       // Its tenant or its type has an outage that does not end.
	unreadable  fate = "(unreadable)"   // No handler can take it.
	unhandled   fate = "(unhandled)"
	ignored     fate = "(ignored)"
)

// build is a version of the service.
type build struct {
	hasNewType bool
	badHandler int // It fails for every message, or is 0.
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

const ms = time.Millisecond

func chooseScenario(random *rand.Rand) scenario {
	s := scenario{
		options: scheduler.Options{
			Handlers:         1 + random.IntN(3),
			Concurrency:      oneOf(random, 1, 2, 4, 28),
			BatchSize:        oneOf(random, 1, 3, 20, 500),
			FirstBatch:       oneOf(random, 2, 32, 500),
			Turns:            oneOf(random, 1, 3, 64, 64),
			CallInterval:     oneOf(random, 0, 0, 0, 2*ms, 40*ms),
			MaxAttempts:      oneOf(random, 1, 2, 5),
			FailureThreshold: oneOf(random, 1, 5, 5, 20),
			FirstRetry:       oneOf(random, 10*ms, 100*ms, 1500*ms),
			LongestRetry:     3 * time.Second,
			MaxAge:           oneOf(random, 0, 0, 0, 4*time.Second),
		},
		window:         oneOf(random, 1, 4, 30, 2000, 2000),
		maxWaiting:     oneOf(random, 5, 1_000_000, 1_000_000, 1_000_000),
		sharedTx:       random.IntN(2) == 0,
		batch:          random.IntN(5) == 0,
		acksOneByOne:   random.IntN(2) == 0,
		partitionCount: 1 + random.IntN(3),
		replicaCount:   1 + random.IntN(3),
		firstBuild:     build{hasNewType: random.IntN(2) == 0},
		latency:        oneOf(random, 200*time.Microsecond, 3*ms, 30*ms),
		handleTime:     oneOf(random, ms, 10*ms, 100*ms),
		stormLasts:     oneOf(random, 3*time.Second, 10*time.Second, 20*time.Second),
		strikesPerStep: oneOf(random, 0.02, 0.1, 0.3),
		flakiness:      oneOf(random, 0, 0.05, 0.3, 0.6),
		lostReplies:    oneOf(random, 0, 0.02, 0.2),
	}
	switch random.IntN(5) {
	case 0:
		s.options.HoldKey = true
	case 1:
		s.options.SkipParked = true
	}
	if s.batch {
		s.options.Handlers = 1
	} else {
		s.callers = random.IntN(s.options.Handlers + 1)
	}
	if random.IntN(3) == 0 {
		s.givingUp = 1 + random.IntN(s.options.Handlers)
		s.options.MaxAge = oneOf(random, 0, 500*ms, 4*time.Second, 15*time.Second)
	}
	s.onlyIf = s.callers > 0 && random.IntN(3) == 0
	// Each seed has some kinds of fault and not others. With all of them at once, the harsher ones would hide the rest.
	for _, kind := range strikes {
		if kind.name == "rebuild" && (s.givingUp > 0 || s.onlyIf) { // A consumer with either cannot have Reset.
			continue
		}
		for range oneOf(random, 0, 0, 1, 1, 3) {
			s.strikes = append(s.strikes, kind)
		}
	}
	s.chooseTraffic(random)
	return s
}

func (s *scenario) chooseTraffic(random *rand.Rand) {
	keys := oneOf(random, 1, 3, 8, 40)
	keyless := oneOf(random, 0, 0, 0.3, 1)
	unordered := random.IntN(4) == 0
	oddFates := oneOf(random, 0, 0, 0.03, 0.1)
	lockedKeys := oneOf(random, 0, 0, 0, 0, keys/4)
	lockedHandler := oneOf(random, 0, 0, 0, 0, 0, 2)
	newTypes, postponed := oneOf(random, 0, 0, 0.1), oneOf(random, 0, 0.1, 0.4)
	count := 5 + random.IntN(50)
	badFrom, badRun := random.IntN(count), oneOf(random, 0, 0, 0, 0, 0, 0, 0, 0, 0, 6)
	var at time.Duration
	for id := range count {
		if random.IntN(4) == 0 { // Events come in bursts.
			at += time.Duration(random.Int64N(int64(6 * s.stormLasts / time.Duration(count))))
		}
		key := random.IntN(keys)
		e := &event{key: fmt.Sprint("k", key), partition: key % s.partitionCount, handler: 1 + random.IntN(s.options.Handlers)}
		switch {
		case random.Float64() >= keyless:
		case unordered:
			e.key, e.ordering = fmt.Sprint("own", id), scheduler.Unordered
		default:
			e.key, e.ordering = fmt.Sprint("partition", e.partition), scheduler.ByPartition
		}
		switch {
		case id >= badFrom && id < badFrom+badRun:
			e.fate, e.handler = poison, 1
		case (key < lockedKeys || e.handler == lockedHandler) && e.ordering == scheduler.ByKey:
			e.fate = locked
		case random.Float64() < oddFates:
			e.fate = oneOf(random, poison, refused, invalidEmit, unreadable, unhandled, ignored)
		case random.Float64() < newTypes:
			e.newType = true
		case random.Float64() < postponed:
			e.notBefore = min(at+time.Duration(random.Int64N(int64(8*time.Second))), s.stormLasts+2*time.Second)
		}
		e.hookFails = s.givingUp > 0 && random.IntN(10) == 0
		if s.onlyIf && random.IntN(3) == 0 {
			e.needless = at + time.Duration(random.Int64N(int64(3*time.Second)))
		}
		s.send(min(at, s.stormLasts), e)
		if random.IntN(8) == 0 { // Its producer sends an earlier one again.
			s.traffic = append(s.traffic, publication{min(at, s.stormLasts), oneOf(random, s.events...)})
		}
	}
}

// send adds a new event to the traffic.
func (s *scenario) send(at time.Duration, e *event) {
	e.id = len(s.events)
	e.digest = []byte{byte(e.id), byte(e.id >> 8)}
	e.handler = cmp.Or(e.handler, 1)
	for _, earlier := range slices.Backward(s.events) {
		if earlier.key == e.key {
			e.before = earlier
			break
		}
	}
	s.events = append(s.events, e)
	s.traffic = append(s.traffic, publication{at, e})
}

// Digest implements [scheduler.Body].
func (e *event) Digest() []byte { return e.digest }
