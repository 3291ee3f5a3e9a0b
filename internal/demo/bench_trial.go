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

	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

const (
	benchWallets = 10_000
	steadyRate   = 500
)

// measure runs the trial on a stage of its own, and audits it.
func (t *trial) measure(ctx context.Context, on servers) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Minute)
	defer cancel()
	switch {
	case t.Part == "sql":
		on.settings.BrokerURL = "sql://"
	case t.Part == "quorum":
		on.settings.BrokerURL = withOption(on.settings.BrokerURL, "queues=quorum")
	case t.Contender.isTuned() && on.isKafka():
		on.settings.BrokerURL = withOption(on.settings.BrokerURL, fmt.Sprint("partitions=", tunedWidth))
	case t.Contender.isTuned():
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
	j.Checkpoints = t.load == "latency"
	j.Settings.Consumers = []string{charger}
	if t.load == "pipeline" {
		j.Settings.Consumers = []string{placer, charger, settler}
	}
	if t.Contender == watermillClient { // Only the worker has it, so the backlog is sent and counted as for the others.
		j.Settings.BrokerURL = withClient(j.Settings.BrokerURL, "watermill")
	}
	if strings.HasPrefix(t.Part, "delay") {
		proxy, err := embedded.NewProxy(j.Settings.DatabaseURL)
		if err != nil {
			return err
		}
		defer proxy.Close()
		proxy.Delay(distance)
		added, err := gaugeDistance(ctx, j.Settings.DatabaseURL, proxy.URL)
		if err != nil {
			return err
		}
		defer func() { t.AddedMs = added().Seconds() * 1000 }()
		j.Settings.DatabaseURL = proxy.URL
	}
	before, err := usageOf(ctx, on.nodes())
	if err != nil {
		return err
	}
	worker, err := s.launch(ctx, "A", j)
	if err != nil {
		return err
	}
	if t.load == "latency" {
		if err := t.sendSteadily(ctx, s, worker); err != nil {
			return err
		}
	}

	if err := t.awaitEnd(ctx, s, worker); err != nil {
		return err
	}
	end := time.Now()
	t.PeakMB = peakMemory(worker.cmd.Process.Pid)
	t.WorkerCPU = microsecondsPerTick * cpuTicks(worker.cmd.Process.Pid) / float64(t.Orders)
	after, err := usageOf(ctx, on.nodes())
	if err != nil {
		return err
	}
	t.Nodes = perOrder(before, after, t.Orders)
	worker.stop(ctx)

	first, err := t.audit(ctx, s)
	if t.load != "latency" {
		t.PerSecond = float64(t.Orders) / end.Sub(first).Seconds()
	}
	return err
}

// awaitEnd asks more often as the end comes closer, so that asking takes little from what is measured.
func (t *trial) awaitEnd(ctx context.Context, s *stage, worker *child) error {
	started := time.Now()
	for {
		done, err := t.countDone(ctx, s)
		if err != nil || done >= int64(t.Orders) {
			return err
		}
		if worker.gone() {
			return worker.failure()
		}
		left := time.Since(started) * time.Duration(int64(t.Orders)-done) / time.Duration(done+1)
		if !pause.For(ctx, min(max(left/4, 10*time.Millisecond), 200*time.Millisecond)) {
			return ctx.Err()
		}
	}
}

func (t *trial) countDone(ctx context.Context, s *stage) (done int64, err error) {
	if t.load == "pipeline" {
		err = s.db.QueryRowContext(ctx, `SELECT count(*) FROM orders WHERE status = 'paid'`).Scan(&done)
		return done, err
	}
	// Nothing consumes payments, so its backlog is the count of PaymentCharged on the broker.
	return s.broker.Backlog(ctx, "payments", s.job.Settings.ServiceName+"."+settler)
}

func (t *trial) prepare(ctx context.Context, s *stage) error {
	if err := s.openWallets(ctx, benchWallets, 1e12); err != nil {
		return err
	}
	topic := "orders"
	if t.load == "pipeline" {
		topic = "checkouts"
	}
	for sent := 0; t.load != "latency" && sent < t.Orders; sent += backend.MaxSend {
		if err := s.send(ctx, topic, t.orders(sent, min(backend.MaxSend, t.Orders-sent))...); err != nil {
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
	db, err := pqdb.Open(s.job.Settings.DatabaseURL, pqdb.Options{Timeout: time.Hour})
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

// orders gives the nth order the amount n, by which the audit knows its place.
func (t *trial) orders(from, n int) []body {
	orders := make([]body, n)
	for i := range orders {
		number := from + i + 1
		var id [16]byte
		rand.Read(id[:])
		o := body{
			EventID: fmt.Sprint("evt_", number), Type: "OrderPlaced", OccurredAt: time.Now(),
			OrderID: fmt.Sprintf("ord_%x", id), WalletID: walletID(number * 7919 % benchWallets), Amount: int64(number),
		}
		switch {
		case t.load == "hot-key":
			o.WalletID = walletID(0)
		case t.load == "pipeline":
			o.Type = "CheckoutCompleted"
			o.OrderID = ""
		case t.Part == "failing" && number%100 == 0:
			o.OrderID = badOrder + o.OrderID
		}
		orders[i] = o
	}
	return orders
}

// sendSteadily times each order from when it was due to be published until the
// worker reports its commit. The first second warms the connections up.
func (t *trial) sendSteadily(ctx context.Context, s *stage, worker *child) error {
	const interval = time.Second / steadyRate
	warmUp := min(steadyRate, t.Orders/2)
	orders, started := t.orders(0, t.Orders), time.Now().Add(time.Second)
	index := map[string]int{}
	for i, o := range orders {
		index[o.OrderID] = i
	}
	var latencies []float64
	all := make(chan struct{})
	s.direct.Store(new(director(func(_ *child, at step) func() bool {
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
