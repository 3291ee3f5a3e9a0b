package process

import (
	"context"
	"errors"
	"strings"

	"example.com/millrace/internal/postgres"
)

// Dev describes a replica that the dev command runs.
type Dev struct {
	ThrowawayBroker bool
	OwnDatabase     bool // The developer says that no real service needs what is in it.
}

// signsOfUse are the tables in which a service leaves rows by running.
var signsOfUse = []string{
	"millrace_outbox", "millrace_timers", "millrace_waiting_messages", "millrace_cron_ticks", "millrace_dead_letters",
	"processed_messages", "millrace_idempotency_keys", "millrace_consumer_replicas", "millrace_broker_prefix",
	"outbox_migrations", // An earlier release has run here, and its tables have yet to be taken over.
}

var errDevRuns = errors.New("dev is running on this database, and would send this replica's events " +
	"to a throwaway broker; stop dev, or use the BROKER_URL that it printed")

// keepDevApart keeps a real service's events from a throwaway broker. A row in millrace_dev_broker marks the database as a
// developer's: dev writes it, and serve removes it. That table is no migration, since no real service has it.
func (s *Process) keepDevApart(ctx context.Context) error {
	if s.Dev == nil {
		return postgres.ExplainSetting(s.unmark(ctx))
	}
	served, err := s.servedForReal(ctx)
	switch {
	case err != nil:
		return postgres.ExplainSetting(err)
	case !served || s.Dev.OwnDatabase:
		return postgres.ExplainSetting(s.mark(ctx))
	case s.Dev.ThrowawayBroker:
		return errors.New("DATABASE_URL names a database that a service has run on, and dev would send its events " +
			"and timers to a throwaway broker. Set BROKER_URL too, or unset DATABASE_URL. " +
			"If nothing in that database matters, run dev once with --own-database")
	}
	return nil
}

// mark also keeps the URL of the broker that dev has started, if there is one.
func (s *Process) mark(ctx context.Context) error {
	var started string
	if s.Dev.ThrowawayBroker {
		started = s.settings.BrokerURL
		if err := s.forgetBrokers(ctx); err != nil {
			return err
		}
	}
	if _, err := s.db.ExecContext(ctx, `CREATE TABLE IF NOT EXISTS millrace_dev_broker (url text PRIMARY KEY)`); err != nil {
		return err
	}
	_, err := s.db.ExecContext(ctx, `
		WITH earlier AS (DELETE FROM millrace_dev_broker WHERE url <> $1)
		INSERT INTO millrace_dev_broker VALUES ($1) ON CONFLICT DO NOTHING`, started)
	return err
}

// forgetBrokers keeps the topics and queues that went with dev's last broker from being reported as a loss.
func (s *Process) forgetBrokers(ctx context.Context) error {
	served, err := s.hasRows(ctx, "millrace_broker_prefix")
	if served {
		_, err = s.db.ExecContext(ctx, `WITH kafka AS (DELETE FROM millrace_broker_positions) DELETE FROM millrace_broker_queues`)
	}
	return err
}

func (s *Process) servedForReal(ctx context.Context) (bool, error) {
	if marked, err := s.hasRows(ctx, "millrace_dev_broker"); marked || err != nil {
		return false, err
	}
	for _, table := range signsOfUse {
		if used, err := s.hasRows(ctx, table); used || err != nil {
			return used, err
		}
	}
	return false, nil
}

// unmark leaves the mark if this replica only joins the server that dev started.
func (s *Process) unmark(ctx context.Context) error {
	marked, err := s.hasRows(ctx, "millrace_dev_broker")
	if err != nil || !marked {
		return err
	}
	running, err := s.hasRows(ctx, "millrace_consumer_replicas")
	if running {
		err = s.db.QueryRowContext(ctx,
			`SELECT max(seen_at) > now() - interval '10 seconds' IS TRUE FROM millrace_consumer_replicas`).Scan(&running)
	}
	if err != nil {
		return err
	}
	var started string
	err = s.db.QueryRowContext(ctx, `SELECT coalesce(max(url), '') FROM millrace_dev_broker`).Scan(&started)
	joins := started == s.settings.BrokerURL
	switch {
	case err != nil:
		return err
	case joins && !strings.HasPrefix(started, "sql:"): // A real service's sql:// has the same URL as dev's.
		return nil
	case !joins && started != "" && running:
		return errDevRuns
	}
	_, err = s.db.ExecContext(ctx, `DELETE FROM millrace_dev_broker`)
	return err
}

// hasRows is false for a table that does not exist.
func (s *Process) hasRows(ctx context.Context, table string) (has bool, err error) {
	err = s.db.QueryRowContext(ctx, `SELECT to_regclass($1) IS NOT NULL`, table).Scan(&has)
	if err == nil && has {
		err = s.db.QueryRowContext(ctx, `SELECT EXISTS (TABLE `+table+`)`).Scan(&has)
	}
	return has, err
}
