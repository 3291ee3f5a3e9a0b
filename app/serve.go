package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/sdk/trace"

	"example.com/millrace/app/check"
	"example.com/millrace/internal/process"
)

type serveCmd struct{}

func (serveCmd) Run(ctx context.Context, c *cli) error {
	return c.with(func(s *process.Process) error { return c.serve(ctx, s, nil) })
}

func (c *cli) serve(ctx context.Context, s *process.Process, ready func()) error {
	flush, err := startTracing(ctx, c.Settings.ServiceName)
	if err != nil {
		return err
	}
	defer flush()
	return s.Run(ctx, ready)
}

// startTracing exports spans over OTLP/HTTP if the standard variables ask for it.
func startTracing(ctx context.Context, serviceName string) (flush func(), err error) {
	exporterName := os.Getenv("OTEL_TRACES_EXPORTER")
	endpoint := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT"))
	wanted := exporterName == "otlp" || exporterName == "" && endpoint != ""
	if !wanted || strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") {
		return func() {}, nil
	}
	protocol := "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
	if os.Getenv(protocol) == "" {
		protocol = "OTEL_EXPORTER_OTLP_PROTOCOL"
	}
	if strings.EqualFold(os.Getenv(protocol), "grpc") {
		return nil, fmt.Errorf("%s must be http/protobuf, with an endpoint like http://localhost:4318", protocol)
	}
	exporter, err := otlptracehttp.New(ctx)
	if err != nil {
		return nil, err
	}
	about, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", serviceName)), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	provider := trace.NewTracerProvider(trace.WithBatcher(exporter), trace.WithResource(about))
	otel.SetTracerProvider(provider)
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			slog.Warn("the last spans were not exported", "error", err)
		}
	}, nil
}

type migrateCmd struct{}

func (migrateCmd) Run(ctx context.Context, c *cli) error {
	return c.with(func(s *process.Process) error {
		err := s.Migrate(ctx)
		if err == nil {
			fmt.Println("The tables are up to date.")
		}
		return err
	})
}

type checkCmd struct{}

func (checkCmd) Run(ctx context.Context, c *cli) error {
	tracing := func() error {
		flush, err := startTracing(ctx, c.Settings.ServiceName)
		if err == nil {
			flush() // It has no spans, so it connects to nothing.
		}
		return err
	}
	s, err := c.process()
	if err != nil {
		say(os.Stdout, "FAIL  %s", err)
		return errors.New("the check failed, before it could try any server")
	}
	return check.Run(ctx, s.Service, os.Stdout, c.Settings.CheckAddresses, tracing)
}
