package scripts_test

import (
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
)

// The page's ports are the default ones, so the test needs those free.
func TestTwoServicesTalkAsTheirPageSays(t *testing.T) {
	f := newFolder(t)
	if conn, err := net.Dial("tcp", "127.0.0.1:8080"); err == nil {
		conn.Close()
		t.Skip("port 8080 is in use")
	}
	page := f.read("millrace/docs/services.md")
	var steps []string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(page, -1) {
		steps = append(steps, block[1])
	}
	require.Len(t, steps, 5)
	// The servers are announced in the user's cache folder, where other tests would find them.
	f = f.with("GOCACHE="+strings.TrimSpace(f.run("go env GOCACHE")), "XDG_CACHE_HOME="+f.in("cache").path)
	f.run(`
		mkdir clone
		(cd millrace && git ls-files -z --cached --others --exclude-standard | tar -cf - --null -T -) | tar -xf - -C clone
		rm millrace && mv clone millrace`)
	sample, billing := f.in("millrace"), f.in("billing")

	sample.launch(steps[0], "The servers are running")
	assert.Contains(t, sample.fail(steps[0]), "running already")
	sample.launch(steps[1], "the API at http://127.0.0.1:8080")
	sample.run(steps[2])
	for _, file := range regexp.MustCompile("(?s)(?:Create|Replace) `(\\S+)`:\n\n```\\w+\n(.*?)```").FindAllStringSubmatch(page, -1) {
		billing.write(file[1], file[2])
	}
	stop := billing.launch(steps[3], "the API at http://127.0.0.1:8082")
	f.run(steps[4])
	f.await("curl http://127.0.0.1:8081/?id=ticket-7", `(?s)applied.*payments.charge.*applied.*orders.settle`)
	f.await("curl http://127.0.0.1:8083/?id=ticket-7", `applied.*invoices.write`)

	stop()
	f.run(strings.NewReplacer("order-1", "order-2", "ticket-7", "ticket-8").Replace(steps[4]))
	f.await("curl http://127.0.0.1:8081/?id=ticket-8", `applied.*orders.settle`)
	billing.launch("go run . dev", "the API at http://127.0.0.1:8082")
	f.await("curl http://127.0.0.1:8083/?id=wal_1", `(?s)ticket-7.*ticket-8`)
}

// launch runs a script in a terminal of its own, and waits until it has printed a pattern. stop presses Ctrl-C there.
func (f folder) launch(script, pattern string) (stop func()) {
	f.t.Helper()
	log := filepath.Join(f.t.TempDir(), "log")
	cmd := f.with("LOG=" + log).command(`exec >"$LOG" 2>&1` + "\n" + script)
	embedded.Detach(cmd)
	cmd.Cancel = func() error { return exec.Command("bash", "-c", fmt.Sprint("kill -INT -", cmd.Process.Pid)).Run() }
	require.NoError(f.t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Cancel() // It may have ended.
		_ = cmd.Wait()
	})
	f.t.Cleanup(stop)
	f.await("cat "+log, pattern)
	return stop
}
