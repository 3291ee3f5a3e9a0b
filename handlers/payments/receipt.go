package payments

import (
	"context"

	"example.com/millrace/handlers/provider"
)

// receipts is the URL that receipts are posted to.
type receipts string

func (url receipts) send(ctx context.Context, idempotencyKey string, e PaymentCharged) error {
	_, err := provider.Post(ctx, provider.Provider{Name: "the receipt provider", URL: string(url)}, idempotencyKey, e)
	return err
}
