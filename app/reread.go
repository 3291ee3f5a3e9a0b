package app

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"example.com/millrace/internal/admin"
)

type reprocessCmd struct {
	Consumer string `arg:""`
	Since    string `required:"" placeholder:"TIME" help:"A time like 2026-01-02T03:00:00Z, or a duration back from now, like 90m."`
}

func (cmd reprocessCmd) Run(ctx context.Context, c *cli) error {
	since, err := time.Parse(time.RFC3339, cmd.Since)
	if ago, agoErr := time.ParseDuration(cmd.Since); agoErr == nil {
		since, err = time.Now().Add(-ago.Abs()), nil
	}
	if err != nil {
		return fmt.Errorf("--since %q is neither a time like 2026-01-02T03:00:00Z nor a duration like 90m or 48h", cmd.Since)
	}
	if since.After(time.Now()) {
		return errors.New("--since is in the future; check its time zone")
	}
	return c.operate(func(o *admin.Operator) error { return tell(o.Reprocess(ctx, cmd.Consumer, since, progress)) })
}

type rebuildCmd struct {
	Consumer string `arg:""`
	Partial  bool   `help:"Go ahead although the broker no longer has the start of the topic."`
	Yes      bool   `help:"At a terminal, do not ask."`
}

func (cmd rebuildCmd) Run(ctx context.Context, c *cli) error {
	confirm := func(messages int64) bool {
		return cmd.Yes || confirmed(ctx, fmt.Sprintf("This empties the read model, and applies about %d messages.", messages))
	}
	return c.operate(func(o *admin.Operator) error {
		return tell(o.Rebuild(ctx, admin.Rebuild{Consumer: cmd.Consumer, Partial: cmd.Partial, Confirm: confirm, Tell: progress}))
	})
}

func progress(text string) { row(os.Stderr, text) }
