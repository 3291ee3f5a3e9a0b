package kafka

import (
	"errors"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	fetchBytes   = 4 << 20 // from one broker, as they are on the wire
	decodedBytes = 8 << 20 // from all brokers, once decompressed
)

var (
	// ErrOverBudget is no failure of a fetch.
	ErrOverBudget = errors.New("enough is decompressed for now")
	decompressor  = kgo.DefaultDecompressor()
)

// DecodeBudget stops decompressing a fetch once it has produced decodedBytes. Kafka's own
// limits count compressed bytes, and a megabyte of zstd can hold gigabytes. The client
// keeps the batches that were decoded, and fetches the others again.
type DecodeBudget struct{ spent atomic.Int64 }

// Decompress is called by the client for each batch.
func (b *DecodeBudget) Decompress(batch []byte, codec kgo.CompressionCodecType) ([]byte, error) {
	if b.spent.Load() >= decodedBytes {
		return nil, ErrOverBudget
	}
	decoded, err := decompressor.Decompress(batch, codec)
	b.spent.Add(int64(len(decoded)))
	return decoded, err
}

// Renew grants a new budget once the last is spent, and the window has taken most of it.
func (b *DecodeBudget) Renew(buffered int64) {
	if b.spent.Load() >= decodedBytes && buffered < decodedBytes/2 {
		b.spent.Store(0)
	}
}
