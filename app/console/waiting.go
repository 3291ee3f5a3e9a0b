package console

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"example.com/millrace/app/operator"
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
	Keys     part[operator.Key]
	Timers   part[operator.Timer]
}

func (c *Console) waiting(r *http.Request) (p waitingPage, err error) {
	p.Consumer = c.svc.Meant(r.URL.Query().Get("consumer"))
	p.Keys, err = partOf(r, "keys", func(skip, limit int) ([]operator.Key, error) {
		return c.op.WaitingKeys(r.Context(), p.Consumer, skip, limit)
	})
	if err != nil {
		return p, err
	}
	p.Timers, err = partOf(r, "timers", func(skip, limit int) ([]operator.Timer, error) { return c.op.Timers(r.Context(), skip, limit) })
	return p, err
}

type keyPage struct {
	operator.WaitingKey
	Part part[operator.InLine]
}

func (c *Console) key(r *http.Request) (p keyPage, err error) {
	p.Part, err = partOf(r, "skip", func(skip, limit int) (_ []operator.InLine, err error) {
		p.WaitingKey, err = c.op.ShowKey(r.Context(), r.URL.Query().Get("consumer"), r.URL.Query().Get("key"), skip, limit)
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

func (c *Console) onKey(do func(ctx context.Context, consumer, key string) (operator.Action, error)) http.Handler {
	return c.button(func(r *http.Request) (string, error) {
		k, err := c.op.ShowKey(r.Context(), r.URL.Query().Get("consumer"), r.URL.Query().Get("key"), 0, 0)
		if err != nil {
			return "", c.svc.Explain(err)
		}
		if since := seen(r); !since.IsZero() && !since.Equal(k.Since) {
			return "", errNotAsSeen
		}
		a, err := do(r.Context(), k.Consumer, k.Key.Key)
		return after(a, "/waiting", url.Values{"consumer": {k.Consumer}}), err
	})
}

func (c *Console) onTimer(do func(context.Context, operator.Timer) (operator.Action, error)) http.Handler {
	return c.button(func(r *http.Request) (string, error) {
		a, err := do(r.Context(), operator.Timer{Name: r.URL.Query().Get("name"), DueAt: seen(r)})
		return after(a, "/waiting", url.Values{}), err
	})
}
