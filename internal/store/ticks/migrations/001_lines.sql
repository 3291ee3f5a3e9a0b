-- +goose Up
-- The three are NULL in a row that was written before they were added.
ALTER TABLE millrace_cron_ticks
    -- The line in force.
    ADD COLUMN line text,
    -- When the newest replica with that line started.
    ADD COLUMN deployed_at timestamptz,
    -- When a replica with that line last looked. Every tick up to then has been stored or skipped.
    ADD COLUMN seen_at timestamptz;
