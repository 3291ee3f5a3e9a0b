-- +goose Up
-- Other services know a note by this. A sequence would give it another number if the work were repeated.
ALTER TABLE notes ADD COLUMN reference text UNIQUE;
