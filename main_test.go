package main

import (
	"testing"

	"example.com/millrace/handlers/handlertest"
)

// Other services rely on what these documents say, so renaming an event, a route or a field fails here.
func TestTheContractHolds(t *testing.T) {
	handlertest.CheckContract(t, "asyncapi.json", config.Name, config.Modules...)
	handlertest.CheckContract(t, "openapi.json", config.Name, config.Modules...)
}
