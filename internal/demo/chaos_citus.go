package demo

import (
	"context"
	"time"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
)

func (c *chaos) startCitus(ctx context.Context, workers int) (err error) {
	progress("Starting Citus with %d workers", workers)
	if c.on.cluster, err = embedded.StartCitus(ctx, embedded.CitusOptions{Workers: workers, Shards: 6, Proxied: true}); err != nil {
		return err
	}
	c.stops = append(c.stops, c.on.cluster.Stop)
	c.databases, c.on.settings.DatabaseURL, err = c.behindProxies(ctx, c.on.cluster.Coordinator)
	return err
}

func (c *chaos) citusFaults() []chaosFault {
	cluster := c.on.cluster
	move := chaosFault{"shards moved", 2, c.moveShards}
	if !c.grown {
		move = chaosFault{"worker added, and shards moved to it", 4, c.addWorker}
	}
	c.nextWorker = (c.nextWorker + 1) % len(cluster.Workers)
	worker, proxy := cluster.Workers[c.nextWorker], cluster.Proxies[c.nextWorker]
	return []chaosFault{
		move,
		{"coordinator crash", 1, cluster.Coordinator.Restart},
		{"worker crash", 1, worker.Restart},
		{"coordinator killed between the two phases", 2, betweenPhases(proxy, cluster.Coordinator)},
		{"worker killed between the two phases", 4, betweenPhases(proxy, worker)},
	}
}

// betweenPhases kills a node when the coordinator has committed a transaction, and one worker has not heard.
func betweenPhases(toWorker *embedded.Proxy, victim *embedded.Server) func(context.Context) error {
	return func(ctx context.Context) error {
		held, release := toWorker.Hold("COMMIT PREPARED")
		defer release()
		select {
		case <-held:
		case <-time.After(5 * time.Second):
			return errNotNow
		}
		victim.Crash()
		toWorker.Cut()
		release()
		return victim.Restart(ctx)
	}
}

func (c *chaos) addWorker(ctx context.Context) error {
	c.grown = true
	if err := c.on.cluster.AddWorkers(ctx, 1); err != nil {
		return err
	}
	return c.moveShards(ctx)
}

// moveShards moves a shard of the markers and one of the sample's tables to the worker that has the fewest.
func (c *chaos) moveShards(ctx context.Context) error {
	db, err := pqdb.Open(c.on.cluster.Coordinator.URL, pqdb.Options{Timeout: time.Minute})
	if err != nil {
		return err
	}
	defer db.Close()
	for _, table := range []string{"processed_messages", "wallets"} {
		// A move gives up if a frozen replica holds a lock for too long.
		for tries := 0; tries == 0 || err != nil && tries < 10 && pause.For(ctx, time.Second); tries++ {
			_, err = db.ExecContext(ctx, `
				WITH shards AS (SELECT * FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid) WHERE logicalrelid::text LIKE '%.' || $1),
				target AS (
					SELECT nodeport FROM pg_dist_node n WHERE groupid > 0
					ORDER BY (SELECT count(*) FROM shards WHERE nodeport = n.nodeport) LIMIT 1)
				SELECT citus_move_shard_placement(shardid, nodename, nodeport, nodename, (TABLE target), 'force_logical')
				FROM (SELECT * FROM shards WHERE nodeport <> (TABLE target) ORDER BY random() LIMIT 1) chosen`, table)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
