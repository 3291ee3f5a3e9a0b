// Package match finds a text in a row or a message, in whatever encoding it stands there.
package match

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// Text is what is searched for.
type Text struct {
	exact, folded []byte

	isAddress bool

	// isID is true of a text such as cus_aB1, which in other letter case may be someone else's.
	isID bool
}

// NewText refuses a text that is too short to be one person's.
func NewText(text string) (Text, error) {
	text = strings.TrimSpace(text)
	if utf8.RuneCountInString(text) < 4 || !utf8.ValidString(text) || strings.ContainsAny(text, "\r\n") {
		return Text{}, errors.New("give one line of text, with at least four characters")
	}
	t := Text{exact: norm.NFC.Bytes([]byte(text)), isAddress: strings.Contains(text, "@")}
	t.folded = bytes.ToLower(t.exact)
	t.isID = !t.isAddress && strings.ContainsAny(text, "0123456789")
	return t, nil
}

// Verdict says how something holds a text. Where it does so in several ways, the highest counts.
type Verdict int

// Only Whole is erased unasked.
const (
	Absent   Verdict = iota
	Longer           // It is part of another word: joann@example.com, or cus_12.
	Unopened         // It was not seen, in a body that could not be read.
	Unsure           // It is joined to more, as in jo.ann@example.com or order-cus_1, or stands among bytes that are no text.
	Whole
)

// Match is a verdict. For Unsure it may show what the text is joined to, with a star in the text's place.
type Match struct {
	Verdict Verdict
	Around  string
}

// Or returns the one with the higher verdict.
func (m Match) Or(other Match) Match {
	if other.Verdict > m.Verdict {
		return other
	}
	return m
}

// inPlain judges data as it stands, with nothing decoded.
func (t Text) inPlain(data []byte) Match {
	if isBinary(data) {
		// Nothing there says where a value ends: the byte after cus_1 may be a length that looks like a 2.
		// Without its zeros, UTF-16 reads as ASCII.
		if bytes.Contains(bytes.ToLower(bytes.ReplaceAll(data, []byte{0}, nil)), t.folded) {
			return Match{Verdict: Unsure}
		}
		return Match{}
	}
	data = norm.NFC.Bytes(data)
	found := t.judgeEach(bytes.ToLower(data), t.folded)
	if found.Verdict == Whole && t.isID && t.judgeEach(data, t.exact).Verdict != Whole {
		return Match{Unsure, "in other letter case"}
	}
	return found
}

func isBinary(data []byte) bool { return bytes.ContainsFunc(data, isControl) }

func isControl(r rune) bool { return r < ' ' && r != '\t' && r != '\n' && r != '\r' }

// judgeEach judges every place at which text stands in data.
func (t Text) judgeEach(data, text []byte) (best Match) {
	for from := 0; best.Verdict != Whole; {
		i := bytes.Index(data[from:], text)
		if i < 0 {
			break
		}
		start, end := from+i, from+i+len(text)
		const context = 64
		before, after := data[max(start-context, 0):start], data[end:min(end+context, len(data))]
		best = best.Or(t.judge(string(before), string(after)))
		from = start + 1
	}
	return best
}

// judge looks at what stands on each side. A side that is not plainly an end, nor plainly more of a word, leaves it unsure.
func (t Text) judge(before, after string) Match {
	before, after = t.joinedBefore(before), t.joinedAfter(after)
	previous, _ := utf8.DecodeLastRuneInString(before)
	first, _ := utf8.DecodeRune(t.folded)
	last, _ := utf8.DecodeLastRune(t.folded)
	next, _ := utf8.DecodeRuneInString(after)
	switch {
	case before == "" && after == "":
		return Match{Verdict: Whole}
	case isWordy(previous) && isWordy(first), isWordy(last) && isWordy(next):
		return Match{Verdict: Longer}
	}
	return Match{Unsure, fmt.Sprintf("%.24s*%.24s", before, after)}
}

// isWordy is true of digits, and of the letters of scripts that put spaces between their words.
func isWordy(r rune) bool {
	return unicode.IsDigit(r) || unicode.In(r, unicode.Latin, unicode.Greek, unicode.Cyrillic)
}

// parts reports whether r ends a value, because it is a space or one of the separators. One that is in the text
// itself cannot: Ann Lee may be the end of Mary Ann Lee.
func (t Text) parts(r rune, separators string) bool {
	return (unicode.IsSpace(r) || strings.ContainsRune(separators, r)) && (r == '"' || !bytes.ContainsRune(t.folded, r))
}

// alwaysPart are the separators that no email address holds.
const alwaysPart = `"<>()[],:;`

var endsInEntity = regexp.MustCompile(`&#?\w+;$`)

// joinedBefore returns the end of s that belongs with the text, without an opening quote.
func (t Text) joinedBefore(s string) string {
	separators := alwaysPart
	if !t.isAddress {
		separators += "/=&?|"
	}
	if entity := endsInEntity.FindString(s); entity != "" { // It stands for a character, as in o&#39;ann.
		return entity
	}
	joined := s[len(strings.TrimRightFunc(s, func(r rune) bool { return !t.parts(r, separators) })):]
	return strings.TrimLeft(joined, "'`{“‘«")
}

var startsWithEntity = regexp.MustCompile(`^&#?\w+;`)

// joinedAfter returns the start of s that belongs with the text, without a closing quote or the end of a sentence.
func (t Text) joinedAfter(s string) string {
	if entity := startsWithEntity.FindString(s); entity != "" {
		return entity
	}
	if end := strings.IndexFunc(s, func(r rune) bool { return t.parts(r, alwaysPart+"/=&?|#") }); end >= 0 {
		s = s[:end]
	}
	return strings.TrimRight(s, "'`}”’».!")
}
