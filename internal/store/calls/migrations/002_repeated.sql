-- +goose Up
-- Set once a second call has begun. The first call's refusal then no longer shows that nothing has happened.
ALTER TABLE millrace_provider_calls ADD COLUMN repeated boolean NOT NULL DEFAULT false;
