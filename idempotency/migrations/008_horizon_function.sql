-- +goose Up
-- A volatile function runs its statements in snapshots of their own. So the statement that
-- inserts a marker can call this afterwards, and see a horizon that was committed meanwhile.
-- +goose StatementBegin
CREATE FUNCTION millrace_prune_horizon(text) RETURNS timestamptz LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT horizon FROM millrace_prune_horizons WHERE consumer = $1 COLLATE "C");
END $$;
-- +goose StatementEnd
