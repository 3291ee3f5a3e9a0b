// Millrace is a service whose message handlers take effect once, however often
// a message is delivered.
package main

import "example.com/millrace/app"

// app.Config takes middleware for all consumers. Plug in another broker here too, with pubsub.Register.
func main() { app.Run(app.Config{}) }
