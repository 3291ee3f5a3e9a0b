// This program imports the core and does not own it. It runs a module of its own,
// with the whole command line, on NATS JetStream: BROKER_URL=nats://localhost:4222.
package main

import (
	"example.com/millrace/app"
	"example.com/millrace/handlers"
	"example.com/millrace/pubsub"
)

func main() {
	pubsub.Register("nats", jetStream)
	app.Run(app.Config{
		Name:    "visits",
		Modules: []handlers.Module{visits},
	})
}
