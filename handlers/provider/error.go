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

// classify marks an answer with what it means for the message.
func classify(answer *Error) (err error) {
	switch status := answer.Status; {
	case status < 400, slices.Contains(misconfigured, status):
		return failure.Refused{Err: answer}
	case status == http.StatusTooManyRequests:
		err = failure.Refused{Err: answer}
	case status >= 500, status == http.StatusRequestTimeout, status == http.StatusConflict:
		err = failure.InDoubt{Err: answer} // After a 409, an earlier call with this key is still running.
	default:
		return handlers.Permanent(answer)
	}
	header := answer.Header.Get("Retry-After")
	if seconds, parseErr := strconv.ParseUint(header, 10, 32); parseErr == nil && seconds > 0 {
		return handlers.RetryAfter(time.Duration(seconds)*time.Second, err)
	}
	if date, parseErr := http.ParseTime(header); parseErr == nil && time.Until(date) > 0 {
		return handlers.RetryAfter(time.Until(date), err)
	}
	return handlers.Outage(err)
}
