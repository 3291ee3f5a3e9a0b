package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"example.com/millrace/internal/demo/edits"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/process"
)

type chaosCmd struct {
	Seed     uint64        `default:"1" help:"Chooses the faults and their order."`
	Duration time.Duration `default:"1m" help:"How long the load and the faults go on; up to an hour."`
	Pace     time.Duration `default:"500ms" help:"The average pause between two faults of replicas. Deploys are twice as far apart, and faults of servers 25 times."`
	Rate     int           `default:"200" help:"Checkouts per second; up to 2000."`
	Distant  bool          `help:"Put the database 1 ms away."`
	Carrier  bool          `help:"Also ship each order, with a carrier that refuses, fails and goes away."`
	Baseline bool          `default:"true" negatable:"" help:"Afterwards, run the same load with no faults, to compare how long its backlog takes."`
	Mode     mode          `default:"idempotent" enum:"idempotent,at-least-once" help:"at-least-once shows that the audit can fail."`
}

type chaosResult struct {
	run
	timeBooks
	edits.Books
	Carrier  carrierBooks   `json:"carrier,omitzero"`
	Replayed int            `json:"replayed"` // dead letters of bad builds
	Faults   int            `json:"faults"`
	ByKind   map[string]int `json:"faultsByKind"`
	Settled  int64          `json:"settledDuringFaults"`

	Backlog         backlogTimes  `json:"backlog"`
	BacklogNoFaults *backlogTimes `json:"backlogWithNoFaults,omitempty"`
}

// backlogTimes count from the end of the faults, to the nearest audit.
type backlogTimes struct {
	Checkouts int64   `json:"checkouts"` // that were not settled by then
	Settled   float64 `json:"settledSeconds"`
	Finished  float64 `json:"finishedSeconds"` // That includes the reminders, of which some wait for 22 s on purpose.

	since time.Time
}

func (b backlogTimes) String() string {
	return fmt.Sprintf("%d checkouts were left, and took %.0f s; all waits and timers, %.0f s", b.Checkouts, b.Settled, b.Finished)
}

func (cmd chaosCmd) Run(ctx context.Context, parent *Command, settings process.Settings) error {
	if cmd.Duration < time.Second || cmd.Duration > time.Hour || cmd.Rate < 1 || cmd.Rate > 2000 {
		return errors.New("--duration must be from 1s to 1h, and --rate from 1 to 2000")
	}
	if cmd.Pace <= 0 {
		return errors.New("--pace must be positive")
	}
	if cmd.Carrier && cmd.Mode != idempotent {
		return errors.New("--carrier needs --mode idempotent")
	}
	result, err := cmd.runOnNewServers(ctx, parent, settings, cmd.Duration)
	if err != nil {
		return err
	}
	if cmd.Baseline && result.Verdict == correct {
		progress("Running the same load with no faults")
		calm, err := cmd.runOnNewServers(ctx, parent, settings, 0)
		if err != nil {
			return err
		}
		if calm.Verdict != correct {
			return errors.New("the audit failed with no faults: " + calm.Verdict)
		}
		result.BacklogNoFaults = &calm.Backlog
	}

	if parent.JSON {
		err = json.NewEncoder(os.Stdout).Encode(map[string][]chaosResult{"runs": {result}})
	} else {
		fmt.Printf("\n%s, seed %d: %d faults\n", cmd.Mode, cmd.Seed, result.Faults)
		for _, kind := range slices.Sorted(maps.Keys(result.ByKind)) {
			fmt.Printf("  %4d  %s\n", result.ByKind[kind], kind)
		}
		fmt.Printf("checkouts %d (%d settled while faults went on), orders %d, charges %d\n",
			result.Checkouts, result.Settled, result.books.Orders, result.Charges)
		fmt.Printf("money expected %s, taken %s\n", money(result.Expected), money(result.Taken))
		if t := result.timeBooks; cmd.Mode == idempotent {
			fmt.Printf("messages that waited %d, timers fired %d; not once %d, out of order %d, left over %d\n",
				t.Waited, t.Fired, t.NotOnce, t.OutOfOrder, t.Left)
			e := result.Books
			fmt.Printf("across deploys: doubled %d, lost %d, out of order %d; parked by bad builds and replayed %d\n",
				e.Doubled, e.Lost, e.OutOfOrder, result.Replayed)
		}
		if cmd.Carrier {
			fmt.Println(result.Carrier)
		}
		fmt.Println("when the faults ended,", result.Backlog)
		if result.BacklogNoFaults != nil {
			fmt.Println("with no faults,", result.BacklogNoFaults)
		}
		fmt.Printf("doubled %d, lost %d, parked %d, in the outbox %d: %s\n",
			result.books.Doubled, result.books.Lost, result.Parked, result.Unsent, result.Verdict)
	}
	if result.Verdict != correct {
		return errors.New("the audit failed: " + result.Verdict)
	}
	return err
}

func (cmd chaosCmd) runOnNewServers(ctx context.Context, parent *Command, settings process.Settings, faultsFor time.Duration) (chaosResult, error) {
	c := &chaos{random: cmd.dice(0), builds: cmd.dice(2), fired: map[string]int{}}
	defer c.close()
	if cmd.Carrier {
		var err error
		if c.carrier, err = startCarrier(ctx); err != nil {
			return chaosResult{}, err
		}
		defer c.carrier.stop()
	}
	if err := c.start(ctx, settings, parent, cmd.Mode); err != nil {
		return chaosResult{}, err
	}
	if cmd.Distant {
		for _, database := range c.databases {
			database.proxy.Delay(distance)
		}
	}
	return cmd.runAndAudit(ctx, c, faultsFor)
}

// dice returns the seed's nth series of random numbers.
func (cmd chaosCmd) dice(n uint64) *rand.Rand { return rand.New(rand.NewPCG(cmd.Seed, n)) }

func (cmd chaosCmd) runAndAudit(ctx context.Context, c *chaos, faultsFor time.Duration) (result chaosResult, err error) {
	s := c.stage
	checkouts := make([]body, int(cmd.Duration.Seconds()*float64(cmd.Rate)))
	wallets := 5 * cmd.Rate // At any rate, a wallet's orders come close enough together to wait for each other.
	for i := range checkouts {
		checkouts[i] = checkout(i%wallets, int64(100+i/wallets))
	}
	if err := errors.Join(s.openWallets(ctx, wallets, 1e12), s.expect(ctx, checkouts...)); err != nil {
		return result, err
	}
	var addrs []string
	for i := range c.replicas {
		addrs = append(addrs, c.replicas[i].job.Settings.HTTPAddr)
	}

	bounded, cancel := context.WithTimeoutCause(ctx, 2*cmd.Duration+5*time.Minute,
		errors.New("the checkouts were not all accepted in time"))
	defer cancel()
	group, running := errgroup.WithContext(bounded)
	group.Go(func() error { return c.offerLoad(running, addrs, checkouts, cmd.Rate) })
	end, loadEnds := time.Now().Add(faultsFor), time.Now().Add(cmd.Duration)
	group.Go(func() error { return c.strikeUntil(running, end, 25*cmd.Pace, cmd.dice(1), c.serverFaults) })
	group.Go(func() error { return c.strikeUntil(running, end, cmd.Pace, c.random, c.replicaFaults) })
	if c.carrier != nil {
		random := cmd.dice(3)
		goAway := chaosFault{"carrier away", 1, func(ctx context.Context) error { return c.carrier.goAway(ctx, random) }}
		group.Go(func() error {
			return c.strikeUntil(running, end, 2*bookingDeadline, random, func() []chaosFault { return []chaosFault{goAway} })
		})
	}
	group.Go(func() error {
		if err := c.strikeUntil(running, end, 2*cmd.Pace, c.builds, c.deploys); err != nil {
			return err
		}
		pause.For(running, time.Until(loadEnds))
		progress("The faults are over; waiting for the backlog")
		result.Backlog.since = time.Now()
		const settled = `SELECT count(*) FROM orders WHERE status <> 'pending'`
		for s.db.QueryRowContext(running, settled).Scan(&result.Settled) != nil && running.Err() == nil {
			pause.For(running, 100*time.Millisecond) // The database may be restarting.
		}
		result.Backlog.Checkouts = int64(len(checkouts)) - result.Settled
		return c.deploy(running, build{Edits: edits.Widest})
	})
	if err := group.Wait(); err != nil {
		return result, err
	}

	if err := c.awaitRest(ctx, &result); err != nil {
		return result, err
	}
	result.Mode, result.Fault, result.Kills = cmd.Mode, "chaos", c.fired["SIGKILL"]
	result.Verdict = result.verdict()
	if result.Verdict == correct && s.job.auditsMore() && !result.clean() {
		result.Verdict = "wrong"
	}
	result.ByKind = c.fired
	result.Replayed = c.replayed
	for _, n := range c.fired {
		result.Faults += n
	}
	return result, nil
}

// awaitRest audits until all is done, or nothing has moved for long. The replicas must recover by themselves.
func (c *chaos) awaitRest(ctx context.Context, result *chaosResult) (err error) {
	for moved, quiet := time.Now(), 0; quiet < 3 && time.Since(moved) < 2*time.Minute; {
		if !pause.For(ctx, time.Second) {
			return ctx.Err()
		}
		for i := range c.replicas {
			if err := c.replicas[i].checkAlive(); err != nil {
				return err
			}
		}
		c.replayBadBuilds(ctx)
		var now allBooks
		now, err = c.auditAll(ctx)
		waiting, waitingErr := c.stage.waiting(ctx, "")
		changed := err == nil && now != allBooks{result.books, result.timeBooks, result.Books, result.Carrier}
		if quiet++; err != nil || waitingErr != nil || changed || waiting+now.money.Lost+now.time.Left+now.edits.Lost+now.carrier.HalfWay > 0 {
			quiet = 0
		}
		if changed {
			result.books, result.timeBooks, result.Books, result.Carrier = now.money, now.time, now.edits, now.carrier
			moved = time.Now()
			result.Backlog.Finished = time.Since(result.Backlog.since).Seconds()
			if now.money.Lost == 0 && result.Backlog.Settled == 0 {
				result.Backlog.Settled = result.Backlog.Finished
			}
		}
	}
	return err
}

type allBooks struct {
	money   books
	time    timeBooks
	edits   edits.Books
	carrier carrierBooks
}

func (c *chaos) auditAll(ctx context.Context) (all allBooks, err error) {
	s := c.stage
	if all.money, err = s.audit(ctx, ""); err != nil || !s.job.auditsMore() {
		return all, err
	}
	if all.time, err = s.auditTime(ctx); err != nil {
		return all, err
	}
	if all.edits, err = edits.Audit(ctx, s.db); err != nil || c.carrier == nil {
		return all, err
	}
	all.carrier, err = c.carrier.audit(ctx, s)
	all.money.Expected -= all.carrier.RefundedMoney
	all.money.Parked -= all.carrier.Unknown
	return all, err
}

func (r chaosResult) clean() bool {
	return r.NotOnce+r.timeBooks.OutOfOrder+r.Left+r.Carrier.faults() == 0 && r.Books == edits.Books{Orders: r.Checkouts}
}
