package provider

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/failure"
)

// Error is an answer that is not a 2xx. Its text leaves the body out, since errors are logged.
type Error struct {
	Provider string
	Status   int
	Header   http.Header
	Body     []byte
}

func (e *Error) Error() string { return fmt.Sprintf("%s answered %d", e.Provider, e.Status) }

// Answered returns the answer in err, if it has one of these statuses. It is for those that
// are results and not failures, such as a card that is declined with 402, which the handler then records.
func Answered(err error, statuses ...int) (*Error, bool) {
	answer, ok := errors.AsType[*Error](err)
	return answer, ok && slices.Contains(statuses, answer.Status)
}

// misconfigured are the answers to a wrong address or wrong credentials. Like a redirect, they say nothing about the message.
var misconfigured = []int{
	http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusProxyAuthRequired,
}

// passing are the statuses below 500 that invite the same request again.
var passing = []int{http.StatusRequestTimeout, http.StatusConflict, http.StatusTooEarly, http.StatusTooManyRequests}

// classify marks an answer with what it means for the message.
func classify(answer *Error, refusals []int) error {
	var err error = failure.InDoubt{Err: answer}
	if isRefusal(answer.Status) || slices.Contains(refusals, answer.Status) {
		err = failure.Refused{Err: answer}
	}
	switch status, wait := answer.Status, retryAfter(answer.Header); {
	case wait > 0:
		return handlers.RetryAfter(wait, err)
	case status >= 500, slices.Contains(passing, status):
		return handlers.Outage(err)
	case status < 400, slices.Contains(misconfigured, status):
		return err
	}
	return handlers.Permanent(err)
}

// isRefusal reports whether a status says that the request was not carried out. A redirect may
// lead to the result of one that was, and after a 409 an earlier call with this key is still running.
func isRefusal(status int) bool {
	return status >= 400 && status < 500 && status != http.StatusRequestTimeout && status != http.StatusConflict
}

const longestWait = 365 * 24 * time.Hour

// retryAfter returns the wait that an answer asks for, or zero or less if it asks for none.
func retryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, longestWait.Seconds()) * float64(time.Second))
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	// The date is by the provider's clock, so it is measured from the date of the answer.
	if sent, err := http.ParseTime(header.Get("Date")); err == nil {
		return until.Sub(sent)
	}
	return time.Until(until)
}
