-- +goose Up
-- The console's sessions that were logged out before their time. Every replica then refuses them.
CREATE TABLE millrace_operator_logouts (
    session text PRIMARY KEY,
    expires timestamptz NOT NULL
);

ALTER TABLE millrace_recent_notes ADD COLUMN event_id text NOT NULL DEFAULT '';

-- An action on many letters is summed up from its parts.
CREATE INDEX millrace_operator_actions_parts ON millrace_operator_actions (part_of, id) WHERE part_of IS NOT NULL;
