package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"example.com/millrace/internal/process"
)

const (
	customers  = 200
	retryEvery = 10
	crashes    = 2
)

type compareCmd struct {
	All bool `help:"Run six modes under five faults, and four lessons."`
}

func (cmd compareCmd) Run(ctx context.Context, parent *Command, settings process.Settings) error {
	on, err := startServers(ctx, settings, *parent)
	if err != nil {
		return err
	}
	defer on.stop()
	if cmd.All {
		return showMatrix(ctx, on, parent.JSON)
	}

	var result struct {
		Runs     [2]run   `json:"runs"`
		Customer string   `json:"customer"`
		Stories  [2]books `json:"customerRuns"`
	}
	for i, m := range []mode{atLeastOnce, idempotent} {
		progress("%s: %d checkouts, every %dth sent twice, and a worker killed %d times between commit and ack",
			m, customers, retryEvery, crashes)
		err := perform(ctx, on, job{Mode: m}, customers, func(ctx context.Context, s *stage) (err error) {
			if err := s.playMixed(ctx); err != nil {
				return err
			}
			if result.Runs[i], err = s.conclude(ctx, mixed); err != nil {
				return err
			}
			if result.Customer == "" {
				err := s.db.QueryRowContext(ctx, `SELECT wallet_id FROM payments GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1`).
					Scan(&result.Customer)
				if err != nil {
					return err
				}
			}
			result.Stories[i], err = s.audit(ctx, result.Customer)
			return err
		})
		if err != nil {
			return err
		}
	}

	if parent.JSON {
		err = json.NewEncoder(os.Stdout).Encode(result)
	} else {
		printComparison(result.Runs, result.Customer, result.Stories)
	}
	switch unguarded := result.Runs[0]; {
	case result.Runs[1].Verdict != correct:
		return errors.New("the idempotent side is wrong")
	case unguarded.Orders <= unguarded.Checkouts || unguarded.Charges <= unguarded.Orders:
		return errors.New("the faults did not fire: at-least-once should have doubled both orders and charges")
	}
	return err
}

// playMixed sends the customers in rounds, and kills the worker in the middle of each.
func (s *stage) playMixed(ctx context.Context) error {
	const perRound = customers / crashes
	for round := range crashes {
		var once, sent []body
		for n := round * perRound; n < (round+1)*perRound; n++ {
			c := checkout(n, int64(5_00+n*7%46*100))
			once = append(once, c)
			sent = append(sent, c)
			if n%retryEvery == 0 {
				sent = append(sent, c)
			}
		}
		caught, release := s.trap(ctx, charger, committed, perRound/4)
		defer release()
		if err := errors.Join(s.expect(ctx, once...), s.send(ctx, "checkouts", sent...)); err != nil {
			return err
		}
		if err := s.main.await(ctx, caught); err != nil {
			return err
		}
		if err := s.crash(ctx); err != nil {
			return err
		}
		if err := s.settle(ctx, 0, ""); err != nil {
			return err
		}
	}
	return nil
}

func printComparison(runs [2]run, customer string, stories [2]books) {
	a, b := runs[0], runs[1]
	const counts, sums = "%-22s %15d %15d\n", "%-22s %15s %15s\n"
	fmt.Printf("\n"+sums, "", a.Mode, b.Mode)
	fmt.Printf(counts, "checkouts", a.Checkouts, b.Checkouts)
	fmt.Printf(counts, "orders", a.Orders, b.Orders)
	fmt.Printf(counts, "charges", a.Charges, b.Charges)
	fmt.Printf(sums, "money expected", money(a.Expected), money(b.Expected))
	fmt.Printf(sums, "money taken", money(a.Taken), money(b.Taken))
	fmt.Printf(sums, "verdict", a.Verdict, b.Verdict)
	fmt.Printf("\nThe owner of %s checked out once, for %s.\n", customer, money(stories[0].Expected))
	fmt.Printf(counts, "their orders", stories[0].Orders, stories[1].Orders)
	fmt.Printf(counts, "their charges", stories[0].Charges, stories[1].Charges)
	fmt.Printf(sums, "they paid", money(stories[0].Taken), money(stories[1].Taken))
}
