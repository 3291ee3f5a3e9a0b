package pubsub

import (
	"context"
	"errors"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// packages says which import makes a scheme known. It serves only the error for one that is missing.
var packages = map[string]string{"kafka": "kafka", "kafkas": "kafka", "amqp": "rabbitmq", "amqps": "rabbitmq", "sql": "sqlbroker"}

func driverFor(scheme string) (backend.Driver, error) {
	if driver, ok := backend.Drivers()[scheme]; ok {
		return driver, nil
	}
	if path, ok := packages[scheme]; ok {
		return backend.Driver{}, backend.NotLinked(scheme+"://", path)
	}
	return backend.Driver{}, errors.New("the scheme is unknown")
}

// DriverOf tells what a URL's broker needs before it is opened. It returns the zero Driver for a URL that [Open] refuses.
func DriverOf(url string) backend.Driver {
	u, _ := backend.ParseURL(url)
	return backend.Drivers()[u.Scheme]
}

// Schemas returns the tables of the linked brokers that keep messages in the database.
// It does not go by a URL, since migrations may be applied without one.
func Schemas() (schemas []postgres.Schema) {
	for _, driver := range backend.Drivers() {
		if driver.Storage != nil {
			schemas = append(schemas, driver.Storage.Schema)
		}
	}
	return schemas
}

// Prune deletes from those tables what has been consumed, and is older than retention. That goes on after a swap to another broker.
func Prune(ctx context.Context, db *postgres.DB, retention time.Duration) (err error) {
	for _, driver := range backend.Drivers() {
		if driver.Storage != nil {
			err = errors.Join(err, driver.Storage.Prune(ctx, db, retention))
		}
	}
	return err
}
