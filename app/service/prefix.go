package service

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"example.com/millrace/internal/postgres"
)

// claimSchema ties the schema to this replica's prefix unless it has one.
// Migrate alone does not, since a pipeline may run it with no setting but DATABASE_URL.
func (s *Service) claimSchema(ctx context.Context) error {
	_, err := s.pools.chores.ExecContext(ctx,
		`INSERT INTO millrace_broker_prefix SELECT $1 WHERE NOT EXISTS (TABLE millrace_broker_prefix) ON CONFLICT DO NOTHING`,
		s.config.TopicPrefix)
	if err != nil {
		return postgres.ExplainSetting(err)
	}
	return s.CheckPrefix(ctx)
}

// CheckPrefix fails if the schema belongs to another environment. The two would skip
// each other's events as duplicates, and each would publish what the other had emitted.
func (s *Service) CheckPrefix(ctx context.Context) error { return s.CheckPrefixOn(ctx, s.pools.chores) }

// CheckPrefixOn is [Service.CheckPrefix] in a transaction, such as one that tries the migrations.
func (s *Service) CheckPrefixOn(ctx context.Context, q postgres.Querier) error {
	var migrated bool
	err := postgres.QueryRow(ctx, q, `SELECT to_regclass('millrace_broker_prefix') IS NOT NULL`).Scan(&migrated)
	if err != nil || !migrated {
		return postgres.ExplainSetting(err)
	}
	var owner string
	err = postgres.QueryRow(ctx, q, `SELECT prefix FROM millrace_broker_prefix`).Scan(&owner)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return postgres.ExplainSetting(err)
	}
	if err != nil || owner == s.config.TopicPrefix {
		return nil
	}
	return fmt.Errorf("TOPIC_PREFIX is %q, but this database schema belongs to the environment with the prefix %q; "+
		"give each environment a database or schema of its own. To change the prefix on purpose, let the backlog "+
		"and the outbox drain, stop every replica, and run: DELETE FROM millrace_broker_prefix", s.config.TopicPrefix, owner)
}
