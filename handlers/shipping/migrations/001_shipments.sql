-- +goose Up
CREATE TABLE shipments (
    order_id text PRIMARY KEY,
    tracking text NOT NULL,
    status   text NOT NULL DEFAULT 'booked' CHECK (status IN ('booked', 'delivered', 'overdue'))
);
