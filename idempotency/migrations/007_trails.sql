-- +goose Up
-- These are for lookups, and decide nothing. They are NULL in markers from before they were kept.
ALTER TABLE processed_messages ADD COLUMN key text COLLATE "C", ADD COLUMN correlation text COLLATE "C";
CREATE INDEX millrace_processed_messages_key ON processed_messages (key, processed_at) WHERE key IS NOT NULL;
-- The first event of a flow gives the flow its id, and is found by that already.
CREATE INDEX millrace_processed_messages_flow ON processed_messages (correlation, processed_at)
    WHERE correlation <> coalesce(alias, message_id);
