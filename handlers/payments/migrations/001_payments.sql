-- +goose Up
-- Half of each page is left free, so that a new balance fits beside the old one.
CREATE TABLE wallets (
    id      text PRIMARY KEY,
    balance bigint NOT NULL CHECK (balance >= 0)
) WITH (fillfactor = 50);

-- order_id has no foreign key, since another service may own the orders.
-- In the demo it is not unique, so that the middleware alone is measured. scripts/new.sh makes it so.
CREATE TABLE payments (
    order_id   text NOT NULL,
    wallet_id  text NOT NULL,
    amount     bigint NOT NULL CHECK (amount > 0),
    status     text NOT NULL CHECK (status IN ('charged', 'declined')),
    created_at timestamptz NOT NULL DEFAULT now()
);
