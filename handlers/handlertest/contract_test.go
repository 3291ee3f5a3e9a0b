package handlertest_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

type Booked struct{ handlers.NoBody }

type Reserved struct{ handlers.NoBody }

// complaints keeps a test's errors from failing it.
type complaints struct {
	testing.TB
	text string
}

func (c *complaints) Errorf(format string, args ...any) {
	c.text += fmt.Sprintf(format, args...) + "\n"
}

func TestAContractThatIsStaleOrBrokenFailsItsTest(t *testing.T) {
	booked, reserved := handlers.Emits[Booked]("seats"), handlers.Emits[Reserved]("seats")
	text, err := contract.Service{Name: "desk", Modules: []handlers.Module{{Name: "m", Emits: []handlers.Emission{booked}}}}.AsyncAPI()
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "asyncapi.json")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600))
	check := func(emits ...handlers.Emission) string {
		c := &complaints{TB: t}
		handlertest.CheckContract(c, path, "desk", handlers.Module{Name: "m", Emits: emits})
		return c.text
	}
	assert.Empty(t, check(booked))
	assert.Contains(t, check(booked, reserved), "is out of date, though nothing is broken. Run: go run . contract > ")
	assert.Contains(t, check(reserved), "topic seats, type Booked: it is no longer sent")
}

func TestAnotherToolsContractFailsItsTestOnlyIfItDoesNotFit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "hall.yaml")
	const hall = "asyncapi: 2.6.0\ninfo: {title: hall}\nchannels: {seats: {publish: {message: {name: Booked, payload: {type: object}}}}}"
	require.NoError(t, os.WriteFile(path, []byte(hall), 0o600))
	check := func(topic string) string {
		c := &complaints{TB: t}
		handlertest.CheckContract(c, path, "desk", handlers.Module{Name: "m", Emits: []handlers.Emission{handlers.Emits[Booked](topic)}})
		return c.text
	}
	assert.Empty(t, check("seats"))
	assert.Contains(t, check("chairs"), "hall reads it, but desk sends it to the topic chairs")
}
