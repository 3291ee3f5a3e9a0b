-- +goose Up
-- The row of millrace_consumer_versions that the replica runs. It is NULL if the replica is too old to say.
ALTER TABLE millrace_consumer_replicas ADD COLUMN version bigint;
