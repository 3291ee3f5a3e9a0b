// Millrace is a service whose message handlers take effect once, however often
// a message is delivered.
package main

import "example.com/millrace/app"

func main() { app.Main() }
