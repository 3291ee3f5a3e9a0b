-- +goose Up
-- No message waits for a retired version, but later builds are still compared with it, unless it is also forgotten.
ALTER TABLE millrace_consumer_versions ADD COLUMN forgotten boolean NOT NULL DEFAULT false;
UPDATE millrace_consumer_versions SET forgotten = retired;
