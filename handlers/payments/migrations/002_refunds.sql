-- +goose Up
CREATE TABLE refunds (
    order_id   text PRIMARY KEY,
    wallet_id  text NOT NULL,
    amount     bigint NOT NULL CHECK (amount > 0),
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX payments_order ON payments (order_id); -- A refund looks for its payment.
