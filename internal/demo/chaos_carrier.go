package demo

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/shipping"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
)

// bookingDeadline is short enough to pass while the carrier is away.
const bookingDeadline = 5 * time.Second

// shippingTo returns the sample's module with the chaos test's settings.
func shippingTo(carrierURL string) handlers.Module {
	settings, build := shipping.Module().Settings()
	text := fmt.Appendf(nil, `{"CarrierURL": %q, "BookingDeadline": %d, "DeliveryDeadline": %d}`, carrierURL, bookingDeadline, time.Second)
	_ = json.Unmarshal(text, settings) // They are valid, so neither call fails.
	m, _ := build()
	m.Name = "shipping"
	return m
}

// carrier books once for each Idempotency-Key, and keeps books of its own. It refuses, fails and goes away.
type carrier struct {
	addr   string
	server *http.Server

	mu       sync.Mutex
	bookings map[string]string // each key's order
	calls    map[string]int    // by key
}

func startCarrier(ctx context.Context) (*carrier, error) {
	c := &carrier{addr: embedded.FreeAddr(), bookings: map[string]string{}, calls: map[string]int{}}
	return c, c.listen(ctx)
}

func (c *carrier) listen(ctx context.Context) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", c.addr)
	if err != nil {
		return err
	}
	c.server = &http.Server{Handler: c, ReadHeaderTimeout: time.Minute}
	go c.server.Serve(listener) //nolint:errcheck // It ends when it is closed.
	return nil
}

func (c *carrier) stop() { c.server.Close() }

// goAway drops the requests that are under way, and refuses connections for up to three deadlines.
func (c *carrier) goAway(ctx context.Context, random *rand.Rand) error {
	c.stop()
	pause.For(ctx, time.Duration(random.Int64N(int64(3*bookingDeadline))))
	return c.listen(ctx)
}

// ServeHTTP chooses each order's treatment by its id, so that repeats meet the same.
func (c *carrier) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var order shipping.PaymentCharged
	if json.NewDecoder(r.Body).Decode(&order) != nil { // Its sender has been killed.
		panic(http.ErrAbortHandler)
	}
	key := r.Header.Get("Idempotency-Key")
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls[key]++
	isFirst := c.calls[key] == 1

	percent := crc32.ChecksumIEEE([]byte(order.OrderID)) % 100
	switch {
	case percent < 10:
		w.WriteHeader(http.StatusPaymentRequired)
		return
	case percent < 15:
		w.WriteHeader(http.StatusTooManyRequests)
		return
	case percent < 17, percent < 22 && isFirst:
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}

	c.bookings[key] = order.OrderID
	switch {
	case percent >= 98: // It never says that it has booked.
		w.WriteHeader(http.StatusInternalServerError)
	case percent >= 96 && !isFirst: // It refuses a repeat without looking at its key.
		w.WriteHeader(http.StatusPaymentRequired)
	case percent >= 91 && isFirst:
		panic(http.ErrAbortHandler)
	default:
		fmt.Fprintf(w, `{"tracking": "T%08x"}`, crc32.ChecksumIEEE([]byte(key)))
	}
}

// carrierBooks say how the charged orders have ended. The last four must be zero.
type carrierBooks struct {
	Shipped       int64 `json:"shipped"`
	Refunded      int64 `json:"refunded"`
	Unknown       int64 `json:"outcomeUnknown"`
	UnknownBooked int64 `json:"outcomeUnknownAndBooked"`
	Booked        int64 `json:"bookedAtCarrier"`
	RefundedMoney int64 `json:"moneyRefunded"`

	HalfWay   int64 `json:"halfWay"`
	TwoEnds   int64 `json:"twoEnds"`
	Disagreed int64 `json:"carrierDisagrees"` // booked and refunded, booked twice, or shipped and not booked
	WrongSum  int64 `json:"wrongRefunds"`
}

func (b carrierBooks) faults() int64 { return b.HalfWay + b.TwoEnds + b.Disagreed + b.WrongSum }

func (b carrierBooks) String() string {
	return fmt.Sprintf("shipped %d, refunded %d (%s), outcome unknown %d; the carrier has booked %d, with %d of the unknown\n"+
		"left half-way %d, ended twice %d, not as the carrier has it %d, wrong refunds %d",
		b.Shipped, b.Refunded, money(b.RefundedMoney), b.Unknown, b.Booked, b.UnknownBooked, b.HalfWay, b.TwoEnds, b.Disagreed, b.WrongSum)
}

func (c *carrier) audit(ctx context.Context, s *stage) (b carrierBooks, err error) {
	var booked []string
	c.mu.Lock()
	for _, orderID := range c.bookings {
		booked = append(booked, orderID)
	}
	c.mu.Unlock()
	b.Booked = int64(len(booked))
	err = s.db.QueryRowContext(ctx, `
		WITH booked AS (SELECT id, count(*) AS bookings FROM unnest($1::text[]) AS id GROUP BY id),
		unknown AS MATERIALIZED (
			SELECT DISTINCT convert_from(body, 'UTF8')::json->>'orderId' AS id FROM millrace_dead_letters WHERE starts_with(reason, 'outcome unknown')),
		shipped AS MATERIALIZED (SELECT order_id AS id FROM shipments),
		ends AS (
			SELECT o.status, o.amount, r.amount AS refund, coalesce(bookings, 0) AS bookings,
			       (s.id IS NOT NULL)::int AS shipped, (r.amount IS NOT NULL)::int AS refunded, (u.id IS NOT NULL)::int AS unknown
			FROM (SELECT * FROM orders OFFSET 0) o LEFT JOIN shipped s ON s.id = o.id LEFT JOIN refunds r ON r.order_id = o.id
			LEFT JOIN unknown u ON u.id = o.id LEFT JOIN booked b ON b.id = o.id)
		SELECT coalesce(sum(shipped), 0), coalesce(sum(refunded), 0), coalesce(sum(unknown), 0),
		       coalesce(sum(unknown * bookings), 0), coalesce(sum(refund), 0),
		       count(*) FILTER (WHERE shipped + refunded + unknown = 0 OR (status = 'refunded') <> (refunded = 1)),
		       count(*) FILTER (WHERE shipped + refunded + unknown > 1),
		       count(*) FILTER (WHERE bookings > 1 - refunded OR bookings < shipped),
		       count(*) FILTER (WHERE refund <> amount)
		FROM ends`, booked).Scan(&b.Shipped, &b.Refunded, &b.Unknown, &b.UnknownBooked, &b.RefundedMoney,
		&b.HalfWay, &b.TwoEnds, &b.Disagreed, &b.WrongSum)
	return b, err
}
