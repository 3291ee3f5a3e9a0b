package handlers

import (
	"context"

	"example.com/millrace/internal/store/readmodel"
)

// CaughtUp is false while a consumer's read model is being rebuilt, after a rebuild that was interrupted,
// and while messages that the model had before a rebuild are waiting or parked.
// Ask after you have read the model, since a rebuild may begin in between.
func CaughtUp(ctx context.Context, db SQL, consumer string) (caughtUp bool, err error) {
	return readmodel.CaughtUp(ctx, db, consumer)
}
