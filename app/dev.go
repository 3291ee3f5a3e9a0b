//go:build !production

package app

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

// localCommands start servers of their own. The production build tag leaves them out.
type localCommands struct {
	Dev     devCmd     `cmd:"" help:"Run the service on embedded servers."`
	Servers serversCmd `cmd:"" help:"Start only the embedded servers, for several services' dev to share."`
}

type devCmd struct {
	Broker string `env:"BROKER" default:"kafka" help:"The broker to start, unless BROKER_URL is set: kafka, apache-kafka, rabbitmq or sql."`
	Data   string `placeholder:"DIR" help:"Keep the embedded servers' data, ports and passwords here between runs."`

	OwnDatabase bool `help:"Give DATABASE_URL a throwaway broker, though a service has run on it. Its unsent events and timers are lost there."`
}

// Run joins the servers command's servers, or else starts whichever of the database and the broker has no URL.
func (d devCmd) Run(ctx context.Context, c *cli) error {
	s := &c.Settings
	home := embedded.Home(d.Data)
	// A URL that was given is not printed, since it may hold a real password.
	databaseLine, brokerLine := "# Set DATABASE_URL as you did here.", "# Set BROKER_URL as you did here."
	if s.BrokerURL == "" && strings.Contains(d.Broker, "://") {
		s.BrokerURL = d.Broker
	}
	if err := checkMixture(*s); err != nil {
		return err
	}
	dev := &process.Dev{ThrowawayBroker: s.BrokerURL == "", OwnDatabase: d.OwnDatabase || s.DatabaseURL == ""}
	fate := fateOf(d.Data)
	if shared, running := findServers(ctx); running && d.fits(shared) && s.DatabaseURL == "" && s.BrokerURL == "" {
		if err := shared.join(ctx, s); err != nil {
			return err
		}
		fate = "leaves the shared servers running"
		databaseLine, brokerLine = export("DATABASE_URL", s.DatabaseURL), export("BROKER_URL", s.BrokerURL)
	}
	if s.BrokerURL == "" {
		broker, err := home.Broker(ctx, d.Broker)
		if err != nil {
			return err
		}
		defer broker.Stop()
		s.BrokerURL, brokerLine = broker.URL, export("BROKER_URL", broker.URL)
	}
	if s.DatabaseURL == "" {
		database, err := home.Postgres(ctx)
		if err != nil {
			return err
		}
		defer database.Stop()
		s.DatabaseURL, databaseLine = database.URL, export("DATABASE_URL", database.URL)
	}

	return c.with(func(replica *process.Process) error {
		replica.Dev = dev
		return c.serve(ctx, replica, func() { greet(c, fate, databaseLine, brokerLine) })
	})
}

// checkMixture refuses to take messages from a real broker while their effects or their events would be thrown away.
func checkMixture(s process.Settings) error {
	switch {
	case s.DatabaseURL == "" && s.BrokerURL != "" && s.BrokerURL != "sql://":
		return errors.New("BROKER_URL names a real broker, and dev would ack its messages into a throwaway database. " +
			"Set DATABASE_URL too, or give no broker's URL and dev starts one")
	case s.PreviousBrokerURL != "" && (s.DatabaseURL == "" || s.BrokerURL == ""):
		return errors.New("PREVIOUS_BROKER_URL names a real broker, and dev would take its messages to a throwaway server. " +
			"Set DATABASE_URL and BROKER_URL too, or unset it")
	}
	return nil
}

// fits is false if the flags ask for other servers than the shared ones.
func (d devCmd) fits(shared servers) bool {
	return d.Data == "" && (d.Broker == "kafka" || d.Broker == shared.Broker)
}

func export(name, value string) string { return "export " + name + "='" + value + "'" }

func fateOf(data string) string {
	if data == "" {
		return "deletes the embedded servers' data"
	}
	return "keeps the data in " + data
}

func greet(c *cli, fate, databaseLine, brokerLine string) {
	api := "http://" + c.Settings.HTTPAddr
	fmt.Printf("\nRunning. Ctrl-C stops it, and %s.\n\n", fate)
	fmt.Printf("  %s\n  %s\n\n", databaseLine, brokerLine)
	fmt.Printf("The console is at http://%s, and the API at %s.\n", c.Settings.AdminAddr, api)
	if len(c.config.Try) > 0 {
		commands := strings.ReplaceAll(strings.Join(c.config.Try, "\n  "), "$API", api)
		fmt.Printf("Try these, and then again:\n\n  %s\n\n", commands)
	}
}
