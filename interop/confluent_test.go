package interop

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bufbuild/protocompile"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
)

type avroBooked struct {
	EventID   string
	Operation struct {
		Kind        string `json:"$type"`
		Amount, Fee int64
	}
	Rate    json.Number
	Day, At time.Time
	Clock   time.Duration
	Account string
	Receipt *[]byte
}

type protobufBooked struct {
	EventID             string
	Deposit, Withdrawal *struct {
		CurrencyCode string
		Units, Nanos int64
	}
	Rate struct {
		Value            []byte
		Precision, Scale int
	}
	At     time.Time
	Counts map[string]uint64
}

type jsonBooked struct {
	EventID string  `json:"eventId"`
	Amount  int64   `json:"amount"`
	Note    *string `json:"note"`
}

func (avroBooked) Validate() error     { return nil }
func (protobufBooked) Validate() error { return nil }
func (jsonBooked) Validate() error     { return nil }

func (avroBooked) EventType() string     { return "Booked" }
func (protobufBooked) EventType() string { return "Booked" }
func (jsonBooked) EventType() string     { return "Booked" }

// forward stores each event's number for awaitEachOnce, and emits the event unchanged.
func forward[E handlers.Event]() handlers.Consumer {
	return handlers.Plain("forward", "in", func(ctx context.Context, tx *handlers.Tx, e E) error {
		id := handlers.MetaOf(ctx).ID
		_, err := tx.ExecContext(ctx, `INSERT INTO counted VALUES ($1)`, strings.TrimPrefix(id, "id"))
		return errors.Join(err, tx.Emit("out", id, e))
	})
}

func TestConfluentsSerializers(t *testing.T) {
	python := installConfluent(t)
	url := testenv.URL(t, "apache-kafka")
	for schema, consumer := range map[string]handlers.Consumer{
		"booked.avsc":  forward[avroBooked](),
		"booked.proto": forward[protobufBooked](),
		"booked.json":  forward[jsonBooked](),
	} {
		t.Run(schema, func(t *testing.T) {
			t.Parallel()
			registry := srfake.New()
			t.Cleanup(registry.Close)
			r := startWith(t, consumer, process.Settings{
				BrokerURL: url, SchemaRegistryURL: registry.URL(), TopicFormats: []string{"in=confluent", "out=confluent"},
			})
			client := exec.CommandContext(t.Context(), python, "confluent/client.py",
				"confluent/"+schema, registry.URL(), kafkaHosts(url)[0], r.in, r.out, fmt.Sprint(events))
			client.Stderr = t.Output()
			if schema == "booked.proto" {
				client.Stdin = bytes.NewReader(compile(t, schema))
				serveAsText(t, registry, schema)
			}
			require.NoError(t, client.Run())
			r.awaitEachOnce()
		})
	}
}

// installConfluent returns a Python that has Confluent's client. It is kept in the user's cache.
func installConfluent(t *testing.T) string {
	testenv.Slow(t)
	if exec.CommandContext(t.Context(), "python3", "-c", "import ensurepip").Run() != nil {
		testenv.Need(t, fmt.Errorf("python3 with venv is %w (apt install python3-venv, or brew install python)", embedded.ErrNotInstalled))
	}
	cache, err := os.UserCacheDir()
	require.NoError(t, err)
	venv := filepath.Join(cache, "millrace-interop")
	python := filepath.Join(venv, "bin", "python")
	for _, args := range [][]string{
		{"python3", "-m", "venv", venv},
		{python, "-m", "pip", "install", "--quiet", "--no-compile", "--requirement", "confluent/requirements.txt"},
	} {
		output, err := exec.CommandContext(t.Context(), args[0], args[1:]...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	return python
}

// compile stands in for protoc. Its imports only have to name what the schema uses: Python has the real ones.
func compile(t *testing.T, schema string) []byte {
	files := map[string]string{
		schema: read(t, schema),
		"confluent/meta.proto": `syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
			message Meta { string doc = 1; repeated string tags = 3; } extend google.protobuf.FieldOptions { Meta field_meta = 1088; }`,
		"confluent/type/decimal.proto": `syntax = "proto3"; package confluent.type; message Decimal {}`,
		"google/type/money.proto":      `syntax = "proto3"; package google.type; message Money {}`,
	}
	resolver := &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(files)}
	compiled, err := (&protocompile.Compiler{Resolver: protocompile.WithStandardImports(resolver)}).Compile(t.Context(), schema)
	require.NoError(t, err)
	descriptor, err := proto.Marshal(protodesc.ToFileDescriptorProto(compiled[0]))
	require.NoError(t, err)
	return descriptor
}

// serveAsText does what a real registry does: a schema that was registered compiled is served as text, unless the client asks otherwise.
func serveAsText(t *testing.T, registry *srfake.Registry, schema string) {
	text := read(t, schema)
	registry.Intercept(func(w http.ResponseWriter, r *http.Request) (handled bool) {
		subject := cmp.Or(r.URL.Query().Get("subject"), strings.TrimSuffix(strings.TrimPrefix(r.URL.Path, "/subjects/"), "/versions/latest"))
		found, ok := registry.GetSchema(subject, 1)
		if !ok || r.Method != http.MethodGet || r.URL.Query().Get("format") == "serialized" {
			return false
		}
		found.Schema = sr.Schema{Type: found.Type, References: found.References, Schema: text}
		return json.NewEncoder(w).Encode(found) == nil
	})
}

func read(t *testing.T, schema string) string {
	text, err := os.ReadFile("confluent/" + schema)
	require.NoError(t, err)
	return string(text)
}
