-- +goose Up
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_outcomes') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- This is empty for a message that was applied. Otherwise it is "skipped", or "given up: " and the cause.
ALTER TABLE processed_messages ADD outcome text COLLATE "C" NOT NULL DEFAULT '';

-- The command check tries this file for a few seconds and rolls it back. It could not wait for an index.
IF current_setting('millrace.rehearsal', true) IS DISTINCT FROM 'on' THEN
    CREATE INDEX processed_messages_given_up ON processed_messages (processed_at) WHERE outcome <> '' AND outcome <> 'skipped';
END IF;

END $migration$;
-- +goose StatementEnd
