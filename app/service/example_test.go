package service_test

import (
	"context"
	"database/sql"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/console"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

// This file has the code of docs/embedding.md.

func embed(ctx context.Context, db *sql.DB, brokerURL string, mux *http.ServeMux, billing handlers.Module) (*service.Service, error) {
	svc, err := service.New(service.Config{
		Name:      "billing",
		Modules:   []handlers.Module{billing, console.Module()},
		DB:        db,
		BrokerURL: brokerURL,
		Log:       slog.Default(),
		Metrics:   prometheus.NewRegistry(),
	})
	if err != nil {
		return nil, err
	}
	mux.Handle("/billing/", http.StripPrefix("/billing", svc.Handler()))
	return svc, svc.Migrate(ctx)
}

func placeOrder(ctx context.Context, db *sql.DB, svc *service.Service, id string) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := tx.ExecContext(ctx, `INSERT INTO orders VALUES ($1)`, id); err != nil {
		return err
	}
	if err := svc.Emit(ctx, tx, "billing.orders", id, OrderPlaced{OrderID: id}); err != nil {
		return err
	}
	return tx.Commit()
}

func operate(svc *service.Service, mux *http.ServeMux, token string) (*operator.Operator, error) {
	op := operator.New(svc)
	pages, err := console.New(op, console.Config{Path: "/ops/", Token: token})
	if err != nil {
		return nil, err
	}
	mux.Handle("/ops/", pages)
	return op, nil
}

func TestAServiceRunsInsideItsOwnersProgram(t *testing.T) {
	t.Parallel()
	ctx, db, mux := t.Context(), ownersPool(t), http.NewServeMux()
	testenv.Exec(t, db, `CREATE TABLE orders (id text)`)
	svc, err := embed(ctx, db, testenv.URL(t, "kafka"), mux, charges("billing"))
	require.NoError(t, err)
	op, err := operate(svc, mux, "secret")
	require.NoError(t, err)
	run(t, svc)

	require.NoError(t, placeOrder(ctx, db, svc, "1"))
	require.Equal(t, http.StatusCreated, post(mux, "/billing/orders", "2"))
	testenv.AwaitValue(t, db, 2, `SELECT count(*) FROM billing`)

	_, err = op.Pause(ctx, "billing.charge")
	require.NoError(t, err)
	request, answer := httptest.NewRequestWithContext(ctx, http.MethodGet, "/ops/", nil), httptest.NewRecorder()
	request.Header.Set("Authorization", "Bearer secret")
	mux.ServeHTTP(answer, request)
	assert.Contains(t, answer.Body.String(), "/ops/consumers/billing.charge/resume")
}
