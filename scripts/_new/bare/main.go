// Each of this service's handlers takes effect once, however often a message is delivered.
package main

import (
	"example.com/millrace/app"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/notes"
)

var config = app.Config{
	Name: "millrace",
	Modules: []handlers.Module{
		notes.Module(),
	},
	Try: []string{
		`echo '{"eventId":"evt_1","type":"NoteAdded","text":"hello"}' | go run . publish notes`,
		`go run . lookup evt_1`,
		`curl $API/notes`,
	},
}

func main() { app.Run(config) }
