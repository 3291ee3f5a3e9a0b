-- +goose Up
ALTER TABLE millrace_dead_letters
    -- Its ordering key, if it has one.
    ADD COLUMN key text COLLATE "C",
    -- It may yet be applied, so no later letter of its key is replayed before it.
    ADD COLUMN blocks boolean NOT NULL DEFAULT false;
CREATE INDEX millrace_dead_letters_order ON millrace_dead_letters (key, consumer, id) WHERE blocks;
