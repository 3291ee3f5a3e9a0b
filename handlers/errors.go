package handlers

import (
	"time"

	"example.com/millrace/internal/failure"
)

// Permanent marks an error that trying again cannot mend. The message is parked at
// once, or goes to [OnGiveUp]. Any other error is tried up to MAX_ATTEMPTS times first.
func Permanent(err error) error { return failure.PermanentByOwner(err) }

// Outage marks an error that is not the message's fault, such as a provider
// being down. It is waited out for as long as it takes, and spends no attempt.
// Database and network errors count as outages without it, if wrapped with %w.
func Outage(err error) error { return failure.Outage(err) }

// NoEffect declares that a call to a provider has changed nothing, such as when an SDK reports a 429. Such a call
// may be repeated after Options.ProviderKeyLifetime. It leaves the rest to err: wrap it around [RetryAfter] or [Outage].
func NoEffect(err error) error { return failure.NoEffect(err) }

// Problem is an error that a route answers with the given status and text.
func Problem(status int, detail string) error { return failure.Problem{Status: status, Detail: detail} }

// RetryAfter makes the message run again in d, and not before. It spends no attempt. The later
// messages of its key wait behind it, in the database, while other keys go on. [Retry] can limit its age.
func RetryAfter(d time.Duration, err error) error { return failure.RetryAfter(d, err) }
