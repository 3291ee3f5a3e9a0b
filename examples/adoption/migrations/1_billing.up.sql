-- Neither table refuses a second row for an order.
CREATE TABLE charges (order_id text NOT NULL, cents bigint NOT NULL);
CREATE TABLE rewards (order_id text NOT NULL, points bigint NOT NULL);
