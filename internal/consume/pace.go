package consume

import (
	"context"
	"errors"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/pace"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/postgres"
)

func (rt *Runtime) pacerOf(db *postgres.DB, c handlers.Consumer) pace.Pacer {
	switch rate := c.Options.Rate; {
	case rt.Unpaced:
		return nil
	case rate.Name != "":
		return pace.Shared(db, c.Name, rate.Name, rate.PerSecond)
	}
	return pace.Adaptive()
}

// awaitPace returns when a try may call its provider. It gives up if the consumer drains, or the message is taken back.
func (g *gate) awaitPace(ctx context.Context) (tell func(pace.Answer), err error) {
	if g.pacer == nil {
		return func(pace.Answer) {}, nil
	}
	waiting, stop := context.WithCancel(tryOf(ctx).turn.Key.Source)
	defer stop()
	defer context.AfterFunc(g.closing, stop)()
	tell, err = g.pacer.Await(waiting, func() error { return g.lookAgain(ctx) })
	if err != nil && waiting.Err() != nil {
		return nil, errHeldBack
	}
	return tell, err
}

// tellPace passes on what a call's error shows about the provider's limit.
// A handler that asks for time may only be polling, so its later success shows nothing.
func (d *delivery) tellPace(tell func(pace.Answer), err error) {
	switch {
	case cameTooSoon(err):
		d.refused.Store(errors.As(err, new(failure.Refused)))
		tell(pace.Refused)
	case err == nil && d.refused.Swap(false):
		tell(pace.Relented)
	}
}

// cameTooSoon is true of a provider's 429, and of a handler that asks for a short wait.
// A long wait is about a quota or a tenant, and slowing the other calls down would not help.
func cameTooSoon(err error) bool {
	if delay, asked := failure.Delay(err); asked {
		return delay <= 5*time.Second
	}
	return failure.IsOutage(err) && errors.As(err, new(failure.Refused))
}
