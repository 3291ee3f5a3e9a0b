package service

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub"
)

// claimSchema ties the schema to this replica's prefix unless it has one, and to its broker.
// Migrate alone does not, since a pipeline may run it with no setting but DATABASE_URL.
func (s *Service) claimSchema(ctx context.Context) error {
	_, err := s.pools.chores.ExecContext(ctx,
		`INSERT INTO millrace_broker_prefix SELECT $1 WHERE NOT EXISTS (TABLE millrace_broker_prefix) ON CONFLICT DO NOTHING`,
		s.config.TopicPrefix)
	if err != nil {
		return postgres.ExplainSetting(err)
	}
	if err := s.CheckPrefix(ctx); err != nil {
		return err
	}
	return postgres.ExplainSetting(s.pools.chores.Transact(ctx, s.claimBroker))
}

// claimBroker fails if another service in the schema has another broker. They share
// the outbox, so each would send the other's events to a broker where nobody reads them.
func (s *Service) claimBroker(ctx context.Context, tx *postgres.Tx) error {
	var stored []byte
	err := tx.QueryRowContext(ctx, `
		WITH claimed AS ( -- Most starts write nothing, and so need not wait for a standby that is away.
			UPDATE millrace_broker_prefix SET brokers = brokers || jsonb_build_object($1::text, $2::text)
			WHERE brokers ->> $1 IS DISTINCT FROM $2 RETURNING brokers)
		SELECT coalesce((TABLE claimed), brokers) FROM millrace_broker_prefix`,
		s.config.Name, s.brokers[0].String()).Scan(&stored)
	if err != nil {
		return err
	}
	var brokers map[string]string
	if err := json.Unmarshal(stored, &brokers); err != nil {
		return err
	}
	for other, theirs := range brokers {
		if !slices.ContainsFunc(s.brokers, func(b *pubsub.Broker) bool { return b.String() == theirs }) {
			return fmt.Errorf("the service %s uses the broker %s, and shares this database schema and its outbox. Give both the same "+
				"BROKER_URL, or each a schema of its own. If %[1]s is over, run: UPDATE millrace_broker_prefix SET brokers = brokers - '%[1]s'",
				other, theirs)
		}
	}
	return nil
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
