package process_test

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func TestAModulesBackgroundWorkAndReadiness(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var starts atomic.Int64
	var warm, stopped atomic.Bool
	f.extra.Background = func(ctx context.Context, db *sql.DB) error {
		if starts.Add(1) == 1 {
			panic("oops")
		}
		_, err := db.ExecContext(ctx, `INSERT INTO log (consumer, key) VALUES ('background', '')`)
		<-ctx.Done()
		stopped.Store(true)
		return err
	}
	f.extra.Ready = func(context.Context) error {
		if !warm.Load() {
			return errors.New("the cache is cold")
		}
		return nil
	}
	r := f.launch()
	awaitPage(t, r.api+"/readyz", "The module extra is not ready.")
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM log`)
	warm.Store(true)
	awaitPage(t, r.api+"/readyz", "200")
	r.stop()
	assert.True(t, stopped.Load())
}

func TestOnlyARouteThatSaysSoGoesWithoutTheToken(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.APIToken = "api"
	hello := func(context.Context, handlers.SQL, *http.Request) (string, error) { return "hello", nil }
	f.extra.Routes = []handlers.Route{
		handlers.Get("/private", hello),
		handlers.Get("/public", hello).With(handlers.RouteOptions{NoAPIToken: true}),
	}
	r := f.start()
	assert.Regexp(t, "^200", fetch(t, "GET", r.api+"/public"))
	assert.Regexp(t, "^401", fetch(t, "POST", r.api+"/public"))
	assert.Regexp(t, "^401", fetch(t, "GET", r.api+"/private"))
	assert.Regexp(t, "^200", fetch(t, "GET", r.api+"/private", "Authorization: Bearer api"))
}
