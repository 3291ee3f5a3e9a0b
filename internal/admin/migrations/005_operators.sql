-- +goose Up
-- The latest messages that were ignored or whose try failed, for lookups. They leave no other row.
CREATE UNLOGGED TABLE millrace_recent_notes (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    consumer text NOT NULL,
    outcome  text NOT NULL,
    detail   text NOT NULL,
    names    jsonb NOT NULL
);

-- A crash or a failover empties this along with the other unlogged tables, so it says since when they have counted.
CREATE UNLOGGED TABLE millrace_activity_start (since timestamptz NOT NULL DEFAULT now());

-- What operators have done.
CREATE TABLE millrace_operator_actions (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    action   text NOT NULL,
    subject  text NOT NULL,
    result   text NOT NULL DEFAULT '',
    -- Set for an action on one dead letter.
    letter   bigint,
    -- Set for that letter if it was one of many: the id of the action on all of them.
    part_of  bigint,
    -- These are for an action on many.
    total    bigint NOT NULL DEFAULT 0,
    outcomes jsonb NOT NULL DEFAULT '{}',
    alive_at timestamptz, -- NULL once it has ended
    stopping boolean NOT NULL DEFAULT false
);
CREATE INDEX millrace_operator_actions_letter ON millrace_operator_actions (letter) WHERE letter IS NOT NULL;
CREATE INDEX millrace_operator_actions_whole ON millrace_operator_actions (id) WHERE part_of IS NULL;
-- A double click cannot start a second action on the same letters.
CREATE UNIQUE INDEX millrace_operator_actions_running ON millrace_operator_actions (md5(subject)) WHERE alive_at IS NOT NULL;
