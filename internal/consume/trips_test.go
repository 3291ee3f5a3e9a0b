package consume_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

type Dated struct{}

func (Dated) Validate() error { return nil }

func TestTheCoreAddsFourRoundTripsToAHandlersOwn(t *testing.T) {
	t.Parallel()
	url, _ := testenv.Database(t, modules.Schemas()...)
	proxy, err := embedded.NewProxy(url)
	require.NoError(t, err)
	defer proxy.Close()
	pool, err := pqdb.Open(proxy.URL, pqdb.Options{Size: 4})
	require.NoError(t, err)
	defer pool.Close()
	rt := &consume.Runtime{DB: postgres.New(pool), Log: slog.New(slog.DiscardHandler)}
	c := rt.Start(handlers.Plain("c", "in", func(ctx context.Context, tx *handlers.Tx, e Dated) error {
		if _, err := tx.ExecContext(ctx, `SELECT $1::int`, 1); err != nil {
			return err
		}
		return tx.Emit("out", "", e)
	}))
	defer c.Stop()

	const n = 200
	msgs := make([]*message.Message, n)
	for i := range msgs {
		msgs[i] = message.NewMessage(fmt.Sprint(i), fmt.Appendf(nil, `{"type":"Dated","occurredAt":%q}`, time.Now().Format(time.RFC3339)))
	}
	require.NoError(t, c.Run(t.Context(), msgs...))
	assert.EqualValues(t, 5, proxy.Requests()/n, "%d round trips", proxy.Requests())
}
