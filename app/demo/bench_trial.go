package demo

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"example.com/millrace/app/embedded"
	"example.com/millrace/internal/pause"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub/backend"
)

const (
	benchWallets = 10_000
	benchAmount  = 100
	steadyRate   = 500
)

// measure runs the trial on a stage of its own, and audits it.
func (t *trial) measure(ctx context.Context, on servers) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Minute)
	defer cancel()
	switch {
	case t.Part == "sql":
		on.settings.BrokerURL = "sql://"
	case t.Contender == tunedStock && on.isKafka():
		on.settings.BrokerURL = withOption(on.settings.BrokerURL, fmt.Sprint("partitions=", tunedWidth))
	case t.Contender == tunedStock:
		on.settings.BrokerURL = withOption(on.settings.BrokerURL, "consumers=competing")
	}
	s, err := newStage(ctx, &on, job{Bench: t.Contender})
	if err != nil {
		return err
	}
	defer s.close()
	if err := t.prepare(ctx, s); err != nil {
		return err
	}
	j := s.job
	j.Settings.Consumers, j.Checkpoints = []string{charger}, t.Part == "latency"
	if t.Part == "delay" {
		proxy, err := embedded.NewProxy(j.Settings.DatabaseURL)
		if err != nil {
			return err
		}
		defer proxy.Close()
		proxy.Delay(time.Millisecond)
		j.Settings.DatabaseURL = proxy.URL
	}
	worker, err := s.launch(ctx, "A", j)
	if err != nil {
		return err
	}
	if t.Part == "latency" {
		if err := t.sendSteadily(ctx, s, worker); err != nil {
			return err
		}
	}

	// Nothing consumes payments, so its backlog is the count of PaymentCharged on the broker.
	for published := int64(0); published < int64(t.Orders); {
		if !pause.For(ctx, 20*time.Millisecond) {
			return ctx.Err()
		}
		if worker.gone() {
			return worker.failure()
		}
		if published, err = s.broker.Backlog(ctx, "payments", j.Settings.ServiceName+".orders.settle"); err != nil {
			return err
		}
	}
	end := time.Now()
	t.PeakMB = peakMemory(worker.cmd.Process.Pid)

	var first time.Time // of the first transaction, which leaves the process's start out
	var payments, orders, taken int
	err = s.db.QueryRowContext(ctx, `
		SELECT min(created_at), count(*), count(DISTINCT order_id), (SELECT sum(opening - balance) FROM demo_wallets JOIN wallets USING (id))
		FROM payments WHERE status = 'charged'`).Scan(&first, &payments, &orders, &taken)
	if err == nil && (payments != t.Orders || orders != t.Orders || taken != t.Orders*benchAmount) {
		err = fmt.Errorf("the audit failed: %d payments for %d of %d orders took %s", payments, orders, t.Orders, money(int64(taken)))
	}
	if t.Part != "latency" {
		t.PerSecond = float64(t.Orders) / end.Sub(first).Seconds()
	}
	worker.stop(ctx)
	return err
}

func (t *trial) prepare(ctx context.Context, s *stage) error {
	if err := s.openWallets(ctx, benchWallets, 1e12); err != nil {
		return err
	}
	for sent := 0; t.Part != "latency" && sent < t.Orders; sent += backend.MaxSend {
		if err := s.send(ctx, "orders", t.orders(sent, min(backend.MaxSend, t.Orders-sent))...); err != nil {
			return err
		}
	}
	// Each trial starts with statistics, and with no earlier writes waiting for the disk.
	statements := []string{`ANALYZE wallets`, `CHECKPOINT`}
	if t.Part == "scale" { // ids spread over the whole index, as the orders' are
		statements = slices.Insert(statements, 0, `
			INSERT INTO processed_messages (consumer, message_id, forever)
			SELECT 'payments.charge', 'ord_' || md5(n::text) COLLATE "C", true FROM generate_series(1, 5000000) n ORDER BY 2`,
			`VACUUM ANALYZE processed_messages`)
	}
	db, err := postgres.Open(s.job.Settings.DatabaseURL, postgres.Options{Timeout: time.Hour})
	if err != nil {
		return err
	}
	defer db.Close()
	for _, statement := range statements {
		if _, err := db.ExecContext(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

func (t *trial) orders(from, n int) []body {
	orders := make([]body, n)
	for i := range orders {
		wallet := (from + i) * 7919 % benchWallets
		if t.Part == "hot-key" {
			wallet = 0
		}
		var id [16]byte
		rand.Read(id[:])
		orders[i] = body{fmt.Sprint("evt_", from+i), "OrderPlaced", time.Now(), fmt.Sprintf("ord_%x", id), walletID(wallet), benchAmount}
	}
	return orders
}

// sendSteadily times each order from when it was due to be published until the
// worker reports its commit. The first second warms the connections up.
func (t *trial) sendSteadily(ctx context.Context, s *stage, worker *process) error {
	const interval = time.Second / steadyRate
	warmUp := min(steadyRate, t.Orders/2)
	orders, started := t.orders(0, t.Orders), time.Now().Add(time.Second)
	index := map[string]int{}
	for i, o := range orders {
		index[o.OrderID] = i
	}
	var latencies []float64
	all := make(chan struct{})
	s.direct.Store(new(director(func(_ *process, at step) func() bool {
		if i := index[at.Key]; at.Point == committed && i >= warmUp {
			latencies = append(latencies, time.Since(started.Add(time.Duration(i)*interval)).Seconds()*1000)
			if len(latencies) == t.Orders-warmUp {
				s.direct.Store(nil)
				close(all)
			}
		}
		return nil
	})))
	for sent := 0; sent < len(orders); {
		if !pause.For(ctx, time.Until(started.Add(time.Duration(sent)*interval))) {
			return ctx.Err()
		}
		due := min(int(time.Since(started)/interval)+1, len(orders))
		if err := s.send(ctx, "orders", orders[sent:due]...); err != nil {
			return err
		}
		sent = due
	}
	if err := worker.await(ctx, all); err != nil {
		return errors.Join(errors.New("not every commit was reported"), err)
	}
	slices.Sort(latencies)
	t.P50, t.P99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	return nil
}

// peakMemory returns a process's highest resident size in MB, or 0 where there is no /proc.
func peakMemory(pid int) (mb float64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, _ = fmt.Sscan(rest, &kib)
	return kib * 1024 / 1e6
}
