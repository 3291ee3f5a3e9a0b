-- +goose Up
-- The carrier's answer to an order that it will not take, such as when the account is not paid.
CREATE TABLE refused_shipments (
    order_id text PRIMARY KEY,
    reason   text NOT NULL
);
