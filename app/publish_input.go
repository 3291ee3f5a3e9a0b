package app

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"

	"example.com/millrace/app/internal/input"
)

// maxInput bounds what publish holds in memory.
const maxInput = 256 << 20

// eachObject calls do for each object in JSON Lines, in a run of pretty-printed objects, or in one array.
// Its error names the line on which that object begins.
func eachObject(file io.Reader, do func(object []byte) error) error {
	text, err := input.Read(file, maxInput)
	if err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	failAt := func(offset int64, err error) error {
		rest := bytes.TrimLeft(text[offset:], ", \t\r\n")
		return fmt.Errorf("line %d: %w", 1+bytes.Count(text[:len(text)-len(rest)], []byte("\n")), err)
	}
	const advice = "write one whole JSON object per line or after another, or one array of them"

	inArray := bytes.HasPrefix(bytes.TrimSpace(text), []byte("["))
	if inArray {
		_, _ = decoder.Token() // It is that bracket.
	}
	for decoder.More() {
		offset := decoder.InputOffset()
		var object json.RawMessage
		if err := decoder.Decode(&object); err != nil {
			return failAt(offset, fmt.Errorf("%w (%s)", err, advice))
		}
		if object[0] != '{' {
			return failAt(offset, fmt.Errorf("this is no JSON object (%s)", advice))
		}
		if err := do(object); err != nil {
			return failAt(offset, err)
		}
	}
	offset := decoder.InputOffset()
	if rest := string(bytes.TrimSpace(text[offset:])); inArray && rest != "]" || !inArray && rest != "" {
		return failAt(offset, fmt.Errorf("the brackets do not match (%s)", advice))
	}
	return nil
}
