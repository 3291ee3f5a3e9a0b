package console

import (
	"fmt"
	"net/http"

	"example.com/millrace/app/operator"
)

// actionsPage is the log, or one action on many letters with its parts.
type actionsPage struct {
	Whole   operator.Action
	Actions []operator.Action
	Next    int64
}

func (c *Console) actions(r *http.Request) (p actionsPage, err error) {
	if id := r.PathValue("id"); id != "" {
		if p.Whole, err = c.op.Action(r.Context(), number(id)); err != nil {
			return p, err
		}
	}
	actions, err := c.op.Actions(r.Context(), p.Whole.ID, number(r.URL.Query().Get("before")), pageSize+1)
	p.Actions, p.Next = firstPage(actions, func(a operator.Action) int64 { return a.ID })
	return p, err
}

func (c *Console) stop(r *http.Request) (string, error) {
	id := number(r.PathValue("id"))
	return fmt.Sprint("/actions/", id), c.op.StopBulk(r.Context(), id)
}
