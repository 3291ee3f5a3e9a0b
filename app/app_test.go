package app_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
)

// TestMain lets the test binary stand in for a service: the sample, unless a test asks for other modules.
func TestMain(m *testing.M) {
	switch {
	case os.Getenv("TEST_AS_IMPORTER") != "":
		app.Run(app.Config{Modules: []handlers.Module{handlers.WithSettings("greetings", greetings)}})
	case programs[os.Getenv("TEST_MODULE")] != nil:
		app.Run(app.Config{Modules: []handlers.Module{programs[os.Getenv("TEST_MODULE")]()}})
	case os.Getenv("TEST_AS_MAIN") != "":
		importSampleProto()
		app.Run(sample())
	default:
		m.Run()
	}
}

// programs are modules that a test can run alone, by naming one in TEST_MODULE.
var programs = map[string]func() handlers.Module{"ledger": ledgerModule}

const asImporter = "TEST_AS_IMPORTER=1"

type greetingSettings struct {
	Greeting string `env:"TEST_GREETING" default:"hello" help:"What to answer."`
}

func greetings(s greetingSettings) (handlers.Module, error) {
	if s.Greeting == "rude" {
		return handlers.Module{}, errors.New("TEST_GREETING must be polite")
	}
	greet := func(context.Context, handlers.SQL, *http.Request) (string, error) { return s.Greeting, nil }
	return handlers.Module{Routes: []handlers.Route{handlers.Get("/greeting", greet)}}, nil
}

// shell runs the program with some settings, and none from the test's own environment.
type shell struct {
	t   testing.TB
	env []string
}

// newShell has a schema, topics and groups of its own.
func newShell(t testing.TB, brokerURL string) (shell, *sql.DB) { return newShellFor(t, brokerURL) }

// newShellFor lets another program make the tables, if they are to be spread over Citus. env names it.
func newShellFor(t testing.TB, brokerURL string, env ...string) (shell, *sql.DB) {
	url, db := testenv.Database(t)
	name := testenv.Name()
	s := shell{t, []string{"DATABASE_URL=" + url, "BROKER_URL=" + brokerURL, "SERVICE_NAME=" + name, "TOPIC_PREFIX=" + name + "."}}
	if testenv.HasCitus(t, db) {
		s.with(env...).run("", "distribute")
	}
	return s, db
}

func (s shell) with(env ...string) shell { return shell{s.t, slices.Concat(s.env, env)} }

func (s shell) command(args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(s.t, err)
	for _, variable := range s.env {
		if program, ok := strings.CutPrefix(variable, "TEST_PROGRAM="); ok { // It stands in for this build.
			self = program
		}
	}
	ctx, cancel := context.WithTimeout(s.t.Context(), 5*testenv.Patience)
	s.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Env = append([]string{
		"TEST_AS_MAIN=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0", "PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME"),
		"KAFKA_HOME=" + os.Getenv("KAFKA_HOME"), "TEST_DRIVER=" + os.Getenv("TEST_DRIVER"),
	}, s.env...)
	return cmd
}

// run returns the output of a command that must succeed.
func (s shell) run(input string, args ...string) string {
	s.t.Helper()
	cmd, stderr := s.command(args...), &bytes.Buffer{}
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), stderr
	output, err := cmd.Output()
	require.NoError(s.t, err, "%s%s", output, stderr)
	return string(output)
}

// fail returns all that a command prints that must fail.
func (s shell) fail(input string, args ...string) string {
	s.t.Helper()
	cmd := s.command(args...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	require.EqualError(s.t, err, "exit status 1", "%s", output)
	return string(output)
}

type server struct {
	url     string
	stop    func(os.Signal) (output string, err error)
	process *os.Process
}

func (s shell) serve() server { return s.start("/readyz", "serve") }

// start runs a command that serves, on an address that it takes from HTTP_ADDR
// or in place of ADDR, and waits until path answers.
func (s shell) start(path string, args ...string) server {
	s.t.Helper()
	addr, output := embedded.FreeAddr(), &bytes.Buffer{}
	if i := slices.Index(args, "ADDR"); i >= 0 {
		args[i] = addr
	}
	cmd := s.with("HTTP_ADDR="+addr, "ADMIN_ADDR=127.0.0.1:0").command(args...)
	cmd.Stdout, cmd.Stderr = output, output
	require.NoError(s.t, cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	stop := func(signal os.Signal) (string, error) {
		_ = cmd.Process.Signal(signal) // it may have ended
		err := wait()
		return output.String(), err
	}
	s.t.Cleanup(func() {
		if log, _ := stop(os.Kill); s.t.Failed() {
			s.t.Log(log)
		}
	})
	testenv.Await(s.t, func() error {
		response, err := http.Get("http://" + addr + path)
		if err == nil && response.Body.Close() == nil && response.StatusCode != http.StatusOK {
			err = fmt.Errorf("%s: %s", path, response.Status)
		}
		return err
	})
	return server{"http://" + addr, stop, cmd.Process}
}

func TestAWrongSettingGetsOneLineWithARightValue(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, _ := newShell(t, "sql://")
	s = s.with(asImporter)
	for setting, example := range map[string]string{
		"DATABASE_URL=": "postgres://", "DATABASE_URL=mysql://u:hunter2@h": "postgres://", "BROKER_URL=": "kafka://", "BROKER_URL=u:hunter2@h": "kafka://",
		"PREVIOUS_BROKER_URL=kafka://": "kafka://", "RETENTION=14d": "336h", "MAX_ATTEMPTS=0": "like 5", "HANDLER_TIMEOUT=30": "30s",
		"DRAIN_TIMEOUT=0s":        "like 20s",
		"SERVICE_NAME=my service": "like billing", "TOPIC_PREFIX=a/": "like staging-", "CONSUMERS=nobody": "choose from", "LOG_LEVEL=loud": "info",
		"HTTP_ADDR=8080": "127.0.0.1:8080", "HTTP_ADDR=:8080": "API_TOKEN", "ADMIN_ADDR=0.0.0.0:8081": "ADMIN_TOKEN", "DATABASE_POOLER=maybe": "true",
	} {
		name, _, _ := strings.Cut(setting, "=")
		output := s.with("HTTP_ADDR=127.0.0.1:0", setting).fail("", "serve")
		assert.Regexp(t, `^millrace: `+name+`.*`+regexp.QuoteMeta(example)+`.*\n$`, output)
		assert.NotContains(t, output, "hunter2")
	}
}

func TestCheckSaysWhatToTry(t *testing.T) {
	t.Parallel()
	s, _ := newShell(t, testenv.URL(t, "kafka"))
	s = s.with(asImporter)
	assert.Regexp(t, `(?s)^ok +DATABASE_URL.*\nok +BROKER_URL`, s.run("", "check"))

	wrongUser := regexp.MustCompile(`//[^@/]*@`).ReplaceAllString(s.env[0], "//nobody:hunter2@")
	output := s.with(wrongUser, "BROKER_URL=amqp://u:hunter2@"+embedded.FreeAddr()).fail("", "check")
	assert.Regexp(t, `DATABASE_URL.*check the user.*\n.*BROKER_URL.*that the broker is running`, output)
	assert.NotContains(t, output+s.with(wrongUser, "HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0").fail("", "serve"), "hunter2")
}

func TestDevServesAndLeavesNothing(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, leftovers := inTempDir(t)
	output, err := s.with(asImporter).start("/readyz", "dev").stop(syscall.SIGTERM)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)DATABASE_URL='postgres://.*BROKER_URL='kafka://.*the API at http://`, output)
	assert.Empty(t, leftovers())
}

// inTempDir returns a shell with an empty TMPDIR that PostgreSQL's user can enter.
func inTempDir(t *testing.T) (s shell, entries func() []os.DirEntry) {
	dir, err := os.MkdirTemp("", "test-")
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o755))
	return shell{t, []string{"TMPDIR=" + dir}}, func() []os.DirEntry {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		return entries
	}
}

func TestAModulesSettingsAreFlagsAndVariables(t *testing.T) {
	t.Parallel()
	s, _ := newShell(t, "sql://")
	s = s.with(asImporter)
	help := s.run("", "--help")
	assert.Contains(t, help, "$TEST_GREETING")
	assert.NotContains(t, help, "demo")
	assert.Contains(t, s.with("TEST_GREETING=rude").fail("", "migrate"), "module greetings: TEST_GREETING must be polite")

	response, err := http.Get(s.with("TEST_GREETING=hi").start("/readyz", "serve", "--greeting", "ahoy").url + "/greeting")
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	assert.JSONEq(t, `"ahoy"`, string(body))
}

func TestDevKeepsItsDataPortsAndPasswords(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, broker := range testenv.Long([]string{"kafka"}, []string{"kafka", "apache-kafka", "rabbitmq"}) {
		t.Run(broker, func(t *testing.T) {
			dev := []string{"dev", "--broker", broker, "--data", filepath.Join(t.TempDir(), "new", "data")}
			testenv.URL(t, broker) // This skips the test if the broker is not installed.
			s := shell{t, []string{asImporter}}
			exports := regexp.MustCompile(`(\w+_URL)='(.*)'`)
			output, err := s.start("/readyz", dev...).stop(syscall.SIGTERM)
			require.NoError(t, err)
			urls := exports.FindAllStringSubmatch(output, -1)
			require.Len(t, urls, 2)

			second := s.start("/readyz", dev...)
			assert.Contains(t, s.fail("", dev...), "in use")
			testenv.Exec(t, testenv.Open(t, urls[0][2]), `CREATE TABLE kept AS SELECT 7 AS n`)
			client, err := pubsub.Open(pubsub.Config{URL: urls[1][2]})
			require.NoError(t, err)
			defer client.Close()
			require.NoError(t, errors.Join(client.Declare(t.Context(), "t", "g"), client.Publish("t", message.NewMessage("1", nil))))
			_, err = second.stop(syscall.SIGTERM)
			require.NoError(t, err)

			defer s.start("/readyz", dev...).stop(syscall.SIGTERM) //nolint:errcheck // The test is over.
			assert.Equal(t, 7, testenv.Value[int](t, testenv.Open(t, urls[0][2]), `TABLE kept`))
			testenv.Await(t, func() error {
				if backlog, err := client.Backlog(t.Context(), "t", "g"); err != nil || backlog != 1 {
					return errors.Join(err, fmt.Errorf("the backlog is %d", backlog))
				}
				return nil
			})
		})
	}
}
