package failure

import (
	"context"
	"errors"
	"net"
	"net/http/httptrace"
	"sync/atomic"
)

// Refused wraps the error of one request that the provider has turned down.
type Refused struct{ Err error }

func (r Refused) Error() string { return r.Err.Error() }
func (r Refused) Unwrap() error { return r.Err }

// InDoubt wraps the error of a request that the provider may have carried out, whatever wait it asks for.
type InDoubt struct{ Err error }

func (d InDoubt) Error() string { return d.Err.Error() }
func (d InDoubt) Unwrap() error { return d.Err }

// noEffect wraps an error with the owner's word that the whole call has changed nothing.
type noEffect struct{ error }

func (n noEffect) Unwrap() error { return n.error }

// NoEffect declares that the call which ended in err has changed nothing. The error keeps its class.
func NoEffect(err error) error {
	if err == nil {
		return nil
	}
	return noEffect{err}
}

// Requests counts the HTTP requests of one call to a provider.
//
// A call's error tells only of its last request, and there may have been others. Go's transport sends a
// request again if a kept-alive connection breaks, an SDK retries, a client follows a redirect, and a
// handler may make several. So a refusal or a failed dial alone does not show that nothing has happened.
type Requests struct {
	begun atomic.Int64 // those that have asked for a connection
	sent  atomic.Int64 // those that have got one, and so may have arrived
}

// CountRequests returns a context that counts every request which any net/http client makes with it.
func CountRequests(ctx context.Context) (context.Context, *Requests) {
	r := &Requests{}
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) { r.begun.Add(1) },
		GotConn: func(httptrace.GotConnInfo) { r.sent.Add(1) },
	}), r
}

// HadNoEffect reports whether the call that ended in err is known or declared to have changed nothing.
func (r *Requests) HadNoEffect(err error) bool {
	switch {
	case errors.As(err, new(noEffect)):
		return true
	case errors.As(err, new(Refused)):
		return r.sent.Load() == 1
	case errors.As(err, new(InDoubt)), r.sent.Load() > 0:
		return false
	case errors.As(err, new(net.Error)):
		// If none has begun, the client was not given the context, and nothing is known of what it sent.
		network, ok := errors.AsType[*net.OpError](err)
		return ok && network.Op == "dial" && r.begun.Load() > 0
	}
	// The handler has put its call off, or given it up, before any request.
	_, asked := Delay(err)
	return asked || IsPermanent(err)
}
