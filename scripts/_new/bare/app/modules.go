package app

import (
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/notes"
)

// moduleSettings are the settings that only handlers need. Tag them as service.Settings does.
type moduleSettings struct{}

// modules lists what the service runs. Add yours here.
func (moduleSettings) modules() ([]handlers.Module, error) { //nolint:unparam // It may check settings.
	return []handlers.Module{
		notes.Module(),
	}, nil
}

// tryThis is what dev suggests. %[1]s is the API's address.
const tryThis = `  echo '{"eventId":"evt_1","type":"NoteAdded","text":"hello"}' | go run . publish notes
  go run . lookup evt_1
  curl %[1]s/readyz
`
