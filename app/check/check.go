// Package check goes through all on which a service would exit or stall, before it is deployed.
//
//	err := check.Run(ctx, svc, os.Stdout)
package check

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"example.com/millrace/app/service"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store"
	"example.com/millrace/pubsub/manage"
)

// Run changes nothing, prints a line for each part, and ends with what it could not check.
// It fails if any part does. more are checks of the program's own settings.
func Run(ctx context.Context, svc *service.Service, out io.Writer, more ...func() error) error {
	s := checker{svc, svc.Parts()}
	r := &report{out: out}
	r.try(ctx, "DATABASE_URL", s.checkDatabase)
	const rights, migrations, build = "this user's rights", "the migrations", "this build may follow those before it"
	if s.Config.DB != nil && s.pingPrimary(ctx) == nil {
		r.try(ctx, rights, func(ctx context.Context) []error { return s.checkRights(ctx, r) })
		if judged, causes := s.checkMigrations(ctx, r); judged {
			r.try(ctx, build, func(context.Context) []error { return causes })
		} else {
			r.skip("whether %s: the core's migrations have not run", build)
		}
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
	r.try(ctx, "the other settings, and the routes", func(context.Context) (causes []error) { // New has checked the rest.
		for _, check := range more {
			causes = append(causes, check())
		}
		return causes
	})
	r.skip("whether the listeners' addresses are free, the modules' own Ready, and the right to send to topics that the service does not read")
	return r.end()
}

// Database returns what is wrong with the database, and what the modules' own checks find. It is the quick part of [Run].
func Database(ctx context.Context, svc *service.Service) []error {
	return checker{svc, svc.Parts()}.checkDatabase(ctx)
}

type parts = service.Parts

type checker struct {
	*service.Service
	parts
}

func (s checker) schemas() []postgres.Schema { return modules.Schemas(s.Config.Modules...) }

// report prints the lines of a check.
type report struct {
	out     io.Writer
	failed  bool
	skipped []string
}

func (r *report) line(verdict, format string, args ...any) {
	fmt.Fprintf(r.out, "%-5s %s\n", verdict, printable.Text(strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; ")))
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

func (s checker) checkRights(ctx context.Context, r *report) (causes []error) {
	lacks, err := lackingRights(ctx, s.Config.DB, s.schemas()...)
	if err != nil {
		return []error{postgres.ExplainSetting(err)}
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

// checkMigrations also judges the build. That needs the core's tables, so while those are behind it is done inside the rehearsal.
func (s checker) checkMigrations(ctx context.Context, r *report) (judged bool, againstBuild []error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if behind, err := postgres.Pending(ctx, s.Config.DB, store.Schema); err == nil && len(behind) == 0 {
		judged, againstBuild = true, []error{s.Runtime.Ledger.Check(ctx, s.Config.DB)}
	}
	plan, err := planMigrations(ctx, s.Config.DB, s.schemas())
	if err == nil && len(plan) > 0 {
		err = rehearse(ctx, s.Config.DB, plan, func(ctx context.Context, tx *sql.Tx) {
			judged, againstBuild = true, []error{s.Runtime.Ledger.Check(ctx, tx), s.CheckPrefixOn(ctx, tx)}
		})
	}
	switch {
	case errors.As(err, new(untried)):
		r.skip("%s", err)
	case err != nil:
		r.fail(postgres.ExplainSetting(err))
	case len(plan) > 0:
		r.line("ok", "the pending migrations (%d), which were tried and rolled back", len(plan))
	default:
		r.line("ok", "no migration is pending")
	}
	return judged, againstBuild
}

func (s checker) checkBrokers(ctx context.Context, r *report) {
	if len(s.Brokers) == 0 {
		r.fail(service.ErrNoBroker)
	}
	for i, broker := range s.Brokers {
		r.try(ctx, service.BrokerSettings[i]+" "+broker.String(), func(ctx context.Context) (causes []error) {
			if err := broker.Ping(ctx); err != nil {
				r.skip("the topics and groups of %s", service.BrokerSettings[i])
				return []error{fmt.Errorf("%s: %w", service.BrokerSettings[i], err)}
			}
			for _, c := range s.Consumers {
				if c.Schedule != nil {
					continue
				}
				note, err := manage.Of(broker).Check(ctx, c.Topic, s.Group(c))
				if err != nil {
					causes = append(causes, fmt.Errorf("%s: %s: %w", service.BrokerSettings[i], c.Name, err))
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

func (s checker) checkDatabase(ctx context.Context) []error {
	if s.Config.DB == nil {
		return []error{service.ErrNoDatabase}
	}
	if err := s.pingPrimary(ctx); err != nil {
		return []error{postgres.ExplainSetting(err)}
	}
	if err := s.DB.Check(ctx); err != nil {
		return []error{postgres.ExplainSetting(err)}
	}
	faults, err := postgres.Select(ctx, s.Config.DB, func(fault *string) []any { return []any{fault} }, databaseFaults)
	if err != nil {
		return []error{postgres.ExplainSetting(err)}
	}
	causes := make([]error, len(faults))
	for i, fault := range faults {
		causes[i] = errors.New("DATABASE_URL: " + fault)
	}
	if err := s.CheckPrefix(ctx); err != nil {
		causes = append(causes, err)
	}
	if err := s.CheckModules(ctx); err != nil {
		causes = append(causes, err)
	}
	return slices.Concat(causes, s.checkClock(ctx), s.checkModules(ctx))
}

func (s checker) checkModules(ctx context.Context) (causes []error) {
	for _, m := range s.Config.Modules {
		if m.Check == nil {
			continue
		}
		if err := m.Check(ctx, s.Config.DB); err != nil {
			causes = append(causes, fmt.Errorf("module %s: %w", m.Name, err))
		}
	}
	return causes
}

// pingPrimary fails unless the database takes writes.
func (s checker) pingPrimary(ctx context.Context) error { return s.DB.PingContext(ctx) }
