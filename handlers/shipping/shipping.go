// Package shipping is the part of the sample that deals with time and with another
// company. It books each paid order with a carrier, and waits for news of its delivery.
// An order that cannot be booked is given up, which leads to its refund.
package shipping

import (
	"embed"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/provider"
)

//go:embed migrations
var migrations embed.FS

type settings struct {
	CarrierURL       string        `name:"carrier-url" env:"CARRIER_URL" placeholder:"URL" help:"Where shipments are booked; unset, none are."`
	CarrierToken     string        `env:"CARRIER_TOKEN" placeholder:"TOKEN" help:"The bearer token that the carrier asks for, if any."`
	CarrierRate      float64       `env:"CARRIER_RATE" placeholder:"NUMBER" help:"How many bookings a second the carrier allows, if it says."`
	CarrierSecret    string        `env:"CARRIER_SECRET" placeholder:"SECRET" help:"Signs the carrier's webhooks; unset, all are refused."`
	BookingDeadline  time.Duration `env:"BOOKING_DEADLINE" default:"12h" help:"When an order that could not be booked is refunded."`
	DeliveryDeadline time.Duration `env:"DELIVERY_DEADLINE" default:"72h" help:"When a shipment that is not delivered is overdue."`
}

// Module lists what this package serves. Without CARRIER_URL that is nothing.
func Module() handlers.Module { return handlers.WithSettings("shipping", build) }

func (s settings) api() provider.Provider {
	api := provider.Provider{Name: "the carrier", URL: s.CarrierURL, Client: &http.Client{Timeout: 20 * time.Second}}
	if s.CarrierToken != "" {
		api.Header = http.Header{"Authorization": {"Bearer " + s.CarrierToken}}
	}
	return api
}

func build(s settings) (m handlers.Module, err error) {
	if s.CarrierURL == "" {
		return m, nil
	}
	if u, err := url.Parse(s.CarrierURL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return m, errors.New("CARRIER_URL must be a URL like https://carrier.example.com/v1/shipments")
	}
	if s.BookingDeadline <= 0 {
		return m, errors.New("BOOKING_DEADLINE must be a positive duration, like 12h")
	}
	if s.DeliveryDeadline <= 0 {
		return m, errors.New("DELIVERY_DEADLINE must be a positive duration, like 72h")
	}
	if s.CarrierRate < 0 {
		return m, errors.New("CARRIER_RATE must be a positive number, like 50")
	}
	key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(s.CarrierSecret, "whsec_"))
	if err != nil {
		return m, errors.New("CARRIER_SECRET must be whsec_ and then base64, as the carrier gives it")
	}
	byOrder := handlers.KeyedBy(func(e PaymentCharged) string { return e.OrderID })
	eachAlone := handlers.OrderedByField[PaymentCharged]("orderId") // No order waits for another of its wallet.
	options := handlers.Options{
		Retry:  handlers.Retry{MaxAge: s.BookingDeadline},
		Ignore: []string{"PaymentDeclined", "PaymentRefunded"}, // Any other type on the topic is parked and told.
	}
	if s.CarrierRate > 0 {
		options.Rate = handlers.Rate{Name: "carrier", PerSecond: s.CarrierRate}
	}
	c := carrier{s.api(), s.DeliveryDeadline}
	return handlers.Module{
		Migrations:  migrations,
		Distributed: []handlers.Table{{Name: "shipments", By: "order_id"}}, // This matters only on Citus.
		Consumers: []handlers.Consumer{
			handlers.Call("shipping.book", "payments", c.book, c.record, byOrder, eachAlone, handlers.OnGiveUp(giveUp)).With(options),
			handlers.Plain("shipping.overdue", "shipments", markOverdue),
		},
		Emits: []handlers.Emission{
			handlers.EmitsBy("shipments", func(e ShipmentBooked) string { return e.OrderID }),
			handlers.EmitsBy("shipments", func(e ShipmentFailed) string { return e.OrderID }),
			handlers.EmitsBy("shipments", func(e DeliveryDue) string { return e.OrderID }),
		},
		Routes: []handlers.Route{
			handlers.Webhook("/webhooks/carrier", signingKey(key).verify, markDelivered),
		},
	}, nil
}
