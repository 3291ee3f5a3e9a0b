package demo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
)

var errBrokerAway = errors.New("the broker does not answer")

// pingBroker leaves sql:// to the database's own errors, which say more.
func (b *board) pingBroker(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if b.on.settings.BrokerURL == "sql://" || len(b.lanes) == 0 {
		return nil
	}
	if broker := b.lanes[0].broker; contain.Do(ctx, func() error { return broker.Ping(ctx) }) != nil {
		return errBrokerAway
	}
	return nil
}

// fail asks the servers what is wrong, since a network error does not say whose it is. It needs the acting lock.
func (b *board) fail(err error) {
	const whenBack = " does not answer. See that it is running and not frozen. The lanes then start over by themselves."
	ctx, cancel := context.WithTimeout(b.ctx, 5*time.Second)
	defer cancel()
	text := "An action could not finish; the terminal says why. The lanes start over by themselves."
	switch name, _ := b.on.ended(); {
	case name != "":
		text = "The demo's own " + name + " has stopped. It is started again, and the lanes then start over."
	case errors.Is(err, errBrokerAway):
		text = "The broker" + whenBack
	case b.lanes[0].service.Operator.Ping(ctx) != nil:
		text = "The database" + whenBack
	case b.pingBroker(b.ctx) != nil:
		text = "The broker" + whenBack
	}
	if text != b.status.Load().Text {
		progress("The page met an error: %v", err)
		b.status.Store(&status{Text: text, Failed: true})
	}
}

// ended returns one of the demo's own servers that is no longer running, if there is one.
func (s *servers) ended() (name string, _ *embedded.Server) {
	for name, server := range map[string]*embedded.Server{"database": s.database, "broker": s.broker} {
		if server != nil && server.HasEnded() {
			return name, server
		}
	}
	return "", nil
}

func (b *board) keepMending() {
	for pause.For(b.ctx, time.Second) {
		if b.acting.TryLock() {
			b.mend()
			b.acting.Unlock()
		}
	}
}

// mend starts over after a failure, since an action that was cut short leaves the lanes unlike.
func (b *board) mend() {
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	var err error
	if name, server := b.on.ended(); server != nil {
		b.fail(fmt.Errorf("the %s has stopped", name))
		err = server.Restart(ctx)
	}
	if !b.status.Load().Failed {
		return
	}
	if err == nil {
		err = b.startOver(ctx, b.wanted)
	}
	if err != nil {
		b.fail(err)
		return
	}
	b.status.Store(&status{Text: "All is well again, and the lanes have started over."})
}
