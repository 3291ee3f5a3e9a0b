package handlertest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/settings"
)

// CheckContract fails the test unless a file holds what the contract command prints for a service with this name
// and these modules. It says whether the difference would break others. It takes either kind of document, and needs no server.
//
// A document from another tool is never out of date: it fails the test only where contract check would fail.
func CheckContract(t testing.TB, path, service string, owned ...handlers.Module) {
	t.Helper()
	owned, err := settings.FromEnvironment(owned)
	require.NoError(t, err)
	_, err = modules.Consumers(owned...)
	require.NoError(t, err)
	formats, _, err := modules.Formats(owned...)
	require.NoError(t, err)
	s := contract.Service{Name: service, Modules: owned, Formats: formats}

	committed, err := contract.ReadFile(path)
	require.NoError(t, err)
	verdicts, err := s.Check(committed)
	require.NoError(t, err)
	current, err := s.Prints(committed)
	require.NoError(t, err)

	for _, text := range verdicts[0].Notes {
		t.Logf("%s: %s", path, text)
	}
	for _, text := range verdicts[0].Breaks {
		t.Errorf("This breaks the contract in %s: %s", path, text)
	}
	if !committed.ByMillrace {
		return
	}
	update := committed.Command() + " > " + path
	if len(verdicts[0].Breaks) > 0 {
		t.Errorf("Undo that. Or, once no other service depends on it, run: go run . %s", update)
	} else if !current {
		t.Errorf("%s is out of date, though nothing is broken. Run: go run . %s", path, update)
	}
}
