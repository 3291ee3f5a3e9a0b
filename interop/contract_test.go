package interop

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/orders"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/handlers/shipping"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/settings"
	"example.com/millrace/internal/testenv"
)

// Varied has a field of each kind.
type Varied struct {
	handlers.NoBody
	At       *time.Time
	Bytes    []byte
	Any      any
	Small    uint8
	Ratio    float32
	Count    int8 `json:"count,string"`
	ByYear   map[int]netip.Addr
	ByName   map[string][]float64
	Children []Varied `json:"children,omitempty"`
}

func (Varied) EventType() string { return "Shop.Events:Varied/1" }

// services returns the sample, and a service with unusual names and types.
func services(t *testing.T) map[string]contract.Service {
	t.Setenv("CARRIER_URL", "http://127.0.0.1:1")
	sample, err := settings.FromEnvironment([]handlers.Module{orders.Module(), payments.Module("http://127.0.0.1:1"), shipping.Module()})
	require.NoError(t, err)
	reply := func(context.Context, *handlers.Tx, *http.Request, Varied) (r handlers.Reply[Varied], _ error) {
		return r, nil
	}
	unusual := handlers.Module{
		Name:   "unusual",
		Emits:  []handlers.Emission{handlers.Emits[Varied]("Shop.Events:All é")},
		Routes: []handlers.Route{handlers.Handle("PUT", "/files/{path...}", reply), handlers.Handle("PURGE", "shop.test/{$}", reply)},
	}
	return map[string]contract.Service{
		"sample":  {Name: "shop", Modules: sample},
		"unusual": {Name: "unusual", Modules: []handlers.Module{unusual}},
	}
}

// ofTheStarter returns a document that a new service commits. That service's own test keeps it up to date.
func ofTheStarter(t *testing.T, name string) []byte {
	text, err := os.ReadFile("../scripts/_new/bare/" + name)
	require.NoError(t, err)
	return text
}

func TestAsyncAPIsParserAcceptsTheContracts(t *testing.T) {
	packages := installParser(t)
	parse := func(document []byte) (string, error) {
		node := exec.CommandContext(t.Context(), "node", "asyncapi/parse.cjs")
		node.Env = append(os.Environ(), "NODE_PATH="+packages)
		node.Stdin = bytes.NewReader(document)
		output, err := node.CombinedOutput()
		return string(output), err
	}
	all := services(t)
	accepts := func(s contract.Service, event string) {
		document, err := s.AsyncAPI()
		require.NoError(t, err)
		found, err := parse(document)
		require.NoError(t, err, found)
		assert.Contains(t, found, event)
	}
	accepts(all["sample"], "receive orders OrderPlaced")
	accepts(all["unusual"], "send Shop.Events:All é Shop.Events:Varied/1")
	starter := ofTheStarter(t, "asyncapi.json")
	found, err := parse(starter)
	require.NoError(t, err, found)
	assert.Contains(t, found, "send notes NoteKept")
	_, err = parse(bytes.Replace(starter, []byte(`"receive"`), []byte(`"take"`), 1))
	require.Error(t, err, "the parser accepts anything")

	for _, formats := range [][4]string{{"flat", "cloudevents", "cloudevents-binary", "masstransit"}, {"watermill", "watermill-protobuf", "confluent", "debezium"}} {
		s := all["sample"]
		s.Formats = map[string]string{"checkouts": formats[3], "orders": formats[0], "payments": formats[1], "shipments": formats[2]}
		accepts(s, "send payments PaymentDeclined")
	}
}

// installParser returns the folder of Node's packages. It is kept in the user's cache.
func installParser(t *testing.T) string {
	testenv.Slow(t)
	if _, err := exec.LookPath("npm"); err != nil {
		testenv.Need(t, fmt.Errorf("npm is %w (apt install npm, or brew install node)", embedded.ErrNotInstalled))
	}
	cache, err := os.UserCacheDir()
	require.NoError(t, err)
	folder := filepath.Join(cache, "millrace-asyncapi")
	output, err := exec.CommandContext(t.Context(), "npm", "install", "--prefix", folder,
		"--ignore-scripts", "--no-audit", "--no-fund", "@asyncapi/parser@3.6.3").CombinedOutput()
	require.NoError(t, err, "%s", output)
	return filepath.Join(folder, "node_modules")
}

func TestAnOpenAPIValidatorAcceptsTheContracts(t *testing.T) {
	validate := func(text []byte) error {
		document, err := openapi3.NewLoader().LoadFromData(text)
		if err != nil {
			return err
		}
		require.Positive(t, document.Paths.Len())
		return document.Validate(t.Context())
	}
	require.NoError(t, validate(ofTheStarter(t, "openapi.json")))
	for name, s := range services(t) {
		text, err := s.OpenAPI()
		require.NoError(t, err)
		require.NoError(t, validate(text), name)
		if name == "sample" {
			assert.Error(t, validate(bytes.ReplaceAll(text, []byte(`"name": "id"`), []byte(`"name": "other"`))), "the validator accepts anything")
		}
	}
}
