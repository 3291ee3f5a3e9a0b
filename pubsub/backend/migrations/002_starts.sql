-- +goose Up
-- The StartAt with which the group began, if it had one then. Records that are dated earlier are not for it.
ALTER TABLE millrace_broker_positions ADD COLUMN started_at timestamptz;
