package service

import (
	"database/sql"
	"fmt"

	"example.com/millrace/handlers"
)

// pools are the shares of the replica's connections, one for each job.
type pools struct {
	consumers  map[string]*sql.DB // by name
	background map[string]*sql.DB // by module
	api        *sql.DB
	handlers   *sql.DB // for what is done in handlers' tables outside any consumer
	relay      *sql.DB
	broker     *sql.DB // for sql://, and what is remembered of other brokers
	operator   *sql.DB // for status, the console and the metrics' gauges
	waking     *sql.DB // for timers, schedules and the turns at waiting keys
	chores     *sql.DB // for pruning, /readyz and the replica's own reports
}

const (
	// A round of the relay holds one connection while it needs another, and sql:// holds one for its turns.
	fewestConnections = 4
	// Background work may hold its connections for good.
	backgroundConnections = 2
)

func sharePool(config Config, _ []handlers.Consumer) (pools, error) {
	if err := checkPoolSize(config.Connections, config.Modules); err != nil {
		return pools{}, err
	}
	db := config.DB
	p := pools{background: map[string]*sql.DB{}, api: db, handlers: db, relay: db, broker: db, operator: db, waking: db, chores: db}
	for _, m := range config.Modules {
		p.background[m.Name] = db
	}
	return p, nil
}

// checkPoolSize refuses a budget in which the service's jobs could wait for each other for ever.
func checkPoolSize(size int, modules []handlers.Module) error {
	needed := fewestConnections
	for _, m := range modules {
		if m.Background != nil {
			needed += backgroundConnections
		}
	}
	if size < needed {
		return fmt.Errorf("DATABASE_POOL must be at least %d, like %d: it counts all of a replica's connections", needed, max(28, 2*needed))
	}
	return nil
}
