// Package kafka makes kafka:// and kafkas:// known. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/kafka"
//
// The options client=watermill and sasl=oauthbearer each need a package from under this one.
package kafka

import (
	"github.com/twmb/franz-go/pkg/sasl"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/kafka"
)

func init() {
	backend.Register(backend.Driver{Open: kafka.New, System: "kafka"}, "kafka", "kafkas")
}

// RegisterSASL makes URLs with the option sasl=name log in with a mechanism of your own. Call it in main, before the service starts.
func RegisterSASL(name string, mechanism sasl.Mechanism) { kafka.RegisterSASL(name, mechanism) }
