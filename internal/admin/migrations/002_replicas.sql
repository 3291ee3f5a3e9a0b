-- +goose Up
-- Each replica says here, every second, which consumers it runs and what stalls
-- them. The table is unlogged, so that this works while commits wait for a standby.
CREATE UNLOGGED TABLE millrace_consumer_replicas (
    consumer      text NOT NULL,
    replica       text NOT NULL,
    seen_at       timestamptz NOT NULL DEFAULT now(),
    problem       text NOT NULL, -- empty if there is none
    problem_since timestamptz,
    PRIMARY KEY (consumer, replica)
);
