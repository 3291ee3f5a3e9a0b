package service

import (
	"fmt"
	"sync/atomic"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
)

// pools are the jobs' shares of the replica's connections.
type pools struct {
	consumers map[string]*postgres.DB // by name
	api       *postgres.DB
	handlers  *postgres.DB // for what is done in handlers' tables outside any consumer
	relay     *postgres.DB
	operator  *postgres.DB // for status, the console and the metrics' gauges
	chores    *postgres.DB // for the poll, timers, schedules, pruning and the replica's own reports
}

const (
	// One each for brief work, the relay, the API and the consumers.
	fewestConnections = 4
	// Background work may hold its connections for good.
	backgroundConnections = 2
)

// sharePool divides the connections once. A connection cannot be taken back from a slow statement, so each job has some
// that are kept for it, and can always go on. The rest are common, and go to the jobs in the order in which they ask.
//
// Nothing can wait in a circle. Work that holds a connection and needs a second, as a round of the relay does, needs it for one
// statement. That may take a brief one, whose holders need no other. The brokers and the hooks use the pool directly, for such
// statements too, and the brief ones are what the shares always leave them in the end.
func sharePool(config Config, consumers []handlers.Consumer) (pools, error) {
	background := 0
	for _, m := range config.Modules {
		if m.Background != nil {
			background += backgroundConnections
		}
	}
	if err := checkPoolSize(config, fewestConnections+background); err != nil {
		return pools{}, err
	}
	size := config.Connections - background
	left := size
	keep := func(n int) postgres.Slots {
		left -= n
		return make(postgres.Slots, n)
	}
	brief, forAPI, forRelay := keep(max(size/12, 1)), keep(max(size/12, 1)), keep(1)
	// Each consumer has one. If that would be over half of what is left, several have the same one.
	forConsumers := make([]postgres.Slots, min(max(len(consumers), 1), (left+1)/2))
	for i := range forConsumers {
		forConsumers[i] = keep(1)
	}
	common := keep(left)

	db := postgres.New(config.DB, modules.TxHooks(config.Modules...)...)
	waiting := new(atomic.Int64)
	share := func(reserved postgres.Slots) postgres.Share {
		return postgres.Share{Reserved: reserved, Common: common, Brief: brief, Waiting: waiting}
	}
	p := pools{
		consumers: map[string]*postgres.DB{},
		api:       db.Within(share(forAPI), config.HandlerTimeout),
		handlers:  db.Within(share(forConsumers[0]), config.HandlerTimeout),
		relay:     db.Within(share(forRelay), postgres.DefaultTimeout),
		operator:  db.Within(share(forAPI), postgres.DefaultTimeout),
		chores:    db.Within(share(brief), postgres.DefaultTimeout),
	}
	for i, c := range consumers {
		p.consumers[c.Name] = db.Within(share(forConsumers[i%len(forConsumers)]), config.HandlerTimeout)
	}
	return p, nil
}

// relayRounds is how many topics the relay sends at once. A pool that states no limit may have one all the same, as a pgxpool
// has. The rounds must not be able to take all of it, since each may need a second connection.
func relayRounds(config Config) int {
	most := 4
	if config.DB.Stats().MaxOpenConnections == 0 {
		most = postgres.FewestUnstated - 1
	}
	return min(max(config.Connections/6, 1), most)
}

// checkPoolSize refuses a pool in which the service's jobs could wait for each other for ever.
func checkPoolSize(config Config, needed int) error {
	if config.Connections < needed {
		return fmt.Errorf("DATABASE_POOL must be at least %d, like %d: it counts all of a replica's connections. "+
			"In a program of your own, it is the pool's limit or Config.Connections", needed, max(28, 2*needed))
	}
	if config.DB == nil {
		return nil
	}
	if limit := config.DB.Stats().MaxOpenConnections; limit > 0 && limit < config.Connections {
		return fmt.Errorf("the pool opens at most %d connections, and Config.Connections is %d; lower that, or raise the pool's limit",
			limit, config.Connections)
	}
	return nil
}
