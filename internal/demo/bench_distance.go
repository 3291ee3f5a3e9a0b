package demo

import (
	"context"
	"database/sql"
	"slices"
	"time"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/pause"
)

// distance is what the proxy is asked to add to each round trip. Its own two hops make that more, above all under load.
const distance = time.Millisecond

// gaugeDistance times an empty statement with and without the proxy, twenty times a second. The function
// that it returns ends that, and gives the median of what the proxy has added.
func gaugeDistance(ctx context.Context, nearURL, farURL string) (added func() time.Duration, err error) {
	var dbs [2]*sql.DB
	for i, url := range []string{nearURL, farURL} {
		if dbs[i], err = pqdb.Open(url, pqdb.Options{Size: 1}); err != nil {
			return nil, err
		}
	}
	ctx, stop := context.WithCancel(ctx)
	median := make(chan time.Duration)
	go func() {
		defer dbs[0].Close()
		defer dbs[1].Close()
		differences := []time.Duration{roundTrip(dbs[1]) - roundTrip(dbs[0])}
		for pause.For(ctx, 50*time.Millisecond) {
			differences = append(differences, roundTrip(dbs[1])-roundTrip(dbs[0]))
		}
		slices.Sort(differences)
		median <- differences[len(differences)/2]
	}()
	return func() time.Duration {
		stop()
		return <-median
	}, nil
}

func roundTrip(db *sql.DB) time.Duration {
	start := time.Now()
	_ = db.PingContext(context.Background()) // If the database is away, the trial fails too.
	return time.Since(start)
}
