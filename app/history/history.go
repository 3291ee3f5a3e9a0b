// Package history reads a consumer's topic again.
package history

import (
	"example.com/millrace/app/operator"
	"example.com/millrace/internal/operate"
)

// History reprocesses and rebuilds, in this process.
type History struct {
	op  *operator.Operator
	svc operate.Service
}

// New returns the history of op's service. What it does is in op's list of actions.
func New(op *operator.Operator) *History { return &History{op, operate.Of(op.Service())} }
