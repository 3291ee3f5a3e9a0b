package app

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"example.com/millrace/app/erase"
	"example.com/millrace/app/internal/input"
	"example.com/millrace/app/operator"
	"example.com/millrace/internal/process"
)

type eraseCmd struct {
	Text       string   `arg:"" optional:"" help:"Such as an email address. Leave it out to read it from the standard input, which no shell remembers."`
	DryRun     bool     `help:"Only find it."`
	Yes        bool     `help:"At a terminal, do not ask."`
	AlsoUnsure bool     `help:"Also erase what is listed as unsure, which may be someone else's."`
	AlsoUnread bool     `help:"Also erase from the topics on sql:// that have no consumer."`
	Topic      []string `placeholder:"NAME" help:"A Kafka topic that a module with no Emits sends to. Without it, all are searched."`
	Format     format   `embed:""`
}

func (cmd eraseCmd) Run(ctx context.Context, c *cli) error {
	if cmd.Text == "" {
		line, err := input.Read(os.Stdin, 1<<20)
		if err != nil {
			return err
		}
		cmd.Text = string(line)
	}
	return c.with(func(s *process.Process) error {
		eraser := erase.New(s.Operator)
		found, err := eraser.Search(ctx, erase.Request{Text: cmd.Text, AlsoUnsure: cmd.AlsoUnsure, AlsoUnread: cmd.AlsoUnread, Topics: cmd.Topic})
		if err != nil {
			return fmt.Errorf("%w; nothing was erased", err)
		}
		if !cmd.DryRun {
			if err := cmd.erase(ctx, eraser, found); err != nil {
				return err
			}
		}
		err = show(cmd.Format, found.Findings(), func(w io.Writer) { printFindings(w, found, !cmd.DryRun) })
		if err == nil && found.Has(erase.NotSearched) {
			return errors.New("not everything could be searched, so the text may be left in what is listed as not searched")
		}
		return err
	})
}

func (cmd eraseCmd) erase(ctx context.Context, eraser *erase.Eraser, found *erase.Search) error {
	if !cmd.Yes && term.IsTerminal(int(os.Stdin.Fd())) {
		printFindings(os.Stderr, found, false)
		if !confirmed(ctx, "What is erased cannot be brought back.") {
			return operator.ErrDeclined
		}
	}
	return eraser.Erase(ctx, found)
}

func printFindings(w io.Writer, found *erase.Search, erased bool) {
	for _, f := range found.Findings() {
		count := fmt.Sprint(f.Count)
		if len(f.Examples) > 0 {
			count += " (" + strings.Join(f.Examples, ", ") + ")"
		}
		switch {
		case f.Kind == erase.OutOfReach:
			say(w, "Unknown for %s. %s", f.Place, f.Stays)
		case f.Kind == erase.NotSearched:
			say(w, "Not searched in %s: %s. %s", f.Place, count, f.Stays)
		case f.Kind == erase.Doubtful:
			say(w, "Unsure in %s: %s. %s", f.Place, count, f.Stays)
		case f.Kind == erase.OtherWord:
			say(w, "Part of a longer word in %s: %s. %s", f.Place, count, f.Stays)
		case f.Stays != "":
			say(w, "Left in %s: %s. %s", f.Place, count, f.Stays)
		case erased:
			say(w, "Erased from %s: %d.", f.Place, f.Count)
		case len(f.Examples) > 0:
			say(w, "Can be erased from %s: %d. Among them: %s.", f.Place, f.Count, strings.Join(f.Examples, ", "))
		default:
			say(w, "Can be erased from %s: %d.", f.Place, f.Count)
		}
	}
	if !found.Has(erase.Found, erase.Doubtful, erase.NotSearched, erase.OutOfReach) {
		row(w, "The text was not found.")
	}
	if found.ChangesHistory() {
		row(w, "Once they are erased, rebuild and reprocess leave out these messages of the broker, "+
			"and a rebuild that would lack some refuses unless it is given --without-erased.")
	}
	row(w, "Your own tables, logs and backups were not searched.")
}
