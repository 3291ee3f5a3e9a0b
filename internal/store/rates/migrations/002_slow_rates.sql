-- +goose Up
-- A slow rate now books its time under a name of its own. What it has booked under the plain name would hold up a faster one.
DELETE FROM millrace_rates WHERE free_at > now() + interval '10 seconds';
DELETE FROM millrace_rate_turns WHERE ends_at > now() + interval '10 seconds';
