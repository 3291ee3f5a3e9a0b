// Package wire reads the parts that every format has: headers, ids, numbers and dates.
package wire

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Header returns the first of the named headers that has a value. Letter case does not count.
func Header(msg *message.Message, names ...string) string {
	for _, name := range names {
		if value := msg.Metadata[name]; value != "" {
			return value
		}
		spelling := "" // The lowest one wins, so that every copy reads the same.
		for other, value := range msg.Metadata {
			if value != "" && strings.EqualFold(other, name) && (spelling == "" || other < spelling) {
				spelling = other
			}
		}
		if spelling != "" {
			return msg.Metadata[spelling]
		}
	}
	return ""
}

// Trim removes a byte order mark, and the white space around a JSON text.
func Trim(body []byte) []byte { return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff"))) }

// String returns a JSON string's text, or "" for any other value.
func String(raw json.RawMessage) (text string) {
	if isPlainString(raw) {
		return string(raw[1 : len(raw)-1])
	}
	if json.Unmarshal(raw, &text) != nil {
		return ""
	}
	return text
}

// AppendString writes text as package json does.
func AppendString(body []byte, text string) []byte {
	start := len(body)
	body = append(append(append(body, '"'), text...), '"')
	if isPlainString(body[start:]) && !strings.ContainsAny(text, "<>&") {
		return body
	}
	quoted, _ := json.Marshal(text) // A string always has a JSON form.
	return append(body[:start], quoted...)
}

// isPlainString is true of a JSON string that is its own text, as nearly all are.
func isPlainString(raw []byte) bool {
	special := func(c byte) bool { return c < ' ' || c > '~' || c == '"' || c == '\\' }
	return len(raw) >= 2 && raw[0] == '"' && raw[len(raw)-1] == '"' && !slices.ContainsFunc(raw[1:len(raw)-1], special)
}

var wholeNumber = regexp.MustCompile(`^-?[0-9]+$`)

// floatDigits is how many digits a float always keeps. A longer id that is written as one may have been rounded.
const floatDigits = 15

// ID reads the JSON value of the named field as an id. It returns "" for one that is missing or blank.
func ID(name string, raw json.RawMessage) (string, error) {
	id := String(raw)
	switch {
	case len(raw) == 0:
		return "", nil
	case raw[0] != '"' && wholeNumber.Match(raw): // It stays text, because a float would merge long ones.
		return string(raw), nil
	case id == "" && json.Unmarshal(raw, new(string)) != nil:
		if plain, ok := Integer(string(raw), floatDigits); ok {
			return plain, nil
		}
		return "", fmt.Errorf("%q must be a string or a whole number", name)
	case strings.ContainsRune(id, utf8.RuneError): // Every lone surrogate decodes to this.
		return "", fmt.Errorf("%q is not valid Unicode", name)
	case strings.TrimSpace(id) == "":
		return "", nil
	}
	return id, nil
}

// Timestamp is how an emitted event's date is written.
func Timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000Z") }

var layouts = []string{
	time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05", time.DateOnly,
	"2006-01-02T15:04Z07:00", "2006-01-02T15:04", "20060102T150405Z0700", "20060102",
}

// Date reads ISO 8601, or Unix seconds or milliseconds, quoted or not. It returns zero for what is no date,
// or is some language's unset one. A date without a zone counts as UTC: it only has to read the same in each copy.
func Date[Text ~string | ~[]byte](value Text) time.Time {
	text := strings.Trim(string(value), `"`)
	if strings.Contains(text, `\`) { // .NET escapes the plus sign.
		text = String([]byte(value))
	}
	text, _, _ = strings.Cut(text, "[") // Java adds the zone's name.
	if text == "" {
		return time.Time{}
	}
	text = strings.ToUpper(strings.Replace(text, " ", "T", 1))
	var date time.Time
	for _, layout := range layouts {
		if parsed, err := time.Parse(layout, text); err == nil {
			date = parsed
			break
		}
	}
	if date.IsZero() {
		if n, err := strconv.ParseFloat(text, 64); err == nil && n > 0 && n < 1e14 {
			if n < 1e11 { // seconds, until the year 5138
				n *= 1000
			}
			date = time.UnixMilli(int64(n))
		}
	}
	if date.Unix() <= 0 || date.UTC().Year() > 9999 {
		return time.Time{}
	}
	return date
}
