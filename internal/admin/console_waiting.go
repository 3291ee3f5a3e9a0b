package admin

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"example.com/millrace/internal/store/timers"
	"example.com/millrace/internal/store/waiting"
)

// part is one page of a list. An address names it by how many rows it skips.
type part[Row any] struct {
	Rows       []Row
	Skip, Next int // Next is 0 on the last page.
}

func partOf[Row any](r *http.Request, parameter string, list func(skip, limit int) ([]Row, error)) (p part[Row], err error) {
	p.Skip = int(max(number(r.URL.Query().Get(parameter)), 0))
	if p.Rows, err = list(p.Skip, pageSize+1); len(p.Rows) > pageSize {
		p.Rows, p.Next = p.Rows[:pageSize], p.Skip+pageSize
	}
	return p, err
}

type waitingPage struct {
	Consumer string
	Keys     part[waiting.Key]
	Timers   part[timers.Timer]
}

func (c console) waiting(r *http.Request) (p waitingPage, err error) {
	p.Consumer = c.Meant(r.URL.Query().Get("consumer"))
	p.Keys, err = partOf(r, "keys", func(skip, limit int) ([]waiting.Key, error) {
		return waiting.List(r.Context(), c.DB, p.Consumer, skip, limit)
	})
	if err != nil {
		return p, err
	}
	p.Timers, err = partOf(r, "timers", func(skip, limit int) ([]timers.Timer, error) { return timers.List(r.Context(), c.DB, skip, limit) })
	return p, err
}

type keyPage struct {
	WaitingKey
	Part part[waiting.InLine]
}

func (c console) key(r *http.Request) (p keyPage, err error) {
	p.Part, err = partOf(r, "skip", func(skip, limit int) (_ []waiting.InLine, err error) {
		p.WaitingKey, err = c.ShowKey(r.Context(), r.URL.Query().Get("consumer"), r.URL.Query().Get("key"), skip, limit)
		return p.Line, err
	})
	return p, err
}

// seen returns the time that a button's row showed: since when a key waits, or when a timer is due. It is zero if there is none.
func seen(r *http.Request) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, r.URL.Query().Get("seen"))
	return at
}

var errNotAsSeen = errors.New("the wait that the page showed has ended, and the key waits with other messages now; go back and reload")

func (c console) onKey(do func(ctx context.Context, consumer, key string) (Action, error)) http.Handler {
	return c.button(func(r *http.Request) (string, error) {
		k, err := waiting.Get(r.Context(), c.DB, c.FirstName(r.URL.Query().Get("consumer")), r.URL.Query().Get("key"))
		if err != nil {
			return "", c.explain(err)
		}
		if since := seen(r); !since.IsZero() && !since.Equal(k.Since) {
			return "", errNotAsSeen
		}
		a, err := do(r.Context(), k.Consumer, k.Key)
		return after(a, "/waiting", url.Values{"consumer": {k.Consumer}}), err
	})
}

func (c console) onTimer(do func(context.Context, timers.Timer) (Action, error)) http.Handler {
	return c.button(func(r *http.Request) (string, error) {
		a, err := do(r.Context(), timers.Timer{Name: r.URL.Query().Get("name"), DueAt: seen(r)})
		return after(a, "/waiting", url.Values{}), err
	})
}
