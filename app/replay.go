package app

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/term"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/printable"
)

type replayCmd struct {
	Which selection `embed:""`
	Force bool      `help:"Also apply a message that is too old to be proved new, or whose call to a provider has an unknown outcome."`
}

func (cmd replayCmd) Run(ctx context.Context, c *cli) error {
	return cmd.Which.run(ctx, c, operator.Bulk{Force: cmd.Force})
}

type discardCmd struct {
	Which selection `embed:""`
}

func (cmd discardCmd) Run(ctx context.Context, c *cli) error {
	return cmd.Which.run(ctx, c, operator.Bulk{Discard: true})
}

type selection struct {
	IDs      []int64      `arg:"" optional:"" name:"id" help:"The ids that list shows."`
	Matching letterFilter `embed:""`
	Yes      bool         `help:"At a terminal, do not ask before acting on all that match."`
	Format   format       `embed:""`
}

// run goes on after a failure, and reports on every letter.
func (s selection) run(ctx context.Context, c *cli, b operator.Bulk) error {
	if (len(s.IDs) == 0) == (s.Matching == letterFilter{}) {
		return errors.New("give either ids, or --consumer NAME, --cause TEXT or both")
	}
	return c.operate(func(o *operator.Operator) (err error) {
		results := &results{format: s.Format}
		b.Each = results.add
		if len(s.IDs) == 0 {
			err = s.onAll(ctx, o, b)
		} else {
			err = s.onEach(ctx, o, b)
		}
		return cmp.Or(err, results.end(err))
	})
}

func (s selection) onEach(ctx context.Context, o *operator.Operator, b operator.Bulk) error {
	for _, id := range s.IDs {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		var a operator.Action
		var err error
		if b.Discard {
			a, err = o.Discard(ctx, id)
		} else {
			a, err = o.Replay(ctx, id, b.Force)
		}
		b.Each(id, a.Result, err)
	}
	return nil
}

func (s selection) onAll(ctx context.Context, o *operator.Operator, b operator.Bulk) error {
	b.Filter = s.Matching.filter(0)
	count, last, err := o.CountDeadLetters(ctx, b.Filter)
	if err != nil || count == 0 {
		return err
	}
	b.Filter.UpTo = last
	if !s.Yes && !confirmed(ctx, fmt.Sprintf("Dead letters that match: %d.", count)) {
		return operator.ErrDeclined
	}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		b.Each = withProgress(b.Each, count)
	}
	action, err := o.RunBulk(ctx, b)
	if action.Result != "" {
		fmt.Fprintf(os.Stderr, "%d of %d: %s.\n", action.Done(), action.Total, action.Summary())
	}
	return err
}

// withProgress keeps a count on the terminal's last line. The cursor stays in front of it, so other output replaces it.
func withProgress(each func(int64, string, error), total int64) func(int64, string, error) {
	done := 0
	return func(letter int64, outcome string, err error) {
		fmt.Fprint(os.Stderr, "\x1b[K")
		each(letter, outcome, err)
		done++
		fmt.Fprintf(os.Stderr, "%d of %d\r", done, total)
	}
}

// results prints the letters' outcomes a page at a time, so that any number of them takes little memory.
type results struct {
	format          format
	page            bytes.Buffer
	count, failures int
}

func (r *results) add(id int64, outcome string, err error) {
	result := struct {
		ID      int64  `json:"id"`
		Outcome string `json:"outcome"`
		Error   string `json:"error,omitempty"`
	}{ID: id, Outcome: outcome}
	if err != nil {
		result.Outcome = "failed"
		result.Error = err.Error()
		r.failures++
	}
	r.count++
	if r.count%100 == 0 {
		defer r.flush()
	}
	if !r.format.JSON {
		fmt.Fprintf(&r.page, "%d  %s  %s\n", id, result.Outcome, printable.Text(result.Error))
		return
	}
	separator := ","
	if r.count == 1 {
		separator = "["
	}
	text, _ := json.Marshal(result) // It holds only text and a number.
	fmt.Fprintf(&r.page, "%s%s", separator, text)
}

func (r *results) flush() {
	fmt.Print(r.page.String())
	r.page.Reset()
}

// end finishes the output of a run that ended with err, and returns an error if any letter failed.
func (r *results) end(err error) error {
	r.flush()
	switch {
	case r.format.JSON && r.count > 0:
		fmt.Println("]")
	case err != nil:
	case r.format.JSON:
		fmt.Println("[]")
	case r.count == 0:
		fmt.Println("There are no dead letters that match.")
	}
	if r.failures > 0 {
		return fmt.Errorf("%d of %d failed", r.failures, r.count)
	}
	return nil
}
