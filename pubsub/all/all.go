// Package all links every broker, client and format, so that a setting is enough to swap any of them. app.Run imports it.
//
//	import _ "example.com/millrace/pubsub/all"
package all

import (
	// Each registers itself.
	_ "example.com/millrace/pubsub/format/cloudevents"
	_ "example.com/millrace/pubsub/format/confluent"
	_ "example.com/millrace/pubsub/format/debezium"
	_ "example.com/millrace/pubsub/format/masstransit"
	_ "example.com/millrace/pubsub/format/watermill"
	_ "example.com/millrace/pubsub/kafka"
	_ "example.com/millrace/pubsub/kafka/oauth"
	_ "example.com/millrace/pubsub/kafka/watermill"
	_ "example.com/millrace/pubsub/rabbitmq"
	_ "example.com/millrace/pubsub/rabbitmq/watermill"
	_ "example.com/millrace/pubsub/sqlbroker"
)
