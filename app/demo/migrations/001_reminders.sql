-- +goose Up
CREATE TABLE reminders (
    id       bigint GENERATED ALWAYS AS IDENTITY,
    order_id text NOT NULL,
    step     text NOT NULL,
    waited   boolean NOT NULL DEFAULT false
);
