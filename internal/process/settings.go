package process

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"

	"example.com/millrace/internal/web"
)

// Settings come from flags or the environment.
type Settings struct {
	DatabaseURL       string `name:"database-url" env:"DATABASE_URL" placeholder:"URL" help:"PostgreSQL, like postgres://user:password@localhost:5432/db."`
	BrokerURL         string `name:"broker-url" env:"BROKER_URL" placeholder:"URL" help:"kafka://, kafkas://, amqp://, amqps:// or sql://."`
	PreviousBrokerURL string `name:"previous-broker-url" env:"PREVIOUS_BROKER_URL" placeholder:"URL" help:"Also consume from this broker, while moving off it."`

	ServiceName string   `env:"SERVICE_NAME" default:"${serviceName=millrace}" help:"Begins every group's and queue's name."`
	TopicPrefix string   `env:"TOPIC_PREFIX" placeholder:"TEXT" help:"Begins every topic's, group's and queue's name."`
	Consumers   []string `env:"CONSUMERS" placeholder:"NAME" help:"The consumers that this replica runs; all if empty."`

	TopicFormats      []string `env:"TOPIC_FORMATS" placeholder:"PAIR" help:"Topics' formats, like orders=cloudevents,users=debezium."`
	SchemaRegistryURL string   `name:"schema-registry-url" env:"SCHEMA_REGISTRY_URL" placeholder:"URL" help:"For the format confluent, like https://user:password@registry:8081."`

	HTTPAddr   string `name:"http-addr" env:"HTTP_ADDR" default:"127.0.0.1:8080" help:"Where the API and the health routes listen."`
	APIToken   string `name:"api-token" env:"API_TOKEN" placeholder:"TOKEN" help:"The API's bearer token; required beyond loopback."`
	AdminAddr  string `env:"ADMIN_ADDR" default:"127.0.0.1:8081" help:"Where the console, metrics and pprof listen."`
	AdminToken string `env:"ADMIN_TOKEN" placeholder:"TOKEN" help:"Their bearer token; required beyond loopback."`

	MetricsToken string `env:"METRICS_TOKEN" placeholder:"TOKEN" help:"A bearer token that opens /metrics and nothing else."`

	Retention      time.Duration `env:"RETENTION" default:"336h" help:"How long markers and HTTP keys are kept."`
	MaxAttempts    int           `env:"MAX_ATTEMPTS" default:"5" help:"How often a failing handler runs before its message is parked."`
	HandlerTimeout time.Duration `env:"HANDLER_TIMEOUT" default:"30s" help:"The limit for one call of a handler."`
	DrainTimeout   time.Duration `env:"DRAIN_TIMEOUT" default:"20s" help:"How long running work may take to finish after SIGTERM."`

	DatabasePool   int        `env:"DATABASE_POOL" default:"28" help:"The most connections that a replica opens, for all of its work."`
	DatabasePooler bool       `env:"DATABASE_POOLER" help:"Use no prepared statements or session settings. PgBouncer is noticed without it."`
	LogLevel       slog.Level `env:"LOG_LEVEL" default:"info" help:"debug, info, warn or error."`
}

// check refuses a zero, which the core would take for its default, and what the core does not know of.
func (s Settings) check() error {
	switch {
	case s.Retention == 0:
		return errors.New("RETENTION must be a positive duration, like 336h")
	case s.HandlerTimeout == 0:
		return errors.New("HANDLER_TIMEOUT must be a positive duration of up to 24h, like 30s")
	case s.DrainTimeout == 0:
		return errors.New("DRAIN_TIMEOUT must be a positive duration, like 20s")
	case s.MaxAttempts == 0:
		return errors.New("MAX_ATTEMPTS must be at least 1, like 5")
	case s.DatabasePool == 0:
		return errors.New("DATABASE_POOL must be at least 4, like 28")
	case s.MetricsToken != "" && s.MetricsToken == s.AdminToken:
		return errors.New("METRICS_TOKEN is the same as ADMIN_TOKEN, which can discard messages; make another with: openssl rand -hex 16")
	}
	return nil
}

// CheckAddresses refuses to serve beyond loopback without a token. It listens nowhere, since a replica may be running there.
func (s Settings) CheckAddresses() error {
	if err := checkAddress("HTTP_ADDR", s.HTTPAddr, "API_TOKEN", s.APIToken); err != nil {
		return err
	}
	if s.AdminAddr == s.HTTPAddr && !strings.HasSuffix(s.AdminAddr, ":0") {
		return errors.New("ADMIN_ADDR is the same as HTTP_ADDR; choose a free address, like 127.0.0.1:9081")
	}
	return checkAddress("ADMIN_ADDR", s.AdminAddr, "ADMIN_TOKEN", s.AdminToken)
}

func checkAddress(setting, addr, tokenSetting, token string) error {
	host, port, err := net.SplitHostPort(addr)
	if err == nil {
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil {
		return fmt.Errorf("%s must be host:port, like 127.0.0.1:8080", setting)
	}
	if token == "" && !web.IsLoopback(host) {
		return fmt.Errorf("%s=%s listens beyond loopback, so %s must be set, "+
			"to a secret such as the output of: openssl rand -hex 16", setting, addr, tokenSetting)
	}
	return nil
}

func listen(setting, addr string) (net.Listener, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; choose a free address, like 127.0.0.1:9080", setting, err)
	}
	return listener, nil
}

// LogValue leaves out the URLs and tokens.
func (s Settings) LogValue() slog.Value {
	return slog.GroupValue(
		slog.String("service", s.ServiceName), slog.String("topicPrefix", s.TopicPrefix),
		slog.String("consumers", cmp.Or(strings.Join(s.Consumers, ","), "all")),
		slog.String("topicFormats", strings.Join(s.TopicFormats, ",")),
		slog.String("retention", s.Retention.String()), slog.Int("maxAttempts", s.MaxAttempts),
		slog.String("handlerTimeout", s.HandlerTimeout.String()),
		slog.Int("databasePool", s.DatabasePool), slog.Bool("databasePooler", s.DatabasePooler))
}
