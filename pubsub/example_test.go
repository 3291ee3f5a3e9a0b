package pubsub_test

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/subscriber"
)

// shared keeps one in-memory broker open, however many of its users close it.
type shared struct{ *gochannel.GoChannel }

func (shared) Close() error { return nil }

// A real plugin connects to its URL, and its broker keeps messages through a restart.
func ExampleRegister() {
	memory := shared{gochannel.NewGoChannel(gochannel.Config{Persistent: true}, watermill.NopLogger{})}
	pubsub.Register("memory", pubsub.Plugin{
		Publisher:  func(string) (message.Publisher, error) { return memory, nil },
		Subscriber: func(_, _ string) (message.Subscriber, error) { return memory, nil },
	})

	broker, err := pubsub.Open(pubsub.Config{URL: "memory://"})
	if err != nil {
		panic(err)
	}
	defer broker.Close()
	sub := subscriber.New(broker, "readers")
	defer sub.Close()
	messages, err := sub.Subscribe(context.Background(), "greetings")
	if err != nil {
		panic(err)
	}

	fmt.Println(broker.Publish("greetings", message.NewMessage("1", []byte("hello"))))
	msg := <-messages
	fmt.Println(string(msg.Payload), msg.Ack())
	// Output:
	// <nil>
	// hello true
}
