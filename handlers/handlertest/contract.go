package handlertest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/contract"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/settings"
)

// CheckContract fails the test unless a file holds what the contract command prints for a service with this name
// and these modules. It says whether the difference would break others. It takes either kind of document, and needs no server.
func CheckContract(t testing.TB, path, service string, owned ...handlers.Module) {
	t.Helper()
	owned, err := settings.FromEnvironment(owned)
	require.NoError(t, err)
	_, err = modules.Consumers(owned...)
	require.NoError(t, err)
	formats, _, err := modules.Formats(owned...)
	require.NoError(t, err)
	s := contract.Service{Name: service, Modules: owned, Formats: formats}

	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	committed, err := contract.Read(file)
	require.NoError(t, err, path)
	verdicts, err := s.Check(committed)
	require.NoError(t, err)
	current, err := s.Prints(committed)
	require.NoError(t, err)

	update := committed.Command() + " > " + path
	for _, text := range verdicts[0].Breaks {
		t.Errorf("This breaks the contract in %s: %s", path, text)
	}
	if len(verdicts[0].Breaks) > 0 {
		t.Errorf("Undo that. Or, once no other service depends on it, run: go run . %s", update)
	} else if !current {
		t.Errorf("%s is out of date, though nothing is broken. Run: go run . %s", path, update)
	}
}
