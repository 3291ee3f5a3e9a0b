package app

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/process"
)

// operate runs do for a command that needs the database.
func (c *cli) operate(do func(*operator.Operator) error) error {
	return c.withOperator(func(o *operator.Operator) error {
		if err := o.Ping(context.Background()); err != nil {
			return err
		}
		return do(o)
	})
}

func (c *cli) withOperator(do func(*operator.Operator) error) error {
	if c.Settings.DatabaseURL == "" {
		return service.ErrNoDatabase
	}
	return c.with(func(s *process.Process) error { return do(s.Operator) })
}

type statusCmd struct {
	Format format `embed:""`
}

func (cmd statusCmd) Run(ctx context.Context, c *cli) error {
	return c.withOperator(func(o *operator.Operator) error {
		status, err := o.Status(ctx)
		if err != nil {
			printBacklogs(status)
			return err
		}
		return show(cmd.Format, status, func(w io.Writer) {
			printFigures(w, status)
			printRemarks(w, status)
			printAlerts(w, status)
		})
	})
}

// printBacklogs tells what is known without the database.
func printBacklogs(s operator.Status) {
	for _, c := range s.Consumers {
		for _, b := range c.Backlogs {
			if b.Messages != nil {
				say(os.Stderr, "Backlog of %s on %s: %s", c.Name, b.Broker, b)
			}
		}
	}
}

func printFigures(w io.Writer, s operator.Status) {
	heads := []any{"CONSUMER"}
	for _, broker := range s.Brokers {
		heads = append(heads, "BACKLOG "+broker)
	}
	row(w, append(heads, "DEAD LETTERS", "PER SECOND", "APPLIED", "DUPLICATES", "RETRIES", "IGNORED", "WAITING")...)
	for _, c := range s.Consumers {
		cells := []any{c.Name}
		for _, backlog := range c.Backlogs {
			cells = append(cells, backlog)
		}
		rate := fmt.Sprintf("%.1f", c.PerSecond)
		row(w, append(cells, c.DeadLetters, rate, c.Applied, c.Duplicates, c.Retries, c.Ignored, c.Waiting)...)
	}
	fmt.Fprint(w, "\nThe rate is over the last minute, and the counts after it over the last hour.\n")
	if s.CountsSince != nil {
		say(w, "They go back only to %s, when counting began or the database crashed.",
			s.CountsSince.UTC().Format(time.RFC3339))
	}
}

func printRemarks(w io.Writer, s operator.Status) {
	for _, c := range s.Consumers {
		if len(c.Replicas) > 0 {
			say(w, "%s is run by %s", c.Name, strings.Join(c.Replicas, ", "))
		}
		if c.GivenUp > 0 {
			say(w, "%s has given up %d in the last hour; lookup tells why", c.Name, c.GivenUp)
		}
		if c.Skipped > 0 {
			say(w, "%s has skipped %d calls that were no longer needed", c.Name, c.Skipped)
		}
		if len(c.IgnoredTypes) > 0 {
			say(w, "%s has ignored %s", c.Name, c.IgnoredTypes)
		}
	}
	if s.Timers.Pending > 0 {
		say(w, "Timers that have not fired: %d", s.Timers.Pending)
	}
	if len(s.Outbox) == 0 {
		row(w, "The outbox is empty.")
	}
	for _, t := range s.Outbox {
		say(w, "The outbox holds %d for %s.", t.Rows, t.Topic)
	}
}

func printAlerts(w io.Writer, s operator.Status) {
	fmt.Fprintln(w)
	alerts := s.Alerts()
	if len(alerts)+len(s.Unchecked) == 0 {
		row(w, "Nothing is wrong.")
	}
	for _, alert := range alerts {
		row(w, printable.Clip(1000, alert.Text))
		if alert.Since != nil {
			say(w, "  since %s", alert.Since.UTC().Format(time.RFC3339))
		}
	}
	for _, doubt := range s.Unchecked {
		row(w, doubt)
	}
}
