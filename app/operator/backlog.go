package operator

import (
	"context"
	"errors"
	"fmt"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/pubsub"
)

// Backlog is what waits on one broker. Messages is null if the broker could not say.
type Backlog struct {
	Broker   string `json:"broker"`
	Messages *int64 `json:"messages"`
	Error    string `json:"error,omitempty"`
	AtLeast  bool   `json:"-"` // Only the database knows how many more the other replicas have in hand.
}

func (b Backlog) String() string {
	switch {
	case b.Messages == nil, b.AtLeast && *b.Messages == 0:
		return "unknown"
	case b.AtLeast:
		return fmt.Sprint("at least ", *b.Messages)
	}
	return fmt.Sprint(*b.Messages)
}

// backlogs returns each registered consumer's backlog on one broker.
func (o *Operator) backlogs(ctx context.Context, broker *pubsub.Broker) []Backlog {
	ctx, cancel := context.WithTimeout(ctx, operate.Patience)
	defer cancel()
	backlogs := make([]Backlog, len(o.svc.Consumers))
	for i, c := range o.svc.Consumers {
		n, err := operate.Promptly(ctx, func(ctx context.Context) (int64, error) {
			if c.Topic == "" { // It has a schedule.
				return 0, nil
			}
			return broker.Backlog(ctx, c.Topic, o.svc.Group(c))
		})
		backlogs[i].Broker = broker.String()
		switch {
		case err == nil:
			backlogs[i].Messages = &n
		case errors.Is(err, context.DeadlineExceeded):
			backlogs[i].Error = "it did not answer in time; check that it is running"
		case !errors.Is(err, errors.ErrUnsupported):
			backlogs[i].Error = err.Error()
		}
	}
	return backlogs
}

// Left says how many messages the consumer has left to do, on every broker and waiting.
func (c ConsumerStatus) Left() string {
	left, unknown := c.Waiting, ""
	for _, b := range c.Backlogs {
		if b.Messages == nil {
			unknown = " + ?"
		} else {
			left += *b.Messages
		}
	}
	if left == 0 && unknown != "" {
		return "unknown"
	}
	return fmt.Sprint(left, unknown)
}
