package app

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"example.com/millrace/app/admin"
	"example.com/millrace/app/service"
)

// operate runs do for a command that needs the database.
func (c *cli) operate(do func(*admin.Operator) error) error {
	if c.Settings.DatabaseURL == "" {
		return service.ErrNoDatabase
	}
	return c.with(func(s *service.Service) error { return do(s.Operator) })
}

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

type statusCmd struct {
	Format format `embed:""`
}

func (cmd statusCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		status, err := o.Status(ctx)
		if err != nil {
			return err
		}
		return show(cmd.Format, status, func(w io.Writer) {
			fmt.Fprint(w, "CONSUMER")
			for _, broker := range status.Brokers {
				fmt.Fprint(w, "\tBACKLOG ", broker)
			}
			fmt.Fprintln(w, "\tDEAD LETTERS\tPER SECOND\tAPPLIED\tDUPLICATES\tRETRIES\tIGNORED\tWAITING")
			for _, c := range status.Consumers {
				fmt.Fprint(w, admin.Printable(c.Name))
				for _, backlog := range c.Backlogs {
					fmt.Fprint(w, "\t", backlog)
				}
				fmt.Fprintf(w, "\t%d\t%.1f\t%d\t%d\t%d\t%d\t%d\n",
					c.DeadLetters, c.PerSecond, c.Applied, c.Duplicates, c.Retries, c.Ignored, c.Waiting)
			}
			fmt.Fprint(w, "\nThe rate is over the last minute, and the counts after it over the last hour.\n")
			for _, c := range status.Consumers {
				if c.Problem != "" {
					fmt.Fprintf(w, "Problem, %s: %s\n", c.Name, admin.Printable(c.Problem))
				}
				if len(c.IgnoredTypes) > 0 {
					fmt.Fprintf(w, "Ignored by %s: %s\n", c.Name, c.IgnoredTypes)
				}
				if c.Lost > 0 {
					fmt.Fprintf(w, "Lost on the broker, %s: at least %d in the last hour. The log says which.\n", c.Name, c.Lost)
				}
			}
			for _, cause := range status.BrokerErrors() {
				fmt.Fprintln(w, admin.Printable(cause))
			}
			if t := status.Timers; t.Pending > 0 {
				fmt.Fprintf(w, "Timers: %d pending, and at most %.0f s overdue.\n", t.Pending, t.OverdueSeconds)
			}
			if len(status.Outbox) == 0 {
				fmt.Fprintln(w, "The outbox is empty.")
			}
			for _, t := range status.Outbox {
				fmt.Fprintf(w, "Outbox, %s: %d unsent, the oldest for %.0f s.", admin.Printable(t.Topic), t.Rows, t.OldestSeconds)
				if t.Failed > 0 {
					fmt.Fprintf(w, " %d failed: %s", t.Failed, admin.Printable(t.Error))
				}
				fmt.Fprintln(w)
			}
		})
	})
}

type lookupCmd struct {
	ID     string `arg:"" help:"An event id, a business key, a waiting ordering key or a timer's name."`
	Format format `embed:""`
}

func (cmd lookupCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		found, err := o.Lookup(ctx, cmd.ID)
		if err != nil {
			return err
		}
		return show(cmd.Format, found, func(w io.Writer) {
			for _, p := range found.Processed {
				fmt.Fprintf(w, "processed\t%s\t%s\n", admin.Printable(p.Consumer), p.ProcessedAt.UTC().Format(time.RFC3339))
			}
			for _, l := range found.Parked {
				fmt.Fprintf(w, "parked\t%s\t%s\tdead letter %d: %s\n", admin.Printable(l.Consumer), l.ParkedAt.UTC().Format(time.RFC3339), l.ID, admin.Printable(l.Reason))
				if e := found.Decoded[l.ID]; e != nil {
					fmt.Fprintf(w, "\t\t\t%s %.500s\n", admin.Printable(e.Type), admin.Printable(string(e.Data)))
				}
			}
			for _, k := range found.Waiting {
				fmt.Fprintf(w, "waiting\t%s\t%s\tunder the key %s, %s: %s\n", admin.Printable(k.Consumer),
					k.Since.UTC().Format(time.RFC3339), admin.Printable(k.Key), k.State(), admin.Printable(k.Cause))
			}
			for _, t := range found.Timers {
				fmt.Fprintf(w, "timer\t%s\t%s\n", admin.Printable(t.Topic), t.DueAt.UTC().Format(time.RFC3339))
			}
			if len(found.Processed)+len(found.Waiting)+len(found.Timers) == 0 {
				fmt.Fprintln(w, "No consumer has a marker for it. It has not been applied, its marker was pruned, or its consumer goes by a business key.")
			}
		})
	})
}
