package app

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/term"

	"example.com/millrace/internal/printable"
)

type format struct {
	JSON bool `name:"json" help:"Print JSON."`
}

// show prints value as JSON, or else what text writes, with its tabs aligned.
func show[T any](f format, value T, text func(io.Writer)) error {
	if f.JSON {
		return json.NewEncoder(os.Stdout).Encode(value)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	text(table)
	return table.Flush()
}

// row writes one line of a table. No cell can steer the terminal.
func row(w io.Writer, cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if t, ok := cell.(time.Time); ok {
			cell = t.UTC().Format(time.RFC3339)
		}
		texts[i] = printable.Text(fmt.Sprint(cell))
	}
	fmt.Fprintln(w, strings.Join(texts, "\t"))
}

// say writes one line that cannot steer the terminal either.
func say(w io.Writer, format string, args ...any) { row(w, fmt.Sprintf(format, args...)) }

// confirmed asks at a terminal. In a script it does not.
func confirmed(ctx context.Context, warning string) bool {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return true
	}
	fmt.Fprint(os.Stderr, warning, " Go on? [y/N] ")
	answer := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case word := <-answer:
		return word == "y" || word == "yes"
	case <-ctx.Done():
		return false
	}
}
