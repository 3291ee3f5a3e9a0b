-- +goose Up
-- +goose StatementBegin
DO $migration$ BEGIN
INSERT INTO millrace_migrations (name) VALUES ('millrace_console') ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;

-- The console's sessions that were logged out before their time. Every replica then refuses them.
CREATE TABLE IF NOT EXISTS millrace_operator_logouts (
    session text PRIMARY KEY,
    expires timestamptz NOT NULL
);

END $migration$;
-- +goose StatementEnd
