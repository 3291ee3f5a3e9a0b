package console

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/printable"
)

// readable returns the start of a body, indented if it is JSON.
func readable(body []byte) string {
	// Indenting grows with the size times the depth, which the number of brackets bounds.
	brackets := bytes.Count(body, []byte("{")) + bytes.Count(body, []byte("["))
	var indented bytes.Buffer
	if len(body)*brackets < 1<<24 && json.Indent(&indented, body, "", "  ") == nil {
		body = indented.Bytes()
	}
	return operate.Lines(printable.Shorten(64<<10, string(body)))
}

// chart returns an SVG path with a bar for each count, 20 units high at most.
func chart(counts []int64) string {
	var path strings.Builder
	for x, n := range counts {
		if n > 0 {
			fmt.Fprintf(&path, "M%d.5 20v-%d", x, max(1, 20*n/slices.Max(counts)))
		}
	}
	return path.String()
}
