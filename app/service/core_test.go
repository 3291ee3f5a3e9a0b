package service_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "example.com/millrace/"

// linked prints a template for each package that a program would link for these.
func linked(t *testing.T, template string, packages ...string) []string {
	listing, err := exec.CommandContext(t.Context(), "go", append([]string{"list", "-deps", "-f", template}, packages...)...).Output()
	require.NoError(t, err)
	return slices.Compact(slices.Sorted(strings.FieldsSeq(string(listing))))
}

const ours = "{{if and .Module .Module.Main}}"

func TestTheCoreImportsNoExtra(t *testing.T) {
	t.Parallel()
	var core []string
	for _, path := range linked(t, ours+"{{.ImportPath}}{{end}}", ".") {
		core = append(core, strings.TrimPrefix(path, module))
	}
	assert.Equal(t, strings.Fields(`
		app/service handlers idempotency
		internal/api internal/consume internal/consume/scheduler internal/contain internal/emit internal/failure internal/fingerprint
		internal/job internal/jsonfield internal/modules internal/pause internal/postgres internal/printable
		internal/store internal/store/calls internal/store/deadletter internal/store/due internal/store/ledger internal/store/rates
		internal/store/readmodel internal/store/ticks internal/store/ticks/cron internal/store/timers internal/store/waiting
		pubsub pubsub/backend pubsub/event pubsub/format pubsub/internal/wire pubsub/outbox`),
		core, "Every service links these. Plug anything else in through handlers.Module, or let it register itself.")
}

func TestTheCoreTakesNothingOfTheProcess(t *testing.T) {
	t.Parallel()
	imports := linked(t, ours+`{{join .Imports " "}}{{end}}`, ".", module+"pubsub/kafka")
	require.Contains(t, imports, "database/sql")
	for _, path := range []string{"flag", "os/signal", "net/http/pprof", "expvar", "testing"} {
		assert.NotContains(t, imports, path)
	}
	assert.NotContains(t, linked(t, ours+`{{join .Imports " "}}{{end}}`, module+"app"), "unsafe")
}

func TestAKafkaConsumerLinksFewModules(t *testing.T) {
	t.Parallel()
	modules := linked(t, "{{if and .Module (not .Module.Main)}}{{.Module.Path}}{{end}}", ".", module+"pubsub/kafka")
	require.Contains(t, modules, "github.com/twmb/franz-go")
	assert.LessOrEqual(t, len(modules), 35, modules)
	assert.NotRegexp(t, `grpc|sarama|avro|kong|amqp|pgx|protocompile|otlp`, strings.Join(modules, " "))
}
