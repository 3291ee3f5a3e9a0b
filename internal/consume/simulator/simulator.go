// Package simulator runs several replicas of the real scheduler in one goroutine, against models of the database, a
// broker, a provider and the clock. A seed chooses the options, the traffic, the interleaving and the faults.
//
// It checks the promises at each step (check.go), and that everything ends once the faults do. Only tests use it.
package simulator

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// Run simulates one seed, and adds its faults to a count by kind. An error has the seed, and the history that led up to it.
func Run(seed uint64, faults map[string]int) error {
	if w := newWorld(seed, faults); w.play() == nil {
		return nil
	}
	again := newWorld(seed, map[string]int{})
	again.history = []string{}
	return again.play()
}

// world is one simulation.
type world struct {
	scenario
	seed   uint64
	random *rand.Rand
	now    time.Time
	agenda agenda
	steps  int

	db         Database
	partitions []*partition
	replicas   []*replica // those of the service, some of which may be dead
	rebuilder  *replica   // is set from the start of a rebuild until one has finished
	rebuiltAt  time.Time
	rereadings int
	rateFreeAt time.Time
	rateWasted time.Duration // is what had been booked ahead when the faults ended, mostly by replicas that died

	calm                   bool
	dbBackAt, providerBack time.Time

	faults  map[string]int
	history []string // is nil unless it is kept
	broken  error
}

var start = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func newWorld(seed uint64, faults map[string]int) *world {
	w := &world{seed: seed, random: rand.New(rand.NewPCG(seed, 1)), now: start, faults: faults}
	w.scenario = chooseScenario(w.random)
	return w
}

// play runs the scenario until all has ended, or a promise is broken.
func (w *world) play() error {
	w.begin()
	w.keepStriking()
	w.runUntil(w.stormLasts)
	w.calmDown()
	for calmSince := w.elapsed(); w.broken == nil; {
		unsettled := w.firstUnsettled()
		if unsettled == "" {
			break
		}
		if w.elapsed()-calmSince > w.bound() {
			w.fail("%s, %s after the faults ended", unsettled, w.bound())
		}
		w.runUntil(w.elapsed() + time.Second)
		w.checkDueKeysAreTaken()
	}
	return w.broken
}

func (w *world) begin() {
	w.db = Database{Now: func() time.Time { return w.now }, MaxWaiting: w.maxWaiting}
	for range w.partitionCount {
		w.partitions = append(w.partitions, &partition{})
	}
	for _, p := range w.traffic {
		w.after(p.at, func() { w.publish(p.event) })
	}
	for range w.replicaCount {
		w.replicas = append(w.replicas, w.startReplica(w.firstBuild))
	}
}

func (w *world) elapsed() time.Duration { return w.now.Sub(start) }

// maxSteps ends a simulation in which things happen without time passing.
const maxSteps = 5_000_000

func (w *world) runUntil(end time.Duration) {
	for w.broken == nil && len(w.agenda) > 0 && w.agenda[0].at <= end {
		next := heap.Pop(&w.agenda).(*entry)
		w.now = start.Add(next.at)
		if next.do(); w.steps > maxSteps {
			w.fail("it is busy without end")
		}
	}
	w.now = start.Add(end)
}

func (w *world) after(d time.Duration, do func()) {
	w.steps++
	heap.Push(&w.agenda, &entry{w.elapsed() + max(d, 0), w.steps, do})
}

func (w *world) chance(p float64) bool { return p > 0 && w.random.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(d) + 1))
}

// hop is the time of one way over the network.
func (w *world) hop() time.Duration { return 50*time.Microsecond + w.upTo(w.latency) }

func (w *world) fault(kind string, r *replica) {
	w.faults[kind]++
	w.note(r, kind, nil)
}

func (w *world) note(r *replica, what string, e *event) {
	if w.history == nil {
		return
	}
	line := fmt.Sprintf("%10.4fs %-12s %s", w.elapsed().Seconds(), r, what)
	if e != nil {
		line += " " + e.String()
	}
	w.history = append(w.history, line)
}

// HistoryLines is how much of a failure's history its error has.
var HistoryLines = 40

func (w *world) fail(format string, args ...any) {
	if w.broken == nil {
		last := w.history[max(len(w.history)-HistoryLines, 0):]
		w.broken = fmt.Errorf("seed %d: %s\n%+v\n%s", w.seed, fmt.Sprintf(format, args...), w.options, strings.Join(last, "\n"))
	}
}

// agenda is a heap of what is to happen, by its time and then by when it was added.
type agenda []*entry

type entry struct {
	at    time.Duration
	added int
	do    func()
}

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(e any)   { *a = append(*a, e.(*entry)) }

func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].added < a[j].added
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}
