-- +goose Up
-- Another id by which an operator may look for the message, such as the event id of a marker under a business key.
ALTER TABLE processed_messages ADD COLUMN alias text COLLATE "C";
CREATE INDEX millrace_processed_messages_alias ON processed_messages (alias) WHERE alias IS NOT NULL;
