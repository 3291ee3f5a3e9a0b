package testenv

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
)

// Unpack writes an earlier commit of this repository into a new folder. It needs git's history.
func Unpack(t testing.TB, commit, dir string) {
	t.Helper()
	root, err := exec.Command("git", "rev-parse", "--show-toplevel").Output()
	var archive []byte
	if err == nil {
		archive, err = exec.Command("git", "-C", string(bytes.TrimSpace(root)), "archive", commit).Output()
	}
	if err != nil {
		Need(t, fmt.Errorf("the commit %s is %w: %w", commit, embedded.ErrNotInstalled, err))
	}
	require.NoError(t, os.MkdirAll(dir, 0o700))
	unpack := exec.Command("tar", "-xf", "-", "-C", dir)
	unpack.Stdin = bytes.NewReader(archive)
	require.NoError(t, unpack.Run())
}

// releasedFolders lists the packages that had migrations of their own, in the order in which
// a release applied them, each with the names that the folder above its migrations has had.
var releasedFolders = []struct{ name, folders string }{
	{"idempotency", "idempotency"},
	{"outbox", "pubsub/outbox"},
	{"deadletter", "pubsub/deadletter internal/store/deadletter"},
	{"broker", "pubsub/sqlbroker"},
	{"waiting", "internal/waiting internal/store/waiting"},
	{"ticks", "internal/store/ticks"},
	{"calls", "internal/store/calls"},
	{"rates", "internal/store/rates"},
	{"readmodel", "internal/store/readmodel"},
	{"engine", "internal/engine internal/crashwatch"},
	{"ledger", "internal/ledger"},
	{"erase", "internal/erase"},
	{"admin", "app/admin internal/admin"},
	{"backend", "pubsub/backend"},
}

// ReleasedSchemas returns the migrations of a commit whose tables had no prefix. The first are those of the middleware.
func ReleasedSchemas(t testing.TB, commit string) (schemas []postgres.Schema) {
	t.Helper()
	source := t.TempDir()
	Unpack(t, commit, source)
	for _, p := range releasedFolders {
		for folder := range strings.FieldsSeq(p.folders) {
			if _, err := os.Stat(filepath.Join(source, folder, "migrations")); err == nil {
				schemas = append(schemas, postgres.Schema{Name: p.name, Files: os.DirFS(filepath.Join(source, folder))})
			}
		}
	}
	return schemas
}
