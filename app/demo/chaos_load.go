package demo

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"example.com/millrace/internal/pause"
)

// offerLoad sends one checkout in ten over HTTP and the rest through the
// broker, some of them twice. Like a real client, it repeats each until it is accepted.
func offerLoad(ctx context.Context, s *stage, addrs []string, checkouts []body, rate int) error {
	var overHTTP, overBroker []body
	for i, c := range checkouts {
		switch i % 10 {
		case 0:
			overHTTP = append(overHTTP, c)
		case 1:
			overBroker = append(overBroker, c, c)
		default:
			overBroker = append(overBroker, c)
		}
	}
	started, interval := time.Now(), time.Second*10/time.Duration(rate)
	insist := func(turn int, try func(failures int) error) error {
		pause.For(ctx, time.Until(started.Add(time.Duration(turn)*interval)))
		for failures := 0; try(failures) != nil; failures++ {
			if !pause.Backoff(ctx, min(failures, 3)) {
				return context.Cause(ctx)
			}
		}
		return nil
	}

	var clients errgroup.Group
	clients.SetLimit(32)
	clients.Go(func() error {
		for turn, chunk := range slices.Collect(slices.Chunk(overBroker, 100)) {
			if err := insist(turn*10, func(int) error { return s.send(ctx, "checkouts", chunk...) }); err != nil {
				return err
			}
		}
		return nil
	})
	for turn, c := range overHTTP {
		clients.Go(func() error {
			return insist(turn, func(failures int) error { return postOrder(ctx, addrs[(turn+failures)%len(addrs)], c) })
		})
	}
	return clients.Wait()
}

func postOrder(ctx context.Context, addr string, c body) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr+"/orders",
		strings.NewReader(fmt.Sprintf(`{"walletId":%q,"amount":%d}`, c.WalletID, c.Amount)))
	if err != nil {
		return err
	}
	request.Header.Set("Idempotency-Key", c.EventID)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusCreated {
		return fmt.Errorf("POST /orders: %s", response.Status)
	}
	return nil
}
