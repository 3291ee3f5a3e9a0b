package kafka

import (
	"context"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

func (c *cluster) Consume(ctx context.Context, topic, group string, out chan<- *message.Message) error {
	member, err := sarama.NewConsumerGroup(c.addresses, group, c.config)
	if err != nil {
		return c.explain(err)
	}
	defer member.Close()
	go func() {
		for err := range member.Errors() {
			c.log.Warn("consumer group error", "group", group, "error", err)
		}
	}()
	for err == nil && ctx.Err() == nil { // once per rebalance
		err = member.Consume(ctx, []string{topic}, &assignment{out: out})
	}
	return c.explain(err)
}

// assignment is the time between two rebalances. Its messages' contexts end with
// it, so a message that is being retried does not hold the rebalance up.
type assignment struct {
	out    chan<- *message.Message
	window *backend.Window
}

func (a *assignment) Setup(session sarama.ConsumerGroupSession) error {
	a.window = backend.NewWindow(session.Context(), a.out)
	return nil
}

// Cleanup runs before the session's last commit.
func (a *assignment) Cleanup(sarama.ConsumerGroupSession) error {
	a.window.Wait()
	return nil
}

func (a *assignment) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	var offsets backend.Tracker
	for record := range claim.Messages() {
		if !a.window.AwaitRoom() {
			break
		}
		msg, err := wkafka.DefaultMarshaler{}.Unmarshal(record) // takes any record
		if err != nil {
			return err
		}
		event.Received(msg, string(record.Key), "", record.Timestamp)
		finish := offsets.Start(record.Offset)
		a.window.Add(msg, func() {
			// Never past an unfinished record. MarkOffset ignores a step back.
			session.MarkOffset(claim.Topic(), claim.Partition(), finish(), "")
		})
	}
	return nil
}
