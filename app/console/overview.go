package console

import (
	"context"
	"net/http"
	"net/url"
	"slices"

	"example.com/millrace/app/operator"
)

// home is the overview, or with an id the search.
func (c *Console) home(w http.ResponseWriter, r *http.Request) {
	switch query := r.URL.Query(); {
	case query.Get("id") != "":
		page(c, "search", c.search)(w, r)
	case query.Has("consumer") || query.Has("after"):
		c.redirect(w, r, "/dead-letters?"+query.Encode())
	default:
		c.overview(w, r)
	}
}

func (c *Console) overview(w http.ResponseWriter, r *http.Request) {
	s, err := c.op.Status(r.Context())
	code, alerts := http.StatusOK, s.Alerts()
	if err != nil {
		code = http.StatusServiceUnavailable
		alerts = slices.Insert(alerts, 0, operator.Alert{Text: "Only the brokers' figures are known, because " + err.Error()})
	}
	show(c, w, r, code, "overview", struct {
		operator.Status
		Alerts  []operator.Alert
		Counted bool // The database has answered.
	}{s, alerts, err == nil})
}

type searchPage struct {
	operator.Lookup
	Nothing, OnlyTheLatest string
}

func (c *Console) search(r *http.Request) (searchPage, error) {
	found, err := c.op.Lookup(r.Context(), r.URL.Query().Get("id"))
	return searchPage{found, operator.NothingFound, operator.OnlyTheLatest}, err
}

func (c *Console) onConsumer(do func(ctx context.Context, consumer string) (operator.Action, error)) http.Handler {
	return c.button(func(r *http.Request) (string, error) {
		a, err := do(r.Context(), r.PathValue("name"))
		return after(a, "/", url.Values{}), err
	})
}
