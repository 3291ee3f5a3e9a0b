// Package rabbitmq makes amqp:// and amqps:// known. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/rabbitmq"
//
// The option client=watermill needs the package under this one.
package rabbitmq

import (
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/rabbitmq"
)

func init() {
	backend.Register(backend.Driver{Open: rabbitmq.New, System: "rabbitmq"}, "amqp", "amqps")
}
