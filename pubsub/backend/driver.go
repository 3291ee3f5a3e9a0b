package backend

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
)

// Driver is what a broker's package registers when it is imported.
type Driver struct {
	// Open checks the URL. It does not connect.
	Open func(URL, Env) (Backend, error)

	// System is OpenTelemetry's name for the broker.
	System string

	// Storage is nil unless the broker keeps its messages in the service's database.
	Storage *Storage
}

// Storage is what a broker needs of the service's database.
type Storage struct {
	Schema postgres.Schema

	// Prune deletes the messages that have been consumed, and are older than retention.
	Prune func(ctx context.Context, db *postgres.DB, retention time.Duration) error
}

var (
	driversMu sync.Mutex
	drivers   = map[string]Driver{}
)

// Register makes URLs with these schemes use the driver.
func Register(d Driver, schemes ...string) {
	driversMu.Lock()
	defer driversMu.Unlock()
	for _, scheme := range schemes {
		drivers[scheme] = d
	}
}

// Drivers returns those that are registered, by scheme.
func Drivers() map[string]Driver {
	driversMu.Lock()
	defer driversMu.Unlock()
	return maps.Clone(drivers)
}

// ErrNoDatabase is the error of a driver that has [Storage], and is opened without a database.
var ErrNoDatabase = errors.New("this broker keeps its messages in the service's database, and needs DATABASE_URL")

// ErrNotLinked marks a setting that needs a package which the program does not import.
var ErrNotLinked = errors.New("needs a package that is not linked")

// NotLinked returns that error, for a package under pubsub.
func NotLinked(setting, path string) error {
	return fmt.Errorf(`%s %w; add: import _ "example.com/millrace/pubsub/%s"`, setting, ErrNotLinked, path)
}
