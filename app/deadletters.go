package app

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/internal/printable"
)

type deadLettersCmd struct {
	List    listCmd    `cmd:"" help:"List parked messages, oldest first."`
	Causes  causesCmd  `cmd:"" help:"Count parked messages by their cause."`
	Show    showCmd    `cmd:"" help:"Show one, with its headers and body."`
	Replay  replayCmd  `cmd:"" help:"Run parked messages through the consumer that parked them."`
	Discard discardCmd `cmd:"" help:"Give up on parked messages, and on any copy of them that comes later."`
}

type letterFilter struct {
	Consumer string `placeholder:"NAME" help:"This consumer's dead letters."`
	Cause    string `placeholder:"TEXT" help:"Those whose cause holds this text."`
}

func (f letterFilter) filter(limit uint16) operator.Filter {
	return operator.Filter{Consumer: f.Consumer, Cause: f.Cause, Limit: int(limit)}
}

type listCmd struct {
	Which  letterFilter `embed:""`
	After  int64        `placeholder:"ID" help:"Start after this id."`
	Limit  uint16       `default:"1000" help:"The most to list."`
	Format format       `embed:""`
}

func (cmd listCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		filter := cmd.Which.filter(cmd.Limit)
		filter.After = cmd.After
		letters, err := o.DeadLetters(ctx, filter)
		if err != nil {
			return err
		}
		return show(cmd.Format, letters, func(w io.Writer) {
			row(w, "ID", "CONSUMER", "EVENT ID", "PARKED", "ATTEMPTS", "CAUSE")
			for _, l := range letters {
				row(w, l.ID, l.Consumer, printable.Clip(40, l.MessageID), l.ParkedAt, l.Attempts, printable.Clip(120, l.Reason))
			}
			if n := len(letters); n > 0 && n == int(cmd.Limit) {
				fmt.Fprintf(w, "For more, add --after %d\n", letters[n-1].ID)
			}
		})
	})
}

type causesCmd struct {
	Which  letterFilter `embed:""`
	Limit  uint16       `default:"100" help:"The most causes to list."`
	Format format       `embed:""`
}

func (cmd causesCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		groups, err := o.Causes(ctx, cmd.Which.filter(cmd.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, groups, func(w io.Writer) {
			row(w, "LETTERS", "CONSUMER", "SINCE", "CAUSE")
			for _, g := range groups {
				row(w, g.Letters, g.Consumer, g.Since, g.Cause)
			}
		})
	})
}

type showCmd struct {
	ID     int64  `arg:"" help:"The id that list shows."`
	Format format `embed:""`
}

func (cmd showCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		l, msg, err := o.DeadLetter(ctx, cmd.ID)
		if err != nil {
			return err
		}
		decoded := o.Decode(ctx, l, msg)
		return show(cmd.Format, struct {
			operator.Letter
			Headers message.Metadata       `json:"headers"`
			Body    string                 `json:"body"`
			Exact   []byte                 `json:"bodyBase64"` // body cannot hold what is not UTF-8
			Decoded *operator.DecodedEvent `json:"decoded,omitempty"`
		}{l, msg.Metadata, string(msg.Payload), msg.Payload, decoded}, func(w io.Writer) {
			row(w, "consumer", l.Consumer)
			row(w, "event id", l.MessageID)
			row(w, "cause", l.Reason)
			row(w, "parked", l.ParkedAt)
			row(w, "attempts", l.Attempts)
			row(w, "times parked", l.Times)
			for _, name := range slices.Sorted(maps.Keys(msg.Metadata)) {
				row(w, name, msg.Metadata[name])
			}
			if decoded != nil {
				row(w, "decoded", decoded.Type+" "+string(decoded.Data))
			}
			fmt.Fprintf(w, "\n%s\n", operate.Lines(string(msg.Payload)))
		})
	})
}
