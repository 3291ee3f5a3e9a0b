package handlers

import (
	"errors"

	"example.com/millrace/idempotency"
	"example.com/millrace/postgres"
)

// Permanent marks an error that trying again cannot mend. The message is parked
// at once. Any other error is tried up to MAX_ATTEMPTS times first.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return verdict{err, permanent}
}

// Outage marks an error that is not the message's fault, such as a provider
// being down. It is waited out for as long as it takes, and spends no attempt.
// Database and network errors count as outages without it, if wrapped with %w.
func Outage(err error) error {
	if err == nil {
		return nil
	}
	return verdict{err, outage}
}

type class int

const (
	failure class = iota // spends an attempt
	permanent
	outage
)

type verdict struct {
	error
	class class
}

func (v verdict) Unwrap() error { return v.error }

func classify(err error) class {
	if v, ok := errors.AsType[verdict](err); ok {
		return v.class
	}
	switch {
	case errors.Is(err, idempotency.ErrConflict), errors.Is(err, idempotency.ErrTooOld), errors.Is(err, idempotency.ErrNoID):
		return permanent
	case postgres.IsTransient(err):
		return outage
	}
	return failure
}
