package app_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// layers lists the packages from the top down. A name stands for the packages under it too.
var layers = []string{
	"internal/demo app handlers/handlertest",
	"internal/process",
	"app/console app/history app/erase app/check app/citus app/crashwatch app/adopt",
	"app/operator",
	"app/internal/operate",
	"internal/drivers app/pgxdb",
	"app/service",
	"internal/consume internal/api internal/modules internal/settings",
	"internal/store/ledger app/contract",
	"handlers",
	"internal/job",
	"internal/emit",
	"internal/failure",
	"internal/store",
	"pubsub",
	"app/internal/input",
	"idempotency internal/postgres internal/connect app/pqdb",
}

// layerOf goes by the longest name that fits. The packages that no layer names are tools, which import nothing above the last.
func layerOf(path string) int {
	layer, longest := len(layers)-1, 0
	for i, names := range layers {
		for name := range strings.FieldsSeq(names) {
			if strings.HasPrefix(path+"/", name+"/") && len(name) > longest {
				layer, longest = i, len(name)
			}
		}
	}
	return layer
}

func TestNoImportRunsBackUpALayer(t *testing.T) {
	t.Parallel()
	const module = "example.com/millrace/"
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{.ImportPath}} {{join .Imports \" \"}}",
		".", module+"handlers/handlertest").Output()
	require.NoError(t, err)
	require.Contains(t, string(listing), module+"idempotency ")
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		importer, own := strings.CutPrefix(paths[0], module)
		forTests := slices.Contains([]string{"internal/embedded", "internal/testenv"}, importer)
		for _, path := range paths[1:] {
			if imported, ok := strings.CutPrefix(path, module); ok && own && !forTests {
				assert.LessOrEqual(t, layerOf(importer), layerOf(imported), "%s imports %s", importer, imported)
				assert.NotEqual(t, "idempotency", importer, "it must import nothing of the project")
			}
		}
	}
}
