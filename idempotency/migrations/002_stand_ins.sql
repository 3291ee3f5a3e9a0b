-- +goose Up
-- A stand-in is the marker of a message under the id that an earlier version gave it.
-- It stops that version from applying the message again, and means nothing to this one.
ALTER TABLE processed_messages ADD COLUMN stand_in boolean NOT NULL DEFAULT false;
