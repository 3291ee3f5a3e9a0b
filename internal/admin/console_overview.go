package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"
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

// alert is something that is wrong.
type alert struct {
	Text  string
	Since *time.Time
	Link  string
}

func (c console) overview(w http.ResponseWriter, r *http.Request) {
	s, err := c.Status(r.Context())
	code, alerts := http.StatusOK, s.alerts()
	if err != nil {
		code = http.StatusServiceUnavailable
		alerts = slices.Insert(alerts, 0, alert{Text: "Only the brokers' figures are known, because " + err.Error()})
	}
	show(c, w, r, code, "overview", struct {
		Status
		Alerts  []alert
		Counted bool // The database has answered.
	}{s, alerts, err == nil})
}

// late is how long the outbox or a timer may be behind before the overview says so.
const late = 30 * time.Second

func (s Status) alerts() (alerts []alert) {
	ago := func(seconds float64) *time.Time { return new(time.Now().Add(-time.Duration(seconds) * time.Second)) }
	for _, text := range s.BrokerErrors() {
		alerts = append(alerts, alert{Text: "The broker " + text})
	}
	for _, c := range s.Consumers {
		if c.Problem != "" {
			alerts = append(alerts, alert{Text: c.Name + " is stalled: " + c.Problem, Since: c.ProblemSince})
		}
		if c.Lost > 0 {
			const text = "%s lost at least %d on the broker in the last hour. The log says which."
			alerts = append(alerts, alert{Text: fmt.Sprintf(text, c.Name, c.Lost)})
		}
	}
	for _, t := range s.Outbox {
		if t.Failed > 0 || t.OldestSeconds > late.Seconds() {
			text := fmt.Sprintf("The outbox holds %d for %s: %s", t.Rows, t.Topic, cmp.Or(t.Error, "the relay is behind"))
			alerts = append(alerts, alert{Text: text, Since: ago(t.OldestSeconds)})
		}
	}
	if overdue := s.Timers.OverdueSeconds; overdue > late.Seconds() {
		alerts = append(alerts, alert{"Timers are not firing", ago(overdue), "/waiting"})
	}
	for _, g := range s.Causes {
		text := fmt.Sprintf("%s has parked %d: %s", g.Consumer, g.Letters, g.Cause)
		query := url.Values{"consumer": {g.Consumer}, "cause": {g.Cause}}
		alerts = append(alerts, alert{text, &g.Since, "/dead-letters?" + query.Encode()})
	}
	return alerts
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
