package operator

import (
	"context"

	"example.com/millrace/app/internal/operate"
)

// Pause stops a consumer on every replica. Handlers that are running finish.
func (o *Operator) Pause(ctx context.Context, consumer string) (Action, error) {
	const result = "within a second no replica starts another of its messages"
	return o.onConsumer(ctx, "pause", consumer, result, `INSERT INTO millrace_paused_consumers VALUES ($1) ON CONFLICT DO NOTHING`)
}

// Resume lets a paused consumer go on.
func (o *Operator) Resume(ctx context.Context, consumer string) (Action, error) {
	return o.onConsumer(ctx, "resume", consumer, "it takes messages again", `DELETE FROM millrace_paused_consumers WHERE consumer = $1`)
}

// onConsumer runs a statement that takes the consumer's name.
func (o *Operator) onConsumer(ctx context.Context, action, consumer, result, statement string) (Action, error) {
	c, registered := o.svc.Consumer(consumer)
	if !registered {
		return Action{}, operate.NoConsumer(consumer)
	}
	return o.Record(ctx, action, "the consumer "+c.Name, func() (string, error) {
		_, err := o.svc.DB.ExecContext(ctx, statement, c.Name)
		return result, err
	})
}
