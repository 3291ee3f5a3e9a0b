package handlertest_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

func TestCheckProcessNamesTheStepThatLeavesAProcessHalfWay(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		honoursKeys bool
		mustSucceed []string
		want        string
	}{
		"no undo":              {true, nil, "when notify failed for good at Visited"},
		"a key that is unused": {false, []string{"notify"}, "when every step was repeated, and no step failed"},
		"neither":              {true, []string{"notify"}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var keys []string
			notify := func(_ context.Context, idempotencyKey string, _ Visited) error {
				if !c.honoursKeys || len(keys) == 0 || keys[0] != idempotencyKey {
					keys = append(keys, idempotencyKey)
				}
				return nil
			}
			first := func(ctx context.Context, tx *handlers.Tx, e Visited) error {
				if err := count(ctx, tx, e); err != nil {
					return err
				}
				return tx.Emit("counted", "", e)
			}
			verdict := &failing{TB: t}
			kit := handlertest.New(verdict, handlers.Module{Name: "visits", Migrations: migrations, Consumers: []handlers.Consumer{
				handlers.Plain("count", "visits", first), handlers.External("notify", "counted", notify),
			}})
			start := func() {
				keys = nil
				kit.Publish("visits", Visited{"home"})
			}
			check := func() { assert.Len(verdict, keys, int(kit.Int(`SELECT t FROM "Pages"`))) }

			judge(func() { kit.CheckProcess(time.Minute, start, check, c.mustSucceed...) })
			assert.Contains(t, verdict.report, c.want)
			assert.Equal(t, c.want != "", verdict.Failed())
		})
	}
}

func TestATimerThatIsAlwaysDueFailsTheTest(t *testing.T) {
	t.Parallel()
	verdict := &failing{TB: t}
	kit := newKit(verdict, func(_ context.Context, tx *handlers.Tx, e Visited) error {
		return tx.Schedule("again", tx.Now(), "visits", "", e)
	})
	kit.Publish("visits", Visited{"home"})
	judge(func() { kit.Advance(2 * time.Hour) })
	assert.Contains(t, verdict.report, "no time passes")
}
