package admin

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
)

// home is the overview, or with an id the search.
func (c console) home(w http.ResponseWriter, r *http.Request) {
	switch query := r.URL.Query(); {
	case query.Get("id") != "":
		page(c, "search", c.search)(w, r)
	case query.Has("consumer") || query.Has("after"):
		http.Redirect(w, r, "/dead-letters?"+query.Encode(), http.StatusSeeOther)
	default:
		c.overview(w, r)
	}
}

func (c console) overview(w http.ResponseWriter, r *http.Request) {
	s, err := c.Status(r.Context())
	code, alerts := http.StatusOK, s.Alerts()
	if err != nil {
		code = http.StatusServiceUnavailable
		alerts = slices.Insert(alerts, 0, Alert{Text: "Only the brokers' figures are known, because " + err.Error()})
	}
	show(c, w, r, code, "overview", struct {
		Status
		Alerts  []Alert
		Counted bool // The database has answered.
	}{s, alerts, err == nil})
}

// chart returns an SVG path with a bar for each count, 20 units high at most.
func chart(counts []int64) string {
	var path strings.Builder
	for x, n := range counts {
		if n > 0 {
			fmt.Fprintf(&path, "M%d.5 20v-%d", x, max(1, 20*n/slices.Max(counts)))
		}
	}
	return path.String()
}

type searchPage struct {
	Lookup
	Nothing, OnlyTheLatest string
}

func (c console) search(r *http.Request) (searchPage, error) {
	found, err := c.Lookup(r.Context(), r.URL.Query().Get("id"))
	return searchPage{found, NothingFound, OnlyTheLatest}, err
}

func (c console) pause(r *http.Request) (string, error) {
	a, err := c.SetPaused(r.Context(), r.PathValue("name"), path.Base(r.URL.Path) == "pause")
	return after(a, "/", url.Values{}), err
}
