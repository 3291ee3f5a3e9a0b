package payments

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"example.com/millrace/handlers"
)

// A redirect would turn the POST into a GET, and its 200 would pass for a receipt.
var client = &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// provider is the URL that receipts are posted to.
type provider string

func (p provider) sendReceipt(ctx context.Context, idempotencyKey string, e PaymentCharged) error {
	body, err := json.Marshal(e)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, string(p), bytes.NewReader(body))
	if err != nil {
		return errors.New("RECEIPT_URL is not a URL")
	}
	request.Header.Set("Content-Type", "application/json")
	// The IETF draft wants the key in quotes. Providers have stored these keys bare, so quotes would make them new.
	request.Header.Set("Idempotency-Key", idempotencyKey)
	response, err := client.Do(request)
	if err != nil {
		// Unwrapped, because the outer error quotes the URL, which may hold a token.
		return handlers.Outage(fmt.Errorf("call the receipt provider: %w", errors.Unwrap(err)))
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // only so that the connection is reused

	err = fmt.Errorf("the receipt provider answered %d", response.StatusCode)
	switch code := response.StatusCode; {
	case code < 300:
		return nil
	case code >= 500, code == http.StatusRequestTimeout, code == http.StatusTooManyRequests,
		code == http.StatusConflict: // an earlier call with this key is still running
		return handlers.Outage(err)
	default:
		return handlers.Permanent(err)
	}
}
