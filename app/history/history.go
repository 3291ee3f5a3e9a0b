// Package history reads a consumer's topic again, to apply what it has missed or to rebuild its read model.
//
//	action, err := history.New(operator.New(svc)).Rebuild(ctx, history.Rebuild{Consumer: "totals"})
//
// It needs no module. It leaves out what package erase has erased, in this program or in another.
package history

import (
	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
)

// History reprocesses and rebuilds, in this process.
type History struct {
	op  *operator.Operator
	svc operate.Service
}

// New returns the history of op's service. What it does is in op's list of actions.
func New(op *operator.Operator) *History { return &History{op, operate.Of(op.Service())} }
