package service

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
)

// metrics counts this replica's outcomes, for Prometheus and for an operator's status.
type metrics struct {
	shown    map[string]string // each consumer's present name
	messages *prometheus.CounterVec
	seconds  *prometheus.HistogramVec

	requests       *prometheus.CounterVec
	requestSeconds *prometheus.HistogramVec

	activity activity
}

func newMetrics(config Config, consumers []handlers.Consumer) (*metrics, error) {
	buckets := prometheus.ExponentialBuckets(0.001, 2, 16)
	m := &metrics{
		shown: map[string]string{},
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
	err := errors.Join(register(config.Metrics, &m.messages), register(config.Metrics, &m.seconds),
		register(config.Metrics, &m.requests), register(config.Metrics, &m.requestSeconds))
	if err != nil {
		return nil, fmt.Errorf("register the metrics: %w", err)
	}
	// Counters start from zero, or increase() would miss the first.
	for _, module := range config.Modules {
		for _, route := range module.Routes {
			m.requests.WithLabelValues(route.Method+" "+route.Path, "500")
			m.requests.WithLabelValues(route.Method+" "+route.Path, "503")
		}
	}
	for _, c := range consumers {
		m.shown[c.Name] = c.PresentName
		for _, outcome := range outcomes {
			m.messages.WithLabelValues(c.PresentName, string(outcome))
		}
	}
	return m, nil
}

// register goes on with the registry's own collector if it has one, as after an earlier replica in this process.
func register[C prometheus.Collector](registry prometheus.Registerer, collector *C) error {
	err := registry.Register(*collector)
	if earlier, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
		if *collector, ok = earlier.ExistingCollector.(C); ok {
			return nil
		}
	}
	return err
}

// observe counts an outcome.
func (m *metrics) observe(r consume.Report) {
	name := m.shown[r.Consumer]
	m.messages.WithLabelValues(name, string(r.Outcome)).Inc()
	if r.Took > 0 {
		m.seconds.WithLabelValues(name).Observe(r.Took.Seconds())
	}
	m.activity.add(r, 1)
}

// observeRequest counts and times a request.
func (m *metrics) observeRequest(route string, status int, took time.Duration) {
	labels := []string{route, strconv.Itoa(status)}
	m.requests.WithLabelValues(labels...).Inc()
	m.requestSeconds.WithLabelValues(labels...).Observe(took.Seconds())
}

var outcomes = []scheduler.Outcome{
	scheduler.Applied, scheduler.Duplicate, scheduler.GivenUp, scheduler.Skipped, scheduler.Ignored, scheduler.Parked,
	scheduler.Discarded, scheduler.Retried, scheduler.Waited, scheduler.Stored, lost,
}

// lost is the outcome of a message that the broker dropped before it was read.
const lost scheduler.Outcome = "lost"

// lose counts messages that the broker dropped before the consumer had read them.
func (m *metrics) lose(consumer string, messages int64) {
	m.messages.WithLabelValues(m.shown[consumer], string(lost)).Add(float64(messages))
	m.activity.add(consume.Report{Consumer: consumer, Outcome: lost}, messages)
}
