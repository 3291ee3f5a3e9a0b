// Package printable makes what a message or a server has said safe to show.
package printable

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Text shows control characters, direction marks and bytes that are not
// UTF-8 as escapes, so that a message cannot steer a terminal or disguise itself.
func Text(s string) string {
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

// Line is [Text] for up to 1,000 characters, with semicolons in place of line breaks.
func Line(s string) string {
	return Text(strings.ReplaceAll(Shorten(1000, s), "\n", "; "))
}

// Clip is [Text] for at most limit characters, with an ellipsis if there are more.
func Clip(limit int, s string) string { return Text(Shorten(limit, s)) }

// Shorten cuts s as [Clip] does, and escapes nothing.
func Shorten(limit int, s string) string {
	if start := fmt.Sprintf("%.*s", limit, s); len(start) < len(s) {
		return start + "…"
	}
	return s
}
