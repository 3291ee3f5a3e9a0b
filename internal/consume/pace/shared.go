package pace

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/rates"
)

const (
	// longestTurn is how long one consumer keeps a rate before the next has it. A replica that dies wastes no more than this.
	longestTurn = 250 * time.Millisecond

	// Calls that leave evenly arrive a little bunched, so not quite all of the rate is used.
	usable = 0.96
)

// shared keeps a named rate. It books a turn for many calls at once, and spaces them within it.
type shared struct {
	line
	db      *postgres.DB
	request rates.Request
	turnEnd time.Time // Only the first call of the line may touch this.

	mu       sync.Mutex
	waiting  int
	recent   float64 // about how many calls come in the time of one turn
	recentAt time.Time
}

// Shared returns a consumer's part in a rate.
//
// Builds that give a name different rates still take turns together, since each turn is short. But a rate
// can be so slow that one call takes longer than a turn, up to an hour. Such a rate books its time apart,
// under the name and its interval, so that what it has booked holds up no build that has corrected it.
func Shared(db *postgres.DB, consumer, name string, perSecond float64) Pacer {
	interval := time.Duration(float64(time.Second) / (perSecond * usable))
	if interval > longestTurn {
		name = fmt.Sprintf("%s, every %s", name, interval)
	}
	return &shared{line: newLine(), db: db, request: rates.Request{
		Name: name, Consumer: consumer, Holder: rand.Text(), Interval: interval, Most: max(int(longestTurn/interval), 1),
	}}
}

func (s *shared) Await(ctx context.Context, wanted func() error) (tell func(Answer), err error) {
	defer s.arrive()()
	return func(Answer) {}, s.pass(ctx, wanted, func() (time.Duration, error) {
		interval := s.request.Interval
		if s.next.Add(interval).Sub(s.turnEnd) <= min(slack, interval/2) {
			return interval, nil
		}
		request := s.request
		request.Wanted = s.demand()
		wait, calls, err := rates.Take(ctx, s.db, request)
		if err != nil {
			return 0, fmt.Errorf("take a turn at the rate %s: %w", request.Name, err)
		}
		s.next = time.Now().Add(wait)
		s.turnEnd = s.next.Add(time.Duration(calls) * interval)
		return interval, nil
	})
}

func (s *shared) arrive() (leave func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting++
	s.recent = 1 + s.recent*math.Exp(-float64(time.Since(s.recentAt))/float64(longestTurn))
	s.recentAt = time.Now()
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.waiting--
	}
}

// demand counts the calls that are likely to come too, or calls that come one by one would each need a turn.
func (s *shared) demand() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return max(s.waiting, int(s.recent))
}
