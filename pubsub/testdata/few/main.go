// This program links few of the packages that register themselves. It prints the error for a URL, or for a format's name.
package main

import (
	"fmt"
	"os"
	"strings"

	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/format"
	_ "example.com/millrace/pubsub/format/debezium"
	_ "example.com/millrace/pubsub/kafka"
	_ "example.com/millrace/pubsub/rabbitmq"
)

func main() {
	var err error
	if setting := os.Args[1]; strings.Contains(setting, "://") {
		_, err = pubsub.Open(pubsub.Config{URL: setting})
	} else {
		_, err = format.ForTopics(map[string]string{"orders": setting}, nil, format.Settings{SchemaRegistryURL: "https://registry.invalid"})
	}
	fmt.Print(err)
}
