-- +goose Up
-- The messages that the replica has taken from the broker, and that the broker's backlog leaves out.
ALTER TABLE millrace_consumer_replicas ADD COLUMN held bigint NOT NULL DEFAULT 0;
