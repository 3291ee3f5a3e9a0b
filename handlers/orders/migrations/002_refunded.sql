-- +goose Up
-- NOT VALID spares a reading of the whole table. Its rows have passed the narrower check.
ALTER TABLE orders DROP CONSTRAINT orders_status_check;
ALTER TABLE orders ADD CONSTRAINT orders_status_check CHECK (status IN ('pending', 'paid', 'declined', 'refunded')) NOT VALID;
