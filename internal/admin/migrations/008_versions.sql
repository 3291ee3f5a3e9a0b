-- +goose Up
-- The row of consumer_versions that the replica runs. It is NULL if the replica is too old to say.
ALTER TABLE consumer_replicas ADD COLUMN version bigint;
