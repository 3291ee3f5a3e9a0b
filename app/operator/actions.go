package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
)

// Action is an entry in the log of what operators have done.
type Action struct {
	ID      int64     `json:"id"`
	At      time.Time `json:"at"`
	Action  string    `json:"action"` // the command's name, such as replay
	Subject string    `json:"subject"`
	Result  string    `json:"result"` // empty until it has ended

	// These are for an action on many dead letters. Outcomes counts the letters by how each ended.
	Total    int64            `json:"total,omitempty"`
	Outcomes map[string]int64 `json:"outcomes,omitempty"`
	Running  bool             `json:"running,omitempty"`

	letter, partOf int64
}

// Done returns how many letters an action on many has dealt with.
func (a Action) Done() (done int64) {
	for _, n := range a.Outcomes {
		done += n
	}
	return done
}

// Summary gives the result, with the count of each outcome.
func (a Action) Summary() string {
	parts := []string{cmp.Or(a.Result, "no result")}
	if a.Running {
		parts[0] = "running"
	}
	for _, outcome := range slices.Sorted(maps.Keys(a.Outcomes)) {
		parts = append(parts, fmt.Sprint(a.Outcomes[outcome], " ", outcome))
	}
	return strings.Join(parts, ", ")
}

var pastTense = map[string]string{
	"replay":    "Replayed",
	"discard":   "Discarded",
	"retire":    "Retired",
	"forget":    "Forgot",
	"reprocess": "Reprocessed",
	"rebuild":   "Rebuilt",
	"erase":     "Erased",
	"run":       "Made due",
	"cancel":    "Cancelled",
	"pause":     "Paused",
	"resume":    "Resumed",
}

// Failed reports whether the action has.
func (a Action) Failed() bool { return strings.HasPrefix(a.Result, "failed") }

// Sentence tells an operator what an action did.
func (a Action) Sentence() string {
	if a.Failed() {
		return fmt.Sprintf("Could not %s %s: %s.", a.Action, a.Subject, strings.TrimPrefix(a.Result, "failed: "))
	}
	explained := map[string]string{
		"applied":   "it was applied",
		"duplicate": "it had been applied already, so nothing changed",
		"given up":  "its handler failed for good, so it was given up",
		"skipped":   "its call is no longer needed, so none was made",
		"ignored":   "it holds no event for that consumer, so nothing changed",
		"discarded": "a copy that comes later is skipped",
	}
	return fmt.Sprintf("%s %s: %s.", cmp.Or(pastTense[a.Action], a.Action), a.Subject, cmp.Or(explained[a.Result], a.Result))
}

// Record runs an action of your own, and puts it in the list of actions with the result that it returns.
func (o *Operator) Record(ctx context.Context, action, subject string, do func() (result string, err error)) (Action, error) {
	a := Action{Action: action, Subject: subject}
	err := o.record(ctx, &a, do)
	return a, err
}

// record logs an action before it runs, so that a crash leaves a trace, and then its result. It sets a.ID.
func (o *Operator) record(ctx context.Context, a *Action, do func() (result string, err error)) error {
	a.Subject = printable.Line(a.Subject)
	if err := o.svc.DB.QueryRowContext(ctx, `
		INSERT INTO millrace_operator_actions (action, subject, letter, part_of)
		VALUES ($1, $2, nullif($3::bigint, 0), nullif($4::bigint, 0)) RETURNING id`,
		a.Action, a.Subject, a.letter, a.partOf).Scan(&a.ID); err != nil {
		return o.svc.Explain(err)
	}
	result, err := do()
	a.Result = result
	if err != nil {
		a.Result = "failed: " + printable.Line(err.Error())
	}
	o.tidy(ctx, `UPDATE millrace_operator_actions SET result = $2 WHERE id = $1`, a.ID, a.Result)
	return err
}

// tidy writes what follows an action that has happened, and so cannot fail it.
func (o *Operator) tidy(ctx context.Context, statement string, args ...any) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), operate.Patience)
	defer cancel()
	if _, err := o.svc.DB.ExecContext(ctx, statement, args...); err != nil {
		o.svc.Config.Log.Warn("cannot record an operator's action", "error", err)
	}
}

// Actions returns the latest actions before the one with the given id, or the very latest for 0.
// With partOf, it returns the parts of that action on many letters instead.
func (o *Operator) Actions(ctx context.Context, partOf, before int64, limit int) ([]Action, error) {
	before = cmp.Or(before, math.MaxInt64)
	if partOf == 0 {
		return o.selectActions(ctx, `part_of IS NULL AND id < $1 ORDER BY id DESC LIMIT $2`, before, limit)
	}
	return o.selectActions(ctx, `part_of = $3 AND id < $1 ORDER BY id DESC LIMIT $2`, before, limit, partOf)
}

// ErrNoAction is the error for an id that no action has.
var ErrNoAction = errors.New("there is no such action")

// Action returns one action, or [ErrNoAction].
func (o *Operator) Action(ctx context.Context, id int64) (Action, error) {
	found, err := o.selectActions(ctx, `id = $1`, id)
	if len(found) == 0 {
		return Action{}, cmp.Or(err, ErrNoAction)
	}
	return found[0], nil
}

func (o *Operator) selectActions(ctx context.Context, where string, args ...any) ([]Action, error) {
	found, err := postgres.Select(ctx, o.svc.DB, func(a *Action) []any {
		return []any{&a.ID, &a.At, &a.Action, &a.Subject, &a.Result, &a.Total, (*counts)(&a.Outcomes), &a.Running}
	}, `
		SELECT id, at, action, subject, CASE WHEN `+abandoned+` THEN 'interrupted' ELSE result END,
		       total, coalesce(outcomes.counts, '{}'), running
		FROM millrace_operator_actions whole, coalesce(NOT `+abandoned+`, false) AS running, LATERAL (
			SELECT jsonb_object_agg(outcome, n) AS counts FROM (
				SELECT CASE WHEN result = '' THEN 'with no result' WHEN starts_with(result, 'failed') THEN 'failed' ELSE result END AS outcome,
				       count(*) AS n
				FROM millrace_operator_actions WHERE part_of = whole.id AND (result <> '' OR NOT running) GROUP BY 1) parts) outcomes
		WHERE `+where, args...)
	return found, o.svc.Explain(err)
}

// counts reads a JSON column.
type counts map[string]int64

func (c *counts) Scan(column any) error {
	text, _ := column.([]byte)
	return json.Unmarshal(text, c)
}
