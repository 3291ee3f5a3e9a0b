// Package scripts_test runs the scripts, and the services that they make, as their owners would.
package scripts_test

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// folder is a terminal in some folder.
type folder struct {
	t    *testing.T
	path string
	env  []string
}

// newFolder holds only a link to this repository, named millrace. Git there has a user and no other settings.
func newFolder(t *testing.T) folder {
	testenv.Slow(t)
	t.Parallel()
	root, err := filepath.Abs("..")
	require.NoError(t, err)
	f := folder{t: t, path: t.TempDir()}
	require.NoError(t, os.Symlink(root, filepath.Join(f.path, "millrace")))
	f.write("gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
	return f.with("GIT_CONFIG_GLOBAL="+filepath.Join(f.path, "gitconfig"), "TEST_DATABASE_URL="+testenv.URL(t, "postgres"),
		"DATABASE_URL=", "BROKER_URL=", "HTTP_ADDR=", "ADMIN_ADDR=", "PREVIOUS_BROKER_URL=", "SERVICE_NAME=", "TOPIC_PREFIX=")
}

func (f folder) in(name string) folder { return folder{f.t, filepath.Join(f.path, name), f.env} }

func (f folder) with(env ...string) folder { return folder{f.t, f.path, slices.Concat(f.env, env)} }

func (f folder) command(script string) *exec.Cmd {
	cmd := exec.CommandContext(f.t.Context(), "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Env = f.path, slices.Concat(os.Environ(), f.env)
	return cmd
}

// run returns all that a script prints that must succeed.
func (f folder) run(script string) string {
	f.t.Helper()
	output, err := f.command(script).CombinedOutput()
	require.NoError(f.t, err, "%s\n%s", script, output)
	return string(output)
}

// fail returns all that a script prints that must fail.
func (f folder) fail(script string) string {
	f.t.Helper()
	output, err := f.command(script).CombinedOutput()
	require.Error(f.t, err, "%s\n%s", script, output)
	return string(output)
}

// await runs a script until its output matches.
func (f folder) await(script, pattern string) {
	f.t.Helper()
	testenv.Await(f.t, func() error {
		if output, _ := f.command(script).CombinedOutput(); !regexp.MustCompile(pattern).Match(output) {
			return errors.New(script + " printed " + string(output))
		}
		return nil
	})
}

func (f folder) read(name string) string {
	f.t.Helper()
	text, err := os.ReadFile(filepath.Join(f.path, name))
	require.NoError(f.t, err)
	return string(text)
}

func (f folder) write(name, text string) {
	f.t.Helper()
	require.NoError(f.t, os.WriteFile(filepath.Join(f.path, name), []byte(text), 0o600))
}

// edit replaces a text that the file must have.
func (f folder) edit(name, old, replacement string) {
	f.t.Helper()
	require.Contains(f.t, f.read(name), old)
	f.write(name, strings.ReplaceAll(f.read(name), old, replacement))
}

type server struct {
	api, admin string
	log        string // a file with all that it prints
	kill       func()
}

// start runs a command that serves, and waits until it listens.
func (f folder) start(command string) server {
	f.t.Helper()
	api, admin, log := embedded.FreeAddr(), embedded.FreeAddr(), filepath.Join(f.t.TempDir(), "log")
	cmd := f.with("HTTP_ADDR="+api, "ADMIN_ADDR="+admin, "LOG="+log).command("exec " + command + ` >"$LOG" 2>&1`)
	require.NoError(f.t, cmd.Start())
	kill := sync.OnceFunc(func() {
		_ = cmd.Process.Kill() // It may have ended.
		_ = cmd.Wait()
	})
	f.t.Cleanup(func() {
		if kill(); f.t.Failed() {
			output, _ := os.ReadFile(log)
			f.t.Logf("%s:\n%s", command, output)
		}
	})
	testenv.Await(f.t, func() error {
		response, err := http.Get("http://" + api + "/healthz")
		if err != nil {
			return err
		}
		return response.Body.Close()
	})
	return server{"http://" + api, "http://" + admin, log, kill}
}

// blocks returns the code blocks of a numbered list, without its indentation.
func blocks(page string) (code []string) {
	for _, block := range regexp.MustCompile("(?s)\n   ```\\w+(\n.*?\n)   ```").FindAllStringSubmatch(page, -1) {
		code = append(code, strings.ReplaceAll(block[1], "\n   ", "\n")[1:])
	}
	return code
}
