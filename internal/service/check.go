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

// Check goes through all on which Run would exit or stall, changes nothing, and prints a line for each part.
// It ends with what it could not check. The process has settings of its own, which ofProcess checks.
func (s *Service) Check(ctx context.Context, out io.Writer, ofProcess ...func() error) error {
	r := &report{out: out}
	r.try(ctx, "DATABASE_URL", s.checkDatabase)
	const rights, migrations, build = "this user's rights", "the migrations", "this build may follow those before it"
	if s.pools.chores != nil && s.pingPrimary(ctx) == nil {
		r.try(ctx, rights, func(ctx context.Context) []error { return s.checkRights(ctx, r) })
		s.checkMigrations(ctx, r)
		r.try(ctx, build, func(ctx context.Context) []error { return []error{s.Runtime.Ledger.Check(ctx)} })
	} else {
		r.failed = true
		r.skip("%s, %s, and whether %s: the database does not answer, or takes no writes", rights, migrations, build)
	}
	for _, topic := range slices.Sorted(maps.Keys(s.Runtime.Formats)) {
		f := s.Runtime.Formats[topic]
		r.try(ctx, "the format "+f.Name+" of "+topic, func(ctx context.Context) []error {
			if f.Check == nil {
				return nil
			}
			return []error{f.Check(ctx)}
		})
	}
	s.checkBrokers(ctx, r)
	r.try(ctx, "the other settings, and the routes", func(context.Context) []error {
		_, unknownConsumer := s.selected()
		_, badRoute := s.routes(s.metrics(), func() {})
		causes := []error{unknownConsumer, badRoute}
		for _, check := range ofProcess {
			causes = append(causes, check())
		}
		return causes
	})
	r.skip("whether the listeners' addresses are free, the modules' own Ready, and the right to send to topics that the service does not read")
	return r.end()
}

// report prints the lines of a check.
type report struct {
	out     io.Writer
	failed  bool
	skipped []string
}

func (r *report) line(verdict, format string, args ...any) {
	fmt.Fprintf(r.out, "%-5s %s\n", verdict, admin.Printable(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; ")))
}

const checkTimeout = 20 * time.Second

// try prints each of the probe's errors that is not nil, or else that the part is ok.
func (r *report) try(ctx context.Context, part string, probe func(context.Context) []error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	causes := slices.DeleteFunc(probe(ctx), func(err error) bool { return err == nil })
	for _, cause := range causes {
		r.fail(cause)
	}
	if len(causes) == 0 {
		r.line("ok", "%s", part)
	}
}

func (r *report) fail(cause error) {
	r.line("FAIL", "%s", cause)
	r.failed = true
}

func (r *report) skip(format string, args ...any) {
	r.skipped = append(r.skipped, fmt.Sprintf(format, args...))
}

func (r *report) end() error {
	for _, part := range r.skipped {
		r.line("skip", "not checked: %s", part)
	}
	if r.failed {
		return errors.New("the check failed")
	}
	return nil
}

func (s *Service) checkRights(ctx context.Context, r *report) (causes []error) {
	lacks, err := postgres.Lacks(ctx, s.pools.chores, s.schemas()...)
	if err != nil {
		return []error{explainDatabase(err)}
	}
	var others []string
	for _, lack := range lacks {
		if lack.Needed {
			causes = append(causes, fmt.Errorf("DATABASE_URL: this user lacks %s; grant it", lack.What))
		} else {
			others = append(others, lack.What)
		}
	}
	const shown = 10
	if len(others) > shown {
		others = append(others[:shown], fmt.Sprint(len(others)-shown, " more"))
	}
	if len(others) > 0 {
		r.line("note", "this user lacks rights that matter only if a handler needs them: %s", strings.Join(others, "; "))
	}
	return causes
}

func (s *Service) checkMigrations(ctx context.Context, r *report) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	plan, err := postgres.Plan(ctx, s.pools.chores, s.schemas()...)
	if err == nil && len(plan) > 0 {
		err = postgres.Rehearse(ctx, s.pools.chores, plan)
	}
	switch {
	case errors.As(err, new(postgres.Untried)):
		r.skip("%s", err)
	case err != nil:
		r.fail(explainDatabase(err))
	case len(plan) > 0:
		r.line("ok", "the pending migrations (%d), which were tried and rolled back", len(plan))
	default:
		r.line("ok", "no migration is pending")
	}
}

func (s *Service) checkBrokers(ctx context.Context, r *report) {
	if len(s.Brokers) == 0 {
		r.fail(ErrNoBroker)
	}
	for i, broker := range s.Brokers {
		r.try(ctx, brokerSettings[i]+" "+broker.String(), func(ctx context.Context) (causes []error) {
			if err := broker.Ping(ctx); err != nil {
				r.skip("the topics and groups of %s", brokerSettings[i])
				return []error{fmt.Errorf("%s: %w", brokerSettings[i], err)}
			}
			for _, c := range s.subscribers() {
				note, err := broker.Check(ctx, c.Topic, s.Group(c))
				if err != nil {
					causes = append(causes, fmt.Errorf("%s: %s: %w", brokerSettings[i], c.Name, err))
				} else if note != "" {
					r.line("note", "%s: %s", c.Name, note)
				}
			}
			return causes
		})
	}
}

// databaseFaults lists, one to a row, what would break a guarantee or stall the service.
const databaseFaults = `
	SELECT fault FROM (VALUES
		(current_schema() IS NULL,
		 'no schema on the search_path exists and is open to this user; create it, or grant USAGE on it'),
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
		AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())`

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
