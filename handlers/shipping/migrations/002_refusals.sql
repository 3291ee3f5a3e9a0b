-- +goose Up
-- An order that the carrier will not take, or did not take in time.
CREATE TABLE refused_shipments (
    order_id text PRIMARY KEY,
    reason   text NOT NULL
);
