package operate

import (
	"strings"
	"time"

	"example.com/millrace/internal/printable"
)

// Lines is [printable.Text] for text whose line breaks should stay.
func Lines(s string) string {
	lines := strings.Split(strings.ReplaceAll(s, "\r\n", "\n"), "\n")
	for i, line := range lines {
		lines[i] = printable.Text(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

// FormatTime writes a time as operators read it.
func FormatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }
