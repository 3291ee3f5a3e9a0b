-- +goose Up
-- The time of each named rate is handed out in turns, one after another.
CREATE TABLE millrace_rates (
    name    text COLLATE "C" PRIMARY KEY,
    free_at timestamptz NOT NULL -- when the last turn ends
);

-- The latest turn of each consumer on each replica.
CREATE TABLE millrace_rate_turns (
    holder   text COLLATE "C" PRIMARY KEY,
    name     text COLLATE "C" NOT NULL,
    consumer text COLLATE "C" NOT NULL,
    ends_at  timestamptz NOT NULL
);
