package app

import (
	"errors"
	"net/url"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/orders"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/handlers/shipping"
)

// moduleSettings are the settings that only handlers need.
type moduleSettings struct {
	ReceiptURL string `name:"receipt-url" env:"RECEIPT_URL" placeholder:"URL" help:"Where receipts are posted; unset, none are."`
}

// modules lists what the service runs. Add yours here.
func (s moduleSettings) modules() ([]handlers.Module, error) {
	u, err := url.Parse(s.ReceiptURL)
	if s.ReceiptURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
		return nil, errors.New("RECEIPT_URL must be a URL like https://receipts.example.com/v1/receipts")
	}
	return []handlers.Module{
		orders.Module(),
		payments.Module(s.ReceiptURL),
		shipping.Module(),
	}, nil
}

// tryThis is what dev suggests. %[1]s is the API's address.
const tryThis = `  curl %[1]s/wallets/wal_1/credits -H 'Idempotency-Key: credit-1' -d '{"amount":10000}'
  curl %[1]s/orders -H 'Idempotency-Key: order-1' -d '{"walletId":"wal_1","amount":2500}'
  curl %[1]s/wallets/wal_1
`
