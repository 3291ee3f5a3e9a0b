-- +goose Up
-- The replica's build gives the consumer the option Reset, and so notices when a rebuild begins.
ALTER TABLE millrace_consumer_replicas ADD COLUMN resets boolean NOT NULL DEFAULT false;
