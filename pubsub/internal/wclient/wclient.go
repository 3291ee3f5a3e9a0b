// Package wclient holds what Watermill's Kafka and AMQP clients both need.
package wclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"example.com/millrace/internal/contain"
)

// CloseSoon gives a Watermill client a moment to close. On a silent broker it goes on closing in the background.
func CloseSoon(closeClient func() error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	return contain.Do(ctx, closeClient)
}

// Alarm is a Watermill logger that passes on errors. Watermill's subscribers tell of a failure in no other way.
type Alarm struct {
	watermill.NopLogger
	Raise func(error)
}

// Error raises the alarm.
func (a Alarm) Error(text string, err error, _ watermill.LogFields) {
	if err == nil {
		a.Raise(errors.New(text))
	} else {
		a.Raise(fmt.Errorf("%s: %w", text, err))
	}
}

// With returns the same alarm.
func (a Alarm) With(watermill.LogFields) watermill.LoggerAdapter { return a }
