package service

import (
	"database/sql"
	"fmt"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// pools are the shares of the replica's connections, one for each job, so that none starves another.
type pools struct {
	budget *postgres.Budget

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

func openPools(settings Settings, modules []handlers.Module, consumers []handlers.Consumer) (pools, error) {
	size, timeout := settings.DatabasePool, settings.HandlerTimeout
	budget, err := postgres.NewBudget(settings.DatabaseURL,
		postgres.Options{Size: size, Timeout: timeout, Pooler: settings.DatabasePooler, Primary: true})
	if err != nil {
		return pools{}, fmt.Errorf("DATABASE_URL: %w", err)
	}
	p := pools{
		budget:     budget,
		consumers:  map[string]*sql.DB{},
		background: map[string]*sql.DB{},
		api:        budget.Open(postgres.Share{Timeout: timeout}),
		handlers:   budget.Open(postgres.Share{Timeout: timeout}),
		relay:      budget.Open(postgres.Share{Most: 2 + min(max(size/6, 1), 4)}),
		broker:     budget.Open(postgres.Share{}),
		operator:   budget.Open(postgres.Share{Most: 2}),
		waking:     budget.Open(postgres.Share{Most: 2}),
		chores:     budget.Open(postgres.Share{Most: 3}),
	}
	for _, c := range consumers {
		p.consumers[c.Name] = budget.Open(postgres.Share{Consumer: true, Timeout: timeout})
	}
	for _, m := range modules {
		if m.Background != nil {
			p.background[m.Name] = budget.Open(postgres.Share{Most: backgroundConnections, Timeout: timeout})
		}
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

func isSQL(brokerURL string) bool {
	u, _ := backend.ParseURL(brokerURL)
	return u.Scheme == "sql"
}

func (p pools) close() {
	if p.budget != nil {
		p.budget.Close()
	}
}
