package erase

import (
	"slices"
	"strings"

	"example.com/millrace/app/erase/internal/match"
)

// Kind says what a [Finding] counts.
type Kind string

// Only what is Found may be erased.
const (
	Found       Kind = "found"
	Doubtful    Kind = "unsure"
	OtherWord   Kind = "longer"
	NotSearched Kind = "unsearched" // It may hold the text, so the erasure is not complete.
	OutOfReach  Kind = "unknown"    // It cannot be searched, and holds nothing that this service has yet to read.
)

// Finding is what one place holds of a text.
type Finding struct {
	Place string `json:"place"`
	Kind  Kind   `json:"kind"`
	Count int64  `json:"count"`

	// Stays says why it is not erased, and what to do.
	Stays string `json:"stays,omitempty"`

	// Examples names up to ten of its rows, or shows what the text is joined to there.
	Examples []string `json:"examples,omitempty"`
}

// count adds a row to its place's findings, and returns the verdict to act on. Stays says why the place cannot be erased.
func (s *Search) count(place, stays, label string, m match.Match) match.Verdict {
	if m.Verdict == match.Unsure && s.request.AlsoUnsure {
		m = match.Match{Verdict: match.Whole}
	}
	switch m.Verdict {
	case match.Absent:
	case match.Whole:
		s.add(Finding{Place: place, Kind: Found, Count: 1, Stays: stays}, label)
	case match.Unsure:
		const why = "They may be someone else's, and were left. Erase the longer text, or add --also-unsure."
		s.add(Finding{Place: place, Kind: Doubtful, Count: 1, Stays: why}, strings.TrimSpace(label+" "+m.Around))
	case match.Unopened:
		const why = "Their bodies are no text, and their topic's format did not open them. See to TOPIC_FORMATS and the schema registry."
		s.add(Finding{Place: place, Kind: NotSearched, Count: 1, Stays: why}, label)
	case match.Longer:
		s.add(Finding{Place: place, Kind: OtherWord, Count: 1, Stays: "They were left."}, "")
	}
	return m.Verdict
}

// add adds f to the finding that says the same of its place. The example is left out if it holds the text too.
func (s *Search) add(f Finding, example string) {
	i := slices.IndexFunc(s.findings, func(other Finding) bool {
		return other.Place == f.Place && other.Kind == f.Kind && other.Stays == f.Stays
	})
	if i < 0 {
		i = len(s.findings)
		s.findings = append(s.findings, Finding{Place: f.Place, Kind: f.Kind, Stays: f.Stays})
	}
	sum := &s.findings[i]
	sum.Count += f.Count
	if example != "" && len(sum.Examples) < 10 && !slices.Contains(sum.Examples, example) && s.text.In([]byte(example)).Verdict == match.Absent {
		sum.Examples = append(sum.Examples, example)
	}
}

// Findings lists what has been found so far, and what was not searched.
func (s *Search) Findings() []Finding { return append([]Finding{}, s.findings...) }

// Has reports whether any finding is of one of the kinds.
func (s *Search) Has(kinds ...Kind) bool {
	return slices.ContainsFunc(s.findings, func(f Finding) bool { return slices.Contains(kinds, f.Kind) })
}
