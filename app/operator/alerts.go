package operator

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"example.com/millrace/internal/printable"
)

// Alert is something that is wrong. The console and the command line both list these.
type Alert struct {
	Text  string
	Since *time.Time
	Link  string // to a page of the console
}

// late is how long the outbox or a timer may be behind before that is an alert.
const late = 30 * time.Second

// Alerts lists what is wrong.
func (s Status) Alerts() []Alert {
	return slices.Concat(s.brokerAlerts(), s.consumerAlerts(), s.keyAlerts(), s.outgoingAlerts(), s.letterAlerts())
}

// unchecked lists what may be wrong although there is no alert for it. While it has anything, nobody is told that nothing is wrong.
func (s Status) unchecked() []string {
	doubts := []string{}
	if len(s.Brokers) == 0 {
		doubts = append(doubts, "No broker was asked, because BROKER_URL is not set.")
	}
	for _, c := range s.Consumers {
		left := c.Waiting
		for b, backlog := range c.Backlogs {
			if backlog.Messages != nil {
				left += *backlog.Messages
			} else if backlog.Error == "" && c.Topic != "" {
				doubts = append(doubts, fmt.Sprintf("The backlog of %s on %s is not known.", c.Name, s.Brokers[b]))
			}
		}
		if left > 0 && c.PerSecond == 0 && c.Problem == "" {
			doubts = append(doubts, fmt.Sprintf("%s has %d to do, and has finished none in the last minute.", c.Name, left))
		}
	}
	return doubts
}

func (s Status) brokerAlerts() (alerts []Alert) {
	for b, name := range s.Brokers {
		if i := slices.IndexFunc(s.Consumers, func(c ConsumerStatus) bool { return c.Backlogs[b].Error != "" }); i >= 0 {
			alerts = append(alerts, Alert{Text: "The broker " + name + ": " + s.Consumers[i].Backlogs[b].Error})
		}
	}
	return alerts
}

func (s Status) consumerAlerts() (alerts []Alert) {
	for _, c := range s.Consumers {
		toldWithKeys := func(t Trouble) bool { return t.Consumer == c.Name && printable.Line(t.Cause) == c.Problem }
		if c.Problem != "" && !slices.ContainsFunc(s.Keys, toldWithKeys) {
			alerts = append(alerts, Alert{Text: c.Name + ": " + c.Problem, Since: c.ProblemSince})
		}
		if c.Lost > 0 {
			const text = "%s lost at least %d on the broker in the last hour. The log says which."
			alerts = append(alerts, Alert{Text: fmt.Sprintf(text, c.Name, c.Lost)})
		}
	}
	return alerts
}

func (s Status) keyAlerts() (alerts []Alert) {
	for _, t := range s.Keys {
		var names []string
		for _, key := range t.First {
			names = append(names, printable.Shorten(40, key))
		}
		keys := "the key " + names[0] + " waits"
		if more := t.Keys - int64(len(names)); more > 0 {
			keys = fmt.Sprintf("the keys %s and %d more wait", strings.Join(names, ", "), more)
		} else if t.Keys > 1 {
			keys = "the keys " + strings.Join(names, ", ") + " wait"
		}
		text := fmt.Sprintf("%s: %s: %s", t.Consumer, keys, printable.Line(t.Cause))
		alerts = append(alerts, Alert{text, &t.Since, "/waiting?consumer=" + url.QueryEscape(t.Consumer)})
	}
	return alerts
}

func (s Status) outgoingAlerts() (alerts []Alert) {
	ago := func(seconds float64) *time.Time { return new(time.Now().Add(-time.Duration(seconds) * time.Second)) }
	for _, t := range s.Outbox {
		if t.IsStuck() {
			text := fmt.Sprintf("The outbox holds %d for %s: %s", t.Rows, t.Topic, cmp.Or(t.Error, "the relay is behind"))
			alerts = append(alerts, Alert{Text: text, Since: ago(t.OldestSeconds)})
		}
	}
	if overdue := s.Timers.OverdueSeconds; overdue > late.Seconds() {
		alerts = append(alerts, Alert{"Timers are not firing", ago(overdue), "/waiting#timers"})
	}
	return alerts
}

func (s Status) letterAlerts() (alerts []Alert) {
	for _, g := range s.Causes {
		text := fmt.Sprintf("%s has parked %d: %s", g.Consumer, g.Letters, g.Cause)
		query := url.Values{"consumer": {g.Consumer}, "cause": {g.Cause}}
		alerts = append(alerts, Alert{text, &g.Since, "/dead-letters?" + query.Encode()})
	}
	return alerts
}
