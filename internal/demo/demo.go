// Package demo shows what the middleware is for, by running the sample's
// handlers in real processes with and without it, under faults. It also holds
// the chaos test and the benchmark. No other package knows the unsafe modes.
package demo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"golang.org/x/sync/errgroup"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

// Command is the demo command and its subcommands.
type Command struct {
	Broker string `default:"kafka" help:"kafka, apache-kafka, rabbitmq or sql to start one, or a broker's URL."`
	Client string `default:"" enum:",watermill" placeholder:"watermill" help:"Carry the messages with Watermill's own publisher and subscriber, on Kafka or RabbitMQ."`
	Driver string `default:"" enum:",pq,pgx" placeholder:"pgx" help:"Reach PostgreSQL with pgx in place of lib/pq."`
	Citus  int    `placeholder:"WORKERS" help:"For chaos and bench: start Citus, which must be installed, in place of one PostgreSQL."`
	JSON   bool   `name:"json" help:"Print JSON."`

	Compare compareCmd `cmd:"" default:"withargs" help:"Compare the two side by side, or with --all every mode under every fault (the default)."`
	Web     webCmd     `cmd:"" help:"Serve a page with two live lanes, and buttons that cause faults."`
	Chaos   chaosCmd   `cmd:"" help:"Run three replicas under load and random faults, then audit."`
	Bench   benchCmd   `cmd:"" help:"Measure the service against unprotected Watermill."`
	Worker  workerCmd  `cmd:"" hidden:""`
}

// Validate is called by the command line's parser.
func (c *Command) Validate() error {
	if c.Client != "" && strings.HasPrefix(c.Broker, "sql") {
		return errors.New("--client is for Kafka and RabbitMQ")
	}
	return nil
}

var brokerNames = map[string]string{
	"kafka":        "a Kafka-protocol broker",
	"apache-kafka": "Apache Kafka",
	"rabbitmq":     "RabbitMQ",
}

// brokerInWords takes a broker's name or URL.
func brokerInWords(broker string) string {
	scheme, _, isURL := strings.Cut(broker, "://")
	switch {
	case scheme == "sql":
		return "PostgreSQL as the broker"
	case !isURL:
		return brokerNames[broker]
	case strings.HasPrefix(scheme, "amqp"):
		return "RabbitMQ"
	case strings.HasPrefix(scheme, "kafka"):
		return "Kafka"
	}
	return scheme
}

// servers are what a demo runs on. A server that it was given is nil.
type servers struct {
	cluster          *embedded.Citus
	settings         process.Settings // with the URLs
	database, broker *embedded.Server
}

// startServers starts PostgreSQL unless settings name one, and the broker unless it is a URL.
func startServers(ctx context.Context, settings process.Settings, c Command) (*servers, error) {
	broker := c.Broker
	s := &servers{settings: settings}
	s.settings.BrokerURL, s.settings.PreviousBrokerURL = broker, ""
	var starting errgroup.Group
	if settings.DatabaseURL == "" {
		progress("Starting PostgreSQL")
		starting.Go(func() (err error) {
			if s.database, err = embedded.Postgres(ctx); err == nil {
				s.settings.DatabaseURL = s.database.URL
			}
			return err
		})
	} else {
		progress("Using DATABASE_URL, in a schema of its own")
	}
	if !strings.Contains(broker, "://") {
		if name := brokerNames[broker]; name != "" {
			progress("Starting %s", name)
		}
		starting.Go(func() (err error) {
			if s.broker, err = embedded.Broker(ctx, broker); err == nil {
				s.settings.BrokerURL = s.broker.URL
			}
			return err
		})
	}
	if err := starting.Wait(); err != nil {
		s.stop()
		return nil, err
	}
	s.settings.BrokerURL = withClient(s.settings.BrokerURL, c.Client)
	s.settings.DatabaseURL = withDriver(s.settings.DatabaseURL, c.Driver)
	return s, nil
}

func (s *servers) stop() {
	for _, server := range []*embedded.Server{s.broker, s.database} {
		if server != nil {
			server.Stop()
		}
	}
}

func (s *servers) isKafka() bool { return strings.HasPrefix(s.settings.BrokerURL, "kafka") }

func progress(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// withOption adds name=value to a URL's query.
func withOption(url, option string) string {
	if strings.Contains(url, "?") {
		return url + "&" + option
	}
	return url + "?" + option
}

// withDriver goes over any driver that the URL names.
func withDriver(url, driver string) string {
	switch {
	case driver == "":
		return url
	case !strings.Contains(url, "://"): // keywords and values
		return url + " driver=" + driver
	}
	return withOption(withoutDriver(url), "driver="+driver)
}

var driverOption = regexp.MustCompile(`[?&]driver=\w+$|driver=\w+&`)

func withoutDriver(url string) string { return driverOption.ReplaceAllString(url, "") }

func withClient(url, client string) string {
	if client == "" {
		return url
	}
	return withOption(url, "client="+client)
}

func money(cents int64) string { return fmt.Sprintf("$%.2f", float64(cents)/100) }
