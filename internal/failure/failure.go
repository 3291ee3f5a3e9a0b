// Package failure says what an error means for the message or the request that met it.
//
// A permanent error parks its message at once. An outage makes it wait, and
// spends nothing. Any other error spends one of its attempts.
package failure

import (
	"context"
	"errors"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

type class int

const (
	ordinary class = iota
	permanent
	outage
)

// marked is an error whose class has been decided.
type marked struct {
	error
	class class
}

func (m marked) Unwrap() error { return m.error }

func mark(err error, c class) error {
	if err == nil {
		return nil
	}
	return marked{err, c}
}

// Ordinary marks an error that spends an attempt, whatever it wraps.
func Ordinary(err error) error { return mark(err, ordinary) }

// Permanent marks an error that trying again cannot mend.
func Permanent(err error) error { return mark(err, permanent) }

// byOwner is a permanent error by the word of the owner's code. One of ours, such as an invalid emit, may be the build's fault.
type byOwner struct{ error }

func (b byOwner) Unwrap() error { return b.error }

// PermanentByOwner is [Permanent] for the owner's code.
func PermanentByOwner(err error) error {
	if err == nil {
		return nil
	}
	return Permanent(byOwner{err})
}

// IsByOwner reports whether the owner's code has called the error permanent.
func IsByOwner(err error) bool { return errors.As(err, new(byOwner)) }

// Outage marks an error that is not the message's fault.
func Outage(err error) error { return mark(err, outage) }

// OfFormat marks a format's error. It is permanent, unless it says that the format's server is away.
func OfFormat(err error) error {
	decided, _ := errors.AsType[marked](err)
	if errors.Is(err, event.ErrUnavailable) || decided.class == outage {
		return Outage(err)
	}
	return Permanent(err)
}

// OfOwner marks an error of the owner's code that would be mistaken for a lost connection.
// ctx holds the transaction that the code was given, if there is one.
func OfOwner(ctx context.Context, err error) error {
	if IsMarked(err) || !postgres.IsUnexpectedEOF(err) {
		return err
	}
	if tx := postgres.TxOf(ctx); tx != nil {
		if _, probe := tx.ExecContext(ctx, `SELECT`); postgres.IsTransient(probe) {
			return err
		}
	}
	return Ordinary(err) // The connection still answers, so it was a decoder or the like that met the end.
}

// IsMarked reports whether anyone has decided the error's class.
func IsMarked(err error) bool { return errors.As(err, new(marked)) }

// IsPermanent reports whether trying again cannot mend the error.
func IsPermanent(err error) bool { return classOf(err) == permanent }

// IsOutage reports whether the error is not the message's fault.
func IsOutage(err error) bool { return classOf(err) == outage }

func classOf(err error) class {
	if err == nil {
		return ordinary
	}
	if decided, ok := errors.AsType[marked](err); ok {
		return decided.class
	}
	switch {
	case errors.Is(err, idempotency.ErrConflict),
		errors.Is(err, idempotency.ErrTooOld),
		errors.Is(err, idempotency.ErrTxEnded),
		errors.Is(err, idempotency.ErrNoID):
		return permanent
	case postgres.IsTransient(err):
		return outage
	}
	return ordinary
}

// notBefore is an error that says how long to wait.
type notBefore struct {
	error
	delay time.Duration
}

func (n notBefore) Unwrap() error { return n.error }

// RetryAfter marks an outage after which the message should run again in d.
func RetryAfter(d time.Duration, err error) error {
	if err == nil {
		err = errors.New("the handler asked to wait")
	}
	return Outage(notBefore{err, d})
}

// Delay returns the time that [RetryAfter] was given.
func Delay(err error) (delay time.Duration, asked bool) {
	wait, asked := errors.AsType[notBefore](err)
	return wait.delay, asked
}

// Problem is an error that a route answers with a status and a text of its choosing.
type Problem struct {
	Status int
	Detail string
}

func (p Problem) Error() string { return p.Detail }

// ErrFatal is the cause of a message that is parked because it ends the process that runs it.
var ErrFatal = errors.New("the message kills the process")
