package idempotency_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/fingerprint"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// BenchmarkMarkerSize gives each marker a UUID, one of 10,000 ordering keys, and a UUID of its own as its correlation id.
func BenchmarkMarkerSize(b *testing.B) {
	order := struct {
		OrderID, WalletID string
		Amount            int64
	}{}
	content := fingerprint.ContentOf("OrderPlaced", order, fingerprint.Past{Names: []string{"OrderPlaced"}})
	for _, count := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			_, db := testenv.Database(b, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations})
			markers := make([]idempotency.Marker, 500)
			for range count / len(markers) {
				for i := range markers {
					markers[i] = idempotency.Marker{
						ID: watermill.NewUUID(), OccurredAt: time.Now(), Fingerprint: content.Fingerprint, Fields: content.Fields,
						Key: fmt.Sprint("wal_", rand.IntN(10_000)), CorrelationID: watermill.NewUUID(),
					}
				}
				tx, err := db.BeginTx(b.Context(), nil)
				require.NoError(b, err)
				_, err = idempotency.Claim(b.Context(), tx, "payments.charge", markers...)
				require.NoError(b, err)
				require.NoError(b, tx.Commit())
			}
			b.ReportMetric(testenv.Value[float64](b, db, `SELECT pg_total_relation_size('processed_messages')`)/float64(count), "bytes/marker")
		})
	}
}
