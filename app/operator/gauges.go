package operator

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	upGauge          = gauge("dependency_up", "Whether the database or a broker answered.", "dependency")
	backlogGauge     = gauge("backlog_messages", "Messages that wait on the broker.", "consumer", "broker")
	deadLettersGauge = gauge("dead_letters", "Parked messages.", "consumer")
	unhandledGauge   = gauge("unhandled_messages", "Those of them whose type nobody has decided about.", "consumer")
	problemGauge     = gauge("consumer_problem", "1 while a consumer is stalled; status says why.", "consumer")
	lostGauge        = gauge("lost_messages", "Messages dropped unread in the last hour.", "consumer")
	waitingGauge     = gauge("waiting_messages", "Messages taken from the broker that wait.", "consumer")
	waitingAgeGauge  = gauge("waiting_oldest_seconds", "How long the oldest stored one has waited.", "consumer")
	timersGauge      = gauge("timers", "Timers that have not fired.")
	timersLateGauge  = gauge("timers_overdue_seconds", "How late the latest of them is.")
	outboxRowsGauge  = gauge("outbox_rows", "Events that are not sent yet.")
	outboxAgeGauge   = gauge("outbox_oldest_seconds", "The age of the oldest of them.")

	connectionsGauge = gauge("database_connections", "This replica's connections that are in use, or waited for.", "state")
)

func gauge(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("millrace_"+name, help, labels, nil)
}

// registerGauges takes the place of an earlier operator of the same service, whose pool may be closed by now.
func (o *Operator) registerGauges() {
	registry := o.svc.Config.Metrics
	registry.Unregister(gauges{o})
	if err := registry.Register(gauges{o}); err != nil {
		o.svc.Config.Log.Warn("the gauges are not among the metrics", "error", err)
	}
}

// gauges are the same on every replica, apart from its connections: aggregate them with max.
type gauges struct{ operator *Operator }

func (gauges) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		upGauge, backlogGauge, deadLettersGauge, unhandledGauge, problemGauge, lostGauge, waitingGauge, waitingAgeGauge,
		timersGauge, timersLateGauge, outboxRowsGauge, outboxAgeGauge, connectionsGauge,
	} {
		out <- desc
	}
}

func (g gauges) Collect(out chan<- prometheus.Metric) {
	set := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	inUse, awaited := g.operator.svc.DB.Usage()
	set(connectionsGauge, float64(inUse), "in use")
	set(connectionsGauge, float64(awaited), "awaited")
	status, err := g.operator.Status(context.Background())
	if err != nil {
		set(upGauge, 0, "database")
		for _, c := range g.operator.svc.Consumers {
			set(problemGauge, 1, c.PresentName)
		}
		return
	}
	set(upGauge, 1, "database")
	for b, role := range []string{"current", "previous"}[:len(status.Brokers)] {
		up := 1.0
		for _, c := range status.Consumers {
			if backlog := c.Backlogs[b]; backlog.Messages != nil {
				set(backlogGauge, float64(*backlog.Messages), c.Name, role)
			} else if backlog.Error != "" {
				up = 0
			}
		}
		set(upGauge, up, role+" broker")
	}
	for _, c := range status.Consumers {
		set(deadLettersGauge, float64(c.DeadLetters), c.Name)
		set(unhandledGauge, float64(c.Unhandled), c.Name)
		set(waitingGauge, float64(c.Waiting), c.Name)
		set(waitingAgeGauge, c.OldestWaitingSeconds, c.Name)
		set(lostGauge, float64(c.Lost), c.Name)
		set(problemGauge, float64(min(len(c.Problem), 1)), c.Name)
	}
	set(timersGauge, float64(status.Timers.Pending))
	set(timersLateGauge, status.Timers.OverdueSeconds)
	var rows, oldest float64
	for _, topic := range status.Outbox {
		rows += float64(topic.Rows)
		oldest = max(oldest, topic.OldestSeconds)
	}
	set(outboxRowsGauge, rows)
	set(outboxAgeGauge, oldest)
}
