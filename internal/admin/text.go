package admin

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Printable shows control characters, direction marks and bytes that are not
// UTF-8 as escapes, so that a message cannot steer a terminal or disguise itself.
func Printable(s string) string {
	var out strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, s[0])
		case strconv.IsPrint(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
		s = s[size:]
	}
	return out.String()
}

// Lines is [Printable] for text whose line breaks should stay.
func Lines(s string) string {
	lines := strings.Split(strings.ReplaceAll(s, "\r\n", "\n"), "\n")
	for i, line := range lines {
		lines[i] = Printable(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

func oneLine(text string) string {
	return Printable(strings.ReplaceAll(clip(1000, text), "\n", "; "))
}

// Clip is [Printable] for at most limit characters, with an ellipsis if there are more.
func Clip(limit int, s string) string { return Printable(clip(limit, s)) }

func clip(limit int, s string) string {
	if start := fmt.Sprintf("%.*s", limit, s); len(start) < len(s) {
		return start + "…"
	}
	return s
}

// readable returns the start of a body, indented if it is JSON.
func readable(body []byte) string {
	// Indenting grows with the size times the depth, which the number of brackets bounds.
	brackets := bytes.Count(body, []byte("{")) + bytes.Count(body, []byte("["))
	var indented bytes.Buffer
	if len(body)*brackets < 1<<24 && json.Indent(&indented, body, "", "  ") == nil {
		body = indented.Bytes()
	}
	return Lines(clip(64<<10, string(body)))
}

func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }

// fired is the outcome of a timer.
const fired = "fired"
