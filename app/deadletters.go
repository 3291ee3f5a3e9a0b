package app

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/admin"
	"example.com/millrace/pubsub/deadletter"
)

type deadLettersCmd struct {
	List    listCmd    `cmd:"" help:"List parked messages, oldest first."`
	Show    showCmd    `cmd:"" help:"Show one, with its headers and body."`
	Replay  replayCmd  `cmd:"" help:"Run parked messages through the consumer that parked them."`
	Discard discardCmd `cmd:"" help:"Delete parked messages for good."`
}

type listCmd struct {
	Consumer string `placeholder:"NAME" help:"Only this consumer's."`
	After    int64  `placeholder:"ID" help:"Start after this id."`
	Limit    uint16 `default:"1000" help:"The most to list."`
	Format   format `embed:""`
}

func (cmd listCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		letters, err := deadletter.List(ctx, o.Runtime.DB, deadletter.Filter{Consumer: cmd.Consumer, After: cmd.After, Limit: int(cmd.Limit)})
		if err != nil {
			return err
		}
		return show(cmd.Format, letters, func(w io.Writer) {
			fmt.Fprintln(w, "ID\tCONSUMER\tEVENT ID\tPARKED\tATTEMPTS\tCAUSE")
			for _, l := range letters {
				fmt.Fprintf(w, "%d\t%s\t%.40s\t%s\t%d\t%.120s\n", l.ID, admin.Printable(l.Consumer), admin.Printable(l.MessageID),
					l.ParkedAt.UTC().Format(time.RFC3339), l.Attempts, admin.Printable(l.Reason))
			}
			if n := len(letters); n > 0 && n == int(cmd.Limit) {
				fmt.Fprintf(w, "For more, add --after %d\n", letters[n-1].ID)
			}
		})
	})
}

type showCmd struct {
	ID     int64  `arg:"" help:"The id that list shows."`
	Format format `embed:""`
}

func (cmd showCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		l, msg, err := deadletter.Get(ctx, o.Runtime.DB, cmd.ID)
		if err != nil {
			return err
		}
		decoded := o.Decode(ctx, l, msg)
		return show(cmd.Format, struct {
			deadletter.Letter
			Headers message.Metadata    `json:"headers"`
			Body    string              `json:"body"`
			Exact   []byte              `json:"bodyBase64"` // body cannot hold what is not UTF-8
			Decoded *admin.DecodedEvent `json:"decoded,omitempty"`
		}{l, msg.Metadata, string(msg.Payload), msg.Payload, decoded}, func(w io.Writer) {
			fmt.Fprintf(w, "consumer\t%s\nevent id\t%s\ncause\t%s\nparked\t%s\nattempts\t%d\ntimes parked\t%d\n", admin.Printable(l.Consumer),
				admin.Printable(l.MessageID), admin.Printable(l.Reason), l.ParkedAt.UTC().Format(time.RFC3339), l.Attempts, l.Times)
			for _, name := range slices.Sorted(maps.Keys(msg.Metadata)) {
				fmt.Fprintf(w, "%s\t%s\n", admin.Printable(name), admin.Printable(msg.Metadata[name]))
			}
			if decoded != nil {
				fmt.Fprintf(w, "decoded\t%s %s\n", admin.Printable(decoded.Type), admin.Printable(string(decoded.Data)))
			}
			fmt.Fprintf(w, "\n%s\n", admin.Printable(string(msg.Payload)))
		})
	})
}

type replayCmd struct {
	Which selection `embed:""`
	Force bool      `help:"Also apply a message that is too old to be proved new."`
}

func (cmd replayCmd) Run(ctx context.Context, c *cli) error {
	return cmd.Which.each(ctx, c, func(o *admin.Operator, id int64) (string, error) {
		outcome, err := o.Replay(ctx, id, cmd.Force)
		return string(outcome), err
	})
}

type discardCmd struct {
	Which selection `embed:""`
}

func (cmd discardCmd) Run(ctx context.Context, c *cli) error {
	return cmd.Which.each(ctx, c, func(o *admin.Operator, id int64) (string, error) {
		return "discarded", deadletter.Discard(ctx, o.Runtime.DB, id)
	})
}

type selection struct {
	IDs      []int64 `arg:"" optional:"" name:"id" help:"The ids that list shows."`
	Consumer string  `placeholder:"NAME" help:"All of this consumer's, oldest first."`
	Format   format  `embed:""`
}

// each goes on after a failure, and reports on every letter.
func (s selection) each(ctx context.Context, c *cli, do func(*admin.Operator, int64) (string, error)) error {
	if (len(s.IDs) == 0) == (s.Consumer == "") {
		return errors.New("give either ids or --consumer NAME")
	}
	return c.operate(func(o *admin.Operator) error {
		if s.Consumer != "" {
			letters, err := deadletter.List(ctx, o.Runtime.DB, deadletter.Filter{Consumer: s.Consumer, Limit: math.MaxInt32})
			if err != nil {
				return err
			}
			for _, l := range letters {
				s.IDs = append(s.IDs, l.ID)
			}
		}
		type result struct {
			ID      int64  `json:"id"`
			Outcome string `json:"outcome"`
			Error   string `json:"error,omitempty"`
		}
		results, failures := make([]result, len(s.IDs)), 0
		for i, id := range s.IDs {
			outcome, err := do(o, id)
			if results[i] = (result{ID: id, Outcome: outcome}); err != nil {
				results[i] = result{id, "failed", err.Error()}
				failures++
			}
		}
		err := show(s.Format, results, func(w io.Writer) {
			for _, r := range results {
				fmt.Fprintf(w, "%d\t%s\t%s\n", r.ID, r.Outcome, admin.Printable(r.Error))
			}
			if len(results) == 0 {
				fmt.Fprintf(w, "%s has no dead letters.\n", admin.Printable(s.Consumer))
			}
		})
		if failures > 0 {
			return fmt.Errorf("%d of %d failed", failures, len(results))
		}
		return err
	})
}
