// Package input reads the files that people give a command.
package input

import (
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns UTF-8, also for a file that begins with a byte order mark.
func Read(file io.Reader, limit int64) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), limit+1))
	if int64(len(text)) > limit {
		return nil, fmt.Errorf("the input is larger than %d MiB: split it", limit>>20)
	}
	return text, err
}
