package app_test

import (
	"cmp"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

// The tutorial's files are laid over the tree, and its own test is run.
func TestTheTutorial(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	dir, overlay, edited := t.TempDir(), map[string]string{}, map[string]string{}
	blocks := regexp.MustCompile("(?s)`(handlers/[\\w/.]+)`:\n\n```\\w+\n(.*?)```").FindAllStringSubmatch(read(t, "docs/tutorial.md"), -1)
	require.Len(t, blocks, 5)
	for _, block := range blocks {
		path, code := block[1], block[2]
		for start, list := range map[string]string{"handlers.Plain": "[]handlers.Consumer{\n", "handlers.Emits": "[]handlers.Emission{\n"} {
			if strings.HasPrefix(block[2], start) { // It is a line for that list, unless a reader has added it.
				code = strings.Replace(strings.Replace(cmp.Or(edited[path], read(t, path)), code, "", 1), list, list+code, 1)
			}
		}
		edited[path] = code
		overlay[path] = filepath.Join(dir, filepath.Base(path))
		require.NoError(t, os.WriteFile(overlay[path], []byte(code), 0o600))
	}
	description, err := json.Marshal(map[string]map[string]string{"Replace": overlay})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "overlay.json"), description, 0o600))

	cmd := exec.CommandContext(t.Context(), "go", "test", "-v", "-overlay", filepath.Join(dir, "overlay.json"), "-run", "Voucher", "./handlers/payments")
	cmd.Dir, cmd.Env = "..", append(os.Environ(), "TEST_DATABASE_URL="+testenv.URL(t, "postgres"))
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "--- PASS: TestAVoucherIsRedeemedOnce")
}
