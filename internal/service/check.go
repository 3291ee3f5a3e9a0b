package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"example.com/millrace/internal/admin"
	"example.com/millrace/internal/postgres"
)

// Check tries the database and each broker, changes nothing, and prints a line for each.
func (s *Service) Check(ctx context.Context, out io.Writer) (err error) {
	try := func(name string, probe func(context.Context) []error) {
		ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		causes := probe(ctx)
		for _, cause := range causes {
			fmt.Fprintf(out, "FAIL  %s\n", admin.Printable(strings.ReplaceAll(cause.Error(), "\n", "; ")))
			err = errors.New("the check failed")
		}
		if len(causes) == 0 {
			fmt.Fprintf(out, "ok    %s\n", name)
		}
	}
	try("DATABASE_URL", s.checkDatabase)
	if s.pools.chores != nil && s.pingPrimary(ctx) == nil {
		try("this build may follow those before it", func(ctx context.Context) []error {
			if err := s.Runtime.Ledger.Check(ctx); err != nil {
				return []error{err}
			}
			return nil
		})
	}
	for _, topic := range slices.Sorted(maps.Keys(s.Runtime.Formats)) {
		f := s.Runtime.Formats[topic]
		try("the format "+f.Name+" of "+admin.Printable(topic), func(ctx context.Context) []error {
			if f.Check == nil {
				return nil
			}
			return slices.DeleteFunc([]error{f.Check(ctx)}, func(err error) bool { return err == nil })
		})
	}
	if len(s.Brokers) == 0 {
		try("", func(context.Context) []error { return []error{ErrNoBroker} })
	}
	for i, broker := range s.Brokers {
		try(brokerSettings[i]+" "+broker.String(), func(ctx context.Context) (causes []error) {
			if err := broker.Ping(ctx); err != nil {
				return []error{fmt.Errorf("%s: %w", brokerSettings[i], err)}
			}
			for _, c := range s.subscribers() {
				note, err := broker.Check(ctx, c.Topic, s.Group(c))
				if err != nil {
					causes = append(causes, fmt.Errorf("%s: %s: %w", brokerSettings[i], c.Name, err))
				} else if note != "" {
					fmt.Fprintf(out, "note  %s: %s\n", c.Name, note)
				}
			}
			return causes
		})
	}
	return err
}

// databaseFaults lists, one to a row, what would break a guarantee or stall the service.
const databaseFaults = `
	SELECT fault FROM (VALUES
		(current_schema() IS NULL,
		 'no schema on the search_path exists and is open to this user; create it, or grant USAGE on it'),
		(to_regclass('processed_messages') IS NULL AND NOT has_schema_privilege(current_schema(), 'CREATE'),
		 'this user may not create the tables; grant CREATE on the schema'),
		(current_setting('synchronous_commit') = 'off',
		 'synchronous_commit is off, so a crash can lose an acked message; remove it from the URL'),
		(current_setting('synchronous_commit') = 'local' AND current_setting('synchronous_standby_names') <> '',
		 'synchronous_commit is local, so a failover can lose an acked message; remove it from the URL'),
		(current_setting('fsync') = 'off',
		 'fsync is off, so a power cut can lose acked messages and their markers; turn it on'),
		(current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII'),
		 'the database''s encoding is ' || current_setting('server_encoding') || ', which rejects valid text; use UTF8')
	) AS checks (found, fault) WHERE found
	UNION ALL
	SELECT 'the index ' || indexrelid::regclass || ' is invalid, so it may enforce nothing; unless it is being built, REINDEX it'
	FROM pg_index JOIN pg_class ON oid = indexrelid
	WHERE NOT indisvalid AND relkind = 'i'
		AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
	UNION ALL
	SELECT 'this user lacks ' || string_agg(privilege, ', ' ORDER BY place) || ' on the table ' || relname || '; grant it'
	FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) WITH ORDINALITY AS p (privilege, place)
	WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
	  AND relname ~ ('^(processed_messages|prune_horizons|idempotency_keys|outbox|timers|suspects|cron_ticks|rates|rate_turns|two_phases|'
		       || '(dead|discarded)_letters|(broker|consumer|operator|waiting|paused)_[a-z]+)$')
	  AND relkind = 'r' AND relname !~ '_migrations$' AND NOT has_table_privilege(oid, privilege)
	GROUP BY relname`

func (s *Service) checkDatabase(ctx context.Context) []error {
	if s.pools.chores == nil {
		return []error{ErrNoDatabase}
	}
	faults, err := postgres.Select(ctx, s.pools.chores, func(fault *string) []any { return []any{fault} }, databaseFaults)
	if err != nil {
		return []error{explainDatabase(err)}
	}
	ofCluster, err := postgres.ClusterFaults(ctx, s.pools.chores)
	if err != nil {
		return []error{explainDatabase(err)}
	}
	faults = append(faults, ofCluster...)
	causes := make([]error, len(faults))
	for i, fault := range faults {
		causes[i] = errors.New("DATABASE_URL: " + fault)
	}
	if err := s.checkPrefix(ctx); err != nil {
		causes = append(causes, err)
	}
	return append(causes, s.checkClock(ctx)...)
}

// pingPrimary fails unless the database takes writes.
func (s *Service) pingPrimary(ctx context.Context) error {
	tx, err := s.pools.chores.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	return tx.Rollback()
}
