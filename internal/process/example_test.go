package process_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

// A module loads something in the background, and the replica is not ready until it has.
func ExampleProcess_Run_backgroundAndReady() {
	var loaded atomic.Bool
	load, finished := make(chan struct{}), make(chan struct{})
	prices := handlers.Module{
		Name: "prices",
		Background: func(ctx context.Context, db *sql.DB) error {
			<-load
			defer close(finished)
			loaded.Store(db.PingContext(ctx) == nil)
			return nil
		},
		Ready: func(context.Context) error {
			if !loaded.Load() {
				return errors.New("the prices are not loaded")
			}
			return nil
		},
	}

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	database := must(embedded.Postgres(ctx))
	defer database.Stop()
	settings := process.Settings{
		DatabaseURL: database.URL, BrokerURL: "sql://", ServiceName: "shop",
		HTTPAddr: embedded.FreeAddr(), AdminAddr: embedded.FreeAddr(),
		Retention: time.Hour, MaxAttempts: 1, HandlerTimeout: time.Minute, DrainTimeout: time.Second, DatabasePool: 6,
	}
	s := must(process.New(settings, []handlers.Module{prices}, slog.New(slog.DiscardHandler)))
	defer s.Close()
	printReadiness := func() {
		response, err := http.Get("http://" + settings.HTTPAddr + "/readyz")
		if err != nil {
			panic(err)
		}
		defer response.Body.Close()
		fmt.Println(response.Status)
	}

	fmt.Println(s.Run(ctx, func() {
		printReadiness()
		close(load)
		<-finished
		printReadiness()
		stop()
	}))
	// Output:
	// 503 Service Unavailable
	// 200 OK
	// <nil>
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
