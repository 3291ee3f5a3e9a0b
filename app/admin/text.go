package admin

import (
	"fmt"
	"strconv"
	"strings"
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
