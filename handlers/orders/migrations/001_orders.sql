-- +goose Up
CREATE TABLE orders (
    id          text PRIMARY KEY,
    wallet_id   text NOT NULL,
    amount      bigint NOT NULL CHECK (amount > 0),
    status      text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'paid', 'declined')),
    created_at  timestamptz NOT NULL DEFAULT now()
);
