package engine

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/ThreeDotsLabs/watermill/message"
)

// errGoexit is for code that calls runtime.Goexit, as testify's require does. That is no panic.
var errGoexit = errors.New("the handler ended its goroutine without returning")

// recover makes a panic in Validate, a key function or a middleware spend an attempt, like any failure.
func (p *Pipeline) recover(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) (_ []*message.Message, err error) {
		defer p.panicToError(&err)
		return next(msg)
	}
}

// panicToError must be deferred.
func (p *Pipeline) panicToError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("panic: %v", cause)
		p.rt.log().Error("handler panicked", "consumer", p.consumer.Name, "stack", string(debug.Stack()))
	}
}
