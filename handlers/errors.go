package handlers

import "example.com/millrace/internal/engine"

// Permanent marks an error that trying again cannot mend. The message is parked
// at once. Any other error is tried up to MAX_ATTEMPTS times first.
func Permanent(err error) error { return engine.Permanent(err) }

// Outage marks an error that is not the message's fault, such as a provider
// being down. It is waited out for as long as it takes, and spends no attempt.
// Database and network errors count as outages without it, if wrapped with %w.
func Outage(err error) error { return engine.Outage(err) }

// Problem is an error that a route answers with the given status and text.
func Problem(status int, detail string) error { return engine.Problem(status, detail) }
