//go:build !production

package app

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

type serversCmd struct {
	Broker string `env:"BROKER" default:"kafka" enum:"kafka,apache-kafka,rabbitmq" help:"The broker to start: kafka, apache-kafka or rabbitmq."`
	Data   string `placeholder:"DIR" help:"Keep the servers' data, ports and passwords here between runs."`
}

// Run tells of the servers in a file, where dev looks.
func (cmd serversCmd) Run(ctx context.Context) error {
	if _, running := findServers(ctx); running {
		return errors.New("the servers are running already; dev joins them")
	}
	file, err := serversFile()
	if err != nil {
		return err
	}
	broker, err := embedded.Home(cmd.Data).Broker(ctx, cmd.Broker)
	if err != nil {
		return err
	}
	defer broker.Stop()
	database, err := embedded.Home(cmd.Data).Postgres(ctx)
	if err != nil {
		return err
	}
	defer database.Stop()

	text, _ := json.Marshal(servers{cmd.Broker, broker.URL, database.URL}) // It holds only strings.
	if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, text, 0o600)); err != nil {
		return err
	}
	defer os.Remove(file)
	fmt.Printf("The servers are running. Ctrl-C stops them, and %s.\nRun dev in each service's folder to join them.\n", fateOf(cmd.Data))
	<-ctx.Done()
	return nil
}

// servers are those that the servers command has started.
type servers struct{ Broker, BrokerURL, DatabaseURL string }

func serversFile() (string, error) {
	cache, err := os.UserCacheDir()
	return filepath.Join(cache, "millrace", "servers.json"), err
}

// findServers tries the database, since a command that was killed leaves its file behind.
func findServers(ctx context.Context) (s servers, running bool) {
	file, _ := serversFile()
	text, err := os.ReadFile(file)
	if err != nil || json.Unmarshal(text, &s) != nil {
		return s, false
	}
	db, err := drivers.Open(s.DatabaseURL, drivers.Options{})
	if err != nil {
		return s, false
	}
	defer db.Close()
	return s, db.PingContext(ctx) == nil
}

// join gives a service a schema of its own, and in place of the default ports a pair that stays its own.
func (s servers) join(ctx context.Context, settings *process.Settings) error {
	db, err := drivers.Open(s.DatabaseURL, drivers.Options{})
	if err != nil {
		return err
	}
	defer db.Close()
	schema := "dev_" + regexp.MustCompile(`\W`).ReplaceAllString(strings.ToLower(settings.TopicPrefix+settings.ServiceName), "_")
	var place int
	if err := db.QueryRowContext(ctx, `
		DO $$ BEGIN PERFORM pg_advisory_xact_lock(0); END $$;
		CREATE SCHEMA IF NOT EXISTS `+schema+`;
		SELECT count(*) FROM pg_namespace WHERE starts_with(nspname, 'dev_') AND oid < '`+schema+`'::regnamespace`).Scan(&place); err != nil {
		return err
	}
	settings.DatabaseURL, settings.BrokerURL = s.DatabaseURL+"&search_path="+schema, s.BrokerURL
	if settings.HTTPAddr == "127.0.0.1:8080" {
		settings.HTTPAddr = fmt.Sprint("127.0.0.1:", 8080+2*place)
	}
	if settings.AdminAddr == "127.0.0.1:8081" {
		settings.AdminAddr = fmt.Sprint("127.0.0.1:", 8081+2*place)
	}
	return nil
}
