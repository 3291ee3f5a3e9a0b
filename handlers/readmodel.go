package handlers

import (
	"context"

	"example.com/millrace/internal/store/readmodel"
)

// CaughtUp is false while a consumer's read model is being rebuilt, and after a rebuild that was interrupted.
// Ask after you have read the model, since a rebuild may begin in between.
func CaughtUp(ctx context.Context, db SQL, consumer string) (caughtUp bool, err error) {
	err = db.QueryRowContext(ctx, `SELECT NOT EXISTS (SELECT `+readmodel.Behind+` AND $1 IN (consumer, present_name))`, consumer).Scan(&caughtUp)
	return caughtUp, err
}
