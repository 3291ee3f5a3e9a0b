package admin

import (
	"fmt"
	"net/http"
)

// actionsPage is the log, or one action on many letters with its parts.
type actionsPage struct {
	Whole   Action
	Actions []Action
	Next    int64
}

func (c console) actions(r *http.Request) (p actionsPage, err error) {
	if id := r.PathValue("id"); id != "" {
		if p.Whole, err = c.action(r.Context(), number(id)); err != nil {
			return p, err
		}
	}
	actions, err := c.Actions(r.Context(), p.Whole.ID, number(r.URL.Query().Get("before")), pageSize+1)
	p.Actions, p.Next = firstPage(actions, func(a Action) int64 { return a.ID })
	return p, err
}

func (c console) stop(r *http.Request) (string, error) {
	id := number(r.PathValue("id"))
	_, err := c.DB.ExecContext(r.Context(), `UPDATE millrace_operator_actions SET stopping = true WHERE id = $1`, id)
	return fmt.Sprint("/actions/", id), c.explain(err)
}
