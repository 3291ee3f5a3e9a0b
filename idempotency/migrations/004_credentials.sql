-- +goose Up
-- The ids of webhooks are never pruned, since a sender may repeat an event at any time.
UPDATE processed_messages SET forever = true WHERE consumer LIKE 'POST %' AND NOT forever;

-- A hash of what showed who made the request. It is NULL in keys that are older than this column.
ALTER TABLE millrace_idempotency_keys ADD COLUMN credentials bytea;
