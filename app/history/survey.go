package history

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/printable"
	"example.com/millrace/pubsub/topiclog"
)

// The flags with which an operator accepts a flaw.
const (
	partial       = "--partial"
	withoutErased = "--without-erased"
	unordered     = "--unordered"
)

// flaw is a reason why a rebuilt model could differ from the one that all of its events would make.
type flaw struct{ what, flag string }

// check fails unless the request accepts all of the flaws.
func (r Rebuild) check(flaws []flaw) error {
	accepted := map[string]bool{partial: r.Partial, withoutErased: r.WithoutErased || r.Partial, unordered: r.Unordered}
	var reasons []string
	for _, f := range flaws {
		if !accepted[f.flag] {
			reasons = append(reasons, fmt.Sprintf("%s (to rebuild all the same, add %s)", f.what, f.flag))
		}
	}
	if len(reasons) == 0 {
		return nil
	}
	return fmt.Errorf("the model could come out wrong, so nothing was deleted: %s", strings.Join(reasons, "; "))
}

// flawsOf returns those that the broker tells of, before anything is read.
func flawsOf(c handlers.Consumer, span topiclog.Span) (flaws []flaw) {
	lacksStart := "the broker no longer has the start of the topic " + c.Topic + ": "
	if span.Cut {
		flaws = append(flaws, flaw{lacksStart + "it has dropped what came before " + operate.FormatTime(cmp.Or(span.Oldest, time.Now())), partial})
	}
	if span.Elsewhere {
		flaws = append(flaws, flaw{lacksStart + "the consumer has read it on another broker too", partial})
	}
	if span.Compacted {
		flaws = append(flaws, flaw{"the topic is compacted, so the broker may at any moment remove all but the last message of each key", partial})
	}
	return flaws
}

// survey is what one reading of a topic has shown. Nothing is written meanwhile.
type survey struct {
	*past
	span topiclog.Span

	removed       int64 // positions that the broker has emptied
	erasedRecords int64
	nameless      int64 // erased records that no marker could be matched with
	givenUp       int64 // messages that were discarded as too old, and may have been applied before that
	reachesPruned bool  // Some message is old enough to have had a marker that is pruned.

	unreadable      int64
	firstUnreadable string

	partitions map[[16]byte]int32 // by the digest of an ordering key; several, once a key is split
	splitKeys  int64
}

const several = -1

// survey reads all that a rebuild would apply, and compares it with what the consumer has applied.
func (h *History) survey(ctx context.Context, c handlers.Consumer, r Rebuild) (*survey, error) {
	// The markers are read before the span, so the message of each lies before its end.
	known, err := h.readPastWithMarkers(ctx, c)
	if err != nil {
		return nil, err
	}
	s := &survey{past: known, partitions: map[[16]byte]int32{}}
	if s.span, err = h.span(ctx, c, c.Options.StartAt, rebuildInstead); err != nil {
		return nil, err
	}
	if err := r.check(flawsOf(c, s.span)); err != nil {
		return nil, err
	}
	records, err := h.inspect(ctx, c, s.span, s.add, r.Tell)
	if err != nil {
		return nil, err
	}
	s.removed, err = h.removed(ctx, c, s.span, records)
	return s, err
}

func (s *survey) add(m consume.Seen) {
	s.reachesPruned = s.reachesPruned || !m.Marker.OccurredAt.Truncate(time.Microsecond).After(s.horizon.Time)
	switch fate := s.fateOf(m); {
	case fate == tooOld:
		s.givenUp++
		return
	case fate == discarded, fate == pending && m.Err != nil: // It will not be applied, so it does not stand for any marker.
		return
	}
	hasMarker := s.match(m.Marker)
	switch {
	case s.isErased(m):
		s.erasedRecords++
		if !hasMarker {
			s.nameless++
		}
	case m.Ignored:
	case m.Err == nil:
		s.addKey(m.Key, m.Partition)
	case s.mayHaveBeenApplied(m):
		s.unreadable++
		if s.unreadable == 1 {
			s.firstUnreadable = fmt.Sprintf("position %d of partition %d: %s", m.Position, m.Partition, printable.Shorten(200, printable.Line(m.Err.Error())))
		}
	}
}

// addKey looks for keys that lie in several partitions, between which the broker keeps no order.
func (s *survey) addKey(key string, partition int32) {
	if key == "" || len(s.span.Parts) < 2 {
		return
	}
	sum := sha256.Sum256([]byte(key))
	digest := [16]byte(sum[:16])
	switch first, seen := s.partitions[digest]; {
	case !seen:
		s.partitions[digest] = partition
	case first != partition && first != several:
		s.partitions[digest] = several
		s.splitKeys++
	}
}

func (s *survey) flaws(c handlers.Consumer) []flaw {
	flaws := flawsOf(c, s.span)
	counted := func(count int64, flag, text string) {
		if count > 0 {
			flaws = append(flaws, flaw{fmt.Sprint(count, " ", text), flag})
		}
	}
	where := "the topic " + c.Topic
	if start := c.Options.StartAt; !start.IsZero() {
		where += " from its StartAt, " + operate.FormatTime(start) + ", on"
	}
	counted(s.removed, partial, "records have been removed from within the topic, as compaction does")
	counted(s.unmatched()-s.nameless, partial, "messages that the consumer has applied are now discarded or unreadable, or were not found in "+where)
	if s.horizon.Valid && !s.reachesPruned {
		flaws = append(flaws, flaw{"the consumer has applied messages whose markers were pruned, and none is that old in " + where, partial})
	}
	counted(s.unreadable, partial, "messages that the consumer has had cannot be read by this build, the first at "+s.firstUnreadable)
	counted(s.givenUp, partial, "records would be skipped because a copy was discarded as too old, though the first may have been applied")
	counted(s.erasedRecords, withoutErased, "erased messages would be left out, and may have counted towards other rows too")
	counted(s.splitKeys, unordered, "ordering keys lie in more than one partition, as after partitions were added, so their order is not known")
	return flaws
}
