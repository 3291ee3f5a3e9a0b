package app

import (
	"context"
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"example.com/millrace/internal/admin"
	"example.com/millrace/internal/erase"
	"example.com/millrace/internal/input"
)

type eraseCmd struct {
	Text   string `arg:"" optional:"" help:"Such as an email address. Leave it out to read it from the standard input, which no shell remembers."`
	DryRun bool   `help:"Only find it."`
	Yes    bool   `help:"At a terminal, do not ask."`
	Format format `embed:""`
}

func (cmd eraseCmd) Run(ctx context.Context, c *cli) error {
	if cmd.Text == "" {
		line, err := input.Read(os.Stdin, 1<<20)
		if err != nil {
			return err
		}
		cmd.Text = string(line)
	}
	text, err := erase.NewText(cmd.Text)
	if err != nil {
		return err
	}
	return c.operate(func(o *admin.Operator) error {
		findings, err := cmd.inDatabase(ctx, o, text)
		if err != nil {
			return err
		}
		findings = append(findings, o.FindOnBrokers(ctx, text)...)
		return show(cmd.Format, append([]erase.Finding{}, findings...), func(w io.Writer) {
			printFindings(w, findings, !cmd.DryRun)
			row(w, "Your own tables, logs and backups were not searched.")
		})
	})
}

func (cmd eraseCmd) inDatabase(ctx context.Context, o *admin.Operator, text erase.Text) ([]erase.Finding, error) {
	if cmd.DryRun || !cmd.Yes && term.IsTerminal(int(os.Stdin.Fd())) {
		findings, err := erase.Find(ctx, o.DB, text, false)
		if err != nil || cmd.DryRun {
			return findings, err
		}
		printFindings(os.Stderr, findings, false)
		if !confirmed(ctx, "What is erased cannot be brought back.") {
			return nil, admin.ErrDeclined
		}
	}
	return o.Erase(ctx, text)
}

func printFindings(w io.Writer, findings []erase.Finding, erased bool) {
	for _, f := range findings {
		switch {
		case f.Count == 0:
			say(w, "Unknown for %s. %s", f.Place, f.Stays)
		case f.Stays != "" && len(f.Examples) > 0:
			say(w, "Left in %s: %d (%s). %s", f.Place, f.Count, strings.Join(f.Examples, ", "), f.Stays)
		case f.Stays != "":
			say(w, "Left in %s: %d. %s", f.Place, f.Count, f.Stays)
		case erased:
			say(w, "Erased from %s: %d.", f.Place, f.Count)
		default:
			say(w, "Can be erased from %s: %d.", f.Place, f.Count)
		}
	}
	if len(findings) == 0 {
		row(w, "The text was not found.")
	}
}
