package admin

import (
	"context"
	"database/sql"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
)

// Metrics counts this replica's outcomes, for Prometheus and for [Status].
type Metrics struct {
	shown    func(consumer string) string
	registry *prometheus.Registry
	messages *prometheus.CounterVec
	seconds  *prometheus.HistogramVec

	requests       *prometheus.CounterVec
	requestSeconds *prometheus.HistogramVec

	mu      sync.Mutex
	unsaved map[tally]int64
	ignored map[string][]string // unsaved types, by consumer
	notes   []consume.Report
}

type tally struct {
	consumer string
	outcome  consume.Outcome
}

// NewMetrics returns metrics that also report o's status at each scrape.
func NewMetrics(o *Operator) *Metrics {
	buckets := prometheus.ExponentialBuckets(0.001, 2, 16)
	m := &Metrics{
		shown:    o.presentName,
		registry: prometheus.NewRegistry(),
		unsaved:  map[tally]int64{},
		ignored:  map[string][]string{},
		messages: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millrace_messages_total", Help: "Messages and tries by outcome.",
		}, []string{"consumer", "outcome"}),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "millrace_handler_seconds", Help: "Time of one try, with its wait for a connection and its commit.",
			Buckets: buckets,
		}, []string{"consumer"}),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millrace_http_requests_total", Help: "Requests to the API.",
		}, []string{"route", "status"}),
		requestSeconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "millrace_http_request_seconds", Help: "Time until a request is answered.",
			Buckets: buckets,
		}, []string{"route", "status"}),
	}
	// Counters start from zero, or increase() would miss the first.
	for _, module := range o.Modules {
		for _, route := range module.Routes {
			m.requests.WithLabelValues(route.Method+" "+route.Path, "500")
			m.requests.WithLabelValues(route.Method+" "+route.Path, "503")
		}
	}
	for _, c := range o.Consumers {
		for _, outcome := range outcomes {
			m.messages.WithLabelValues(c.PresentName, string(outcome))
		}
	}
	m.registry.MustRegister(m.messages, m.seconds, m.requests, m.requestSeconds, gauges{o}, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// Observe counts an outcome.
func (m *Metrics) Observe(r consume.Report) {
	name := m.shown(r.Consumer)
	m.messages.WithLabelValues(name, string(r.Outcome)).Inc()
	if r.Took > 0 {
		m.seconds.WithLabelValues(name).Observe(r.Took.Seconds())
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unsaved[tally{r.Consumer, r.Outcome}]++
	if r.Detail != "" {
		m.note(r)
	}
}

// ObserveRequest counts and times a request.
func (m *Metrics) ObserveRequest(route string, status int, took time.Duration) {
	labels := []string{route, strconv.Itoa(status)}
	m.requests.WithLabelValues(labels...).Inc()
	m.requestSeconds.WithLabelValues(labels...).Observe(took.Seconds())
}

var outcomes = []consume.Outcome{
	consume.Applied, consume.Duplicate, consume.Ignored, consume.Parked, consume.Discarded,
	consume.Retried, consume.Waited, consume.Stored, lost,
}

// lost is the outcome of a message that the broker dropped before it was read.
const lost consume.Outcome = "lost"

// Lose counts messages that the broker dropped before the consumer had read them.
func (m *Metrics) Lose(consumer string, messages int64) {
	m.messages.WithLabelValues(m.shown(consumer), string(lost)).Add(float64(messages))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unsaved[tally{consumer, lost}] += messages
}

// Run saves the counts to the database each second, until ctx ends.
func (m *Metrics) Run(ctx context.Context, db *sql.DB) {
	for more := true; more; {
		more = pause.For(ctx, time.Second)
		saving, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		m.saveIgnored(saving, db)
		m.saveNotes(saving, db)
		m.save(saving, db)
		cancel()
	}
}

func (m *Metrics) save(ctx context.Context, db *sql.DB) {
	var consumers, outcomes []string
	var counts []int64
	m.mu.Lock()
	for t, n := range m.unsaved {
		consumers = append(consumers, t.consumer)
		outcomes = append(outcomes, string(t.outcome))
		counts = append(counts, n)
	}
	clear(m.unsaved)
	m.mu.Unlock()
	if len(counts) == 0 {
		return
	}
	// An outage leaves a gap here. Prometheus has the full counts.
	_, _ = db.ExecContext(ctx, `
		WITH old AS (DELETE FROM millrace_consumer_activity WHERE at < now() - interval '1 hour')
		INSERT INTO millrace_consumer_activity (consumer, outcome, count) SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[])`,
		consumers, outcomes, counts)
}
