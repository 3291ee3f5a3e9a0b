//go:build !production

package app

import (
	"context"
	"fmt"
	"strings"

	"example.com/millrace/app/demo" // sample
	"example.com/millrace/app/embedded"
)

// localCommands start servers of their own. The production build tag leaves them out.
type localCommands struct {
	Demo demo.Command `cmd:"" help:"Show at-least-once against idempotent handling."` // sample
	Dev  devCmd       `cmd:"" help:"Run the service on embedded servers."`
}

type devCmd struct {
	Broker string `env:"BROKER" default:"kafka" help:"The broker to start, unless BROKER_URL is set: kafka, apache-kafka, rabbitmq or sql."`
}

// Run starts whichever of the database and the broker has no URL.
func (d devCmd) Run(ctx context.Context, c *cli) error {
	s := &c.Settings
	databaseURL, brokerURL := "(yours)", "(yours)" // which may hold real passwords
	if s.BrokerURL == "" && strings.Contains(d.Broker, "://") {
		s.BrokerURL = d.Broker
	}
	if s.BrokerURL == "" {
		broker, err := embedded.Broker(ctx, d.Broker)
		if err != nil {
			return err
		}
		defer broker.Stop()
		s.BrokerURL, brokerURL = broker.URL, broker.URL
	}
	if s.DatabaseURL == "" {
		database, err := embedded.Postgres(ctx)
		if err != nil {
			return err
		}
		defer database.Stop()
		s.DatabaseURL, databaseURL = database.URL, database.URL
	}
	return c.serve(ctx, func() {
		fmt.Printf("\nRunning. Ctrl-C stops it, and deletes the embedded servers' data.\n\n  export DATABASE_URL='%s'\n  export BROKER_URL='%s'\n\n", databaseURL, brokerURL)
		fmt.Printf("The console is at http://%s. Try these, and then again:\n\n", s.AdminAddr)
		fmt.Printf(tryThis+"\n", "http://"+s.HTTPAddr)
	})
}
