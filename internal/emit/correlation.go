package emit

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"unicode"

	"example.com/millrace/pubsub/event"
)

// CorrelationID returns the id of the flow that some work belongs to. That is the first of the
// candidates which a header can carry, or else one that is made from the work's seed.
func CorrelationID(seed string, candidates ...string) string {
	unfit := func(r rune) bool { return unicode.IsControl(r) || r == unicode.ReplacementChar }
	for _, id := range candidates {
		if id != "" && len(id) <= event.MaxKey && !strings.ContainsFunc(id, unfit) {
			return id
		}
	}
	if seed == "" { // It is a message that could not be read.
		return ""
	}
	sum := sha256.Sum256([]byte("flow " + seed))
	return fmt.Sprintf("cor_%x", sum[:16])
}
