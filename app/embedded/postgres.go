package embedded

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	download "github.com/fergusstrange/embedded-postgres/v2"

	"example.com/millrace/postgres"
)

// Postgres starts a new cluster, with fsync on.
func Postgres(ctx context.Context) (*Server, error) {
	bin, err := PostgresBin(ctx)
	if err != nil {
		return nil, err
	}
	// QUIT is PostgreSQL's own crash: no checkpoint, and recovery at the next
	// start. KILL would leave its children and shared memory behind.
	return start(ctx, reachableTemp(), "QUIT", func(s *Server) error {
		password, passwordFile, data := rand.Text(), filepath.Join(s.dir, "password"), filepath.Join(s.dir, "data")
		if err := cmp.Or(os.WriteFile(passwordFile, []byte(password), 0o600), handOver(passwordFile), handOver(s.dir)); err != nil {
			return err
		}
		initdb := unprivileged(exec.Command(filepath.Join(bin, "initdb"), "-D", data, "-U", "postgres",
			"-A", "scram-sha-256", "--pwfile", passwordFile, "-E", "UTF8", "--no-locale", "--no-sync"))
		initdb.Dir = s.dir
		Detach(initdb)
		if output, err := initdb.CombinedOutput(); err != nil {
			return fmt.Errorf("initdb: %w: %s", err, output)
		}
		s.URL = fmt.Sprintf("postgres://postgres:%s@%s/postgres?sslmode=disable", password, s.addr)
		s.commands = func() []*exec.Cmd {
			return []*exec.Cmd{unprivileged(exec.Command(filepath.Join(bin, "postgres"), "-D", data, "-h", "127.0.0.1", "-p", port(s.addr),
				"-c", "unix_socket_directories=", "-c", "max_connections=400"))}
		}
		s.ready = func(ctx context.Context) error { return execute(ctx, s.URL, "SELECT") }
		return nil
	})
}

// PostgresBin returns the folder of an installed PostgreSQL, or downloads one into the user's cache.
func PostgresBin(ctx context.Context) (string, error) {
	configured, _ := exec.CommandContext(ctx, "pg_config", "--bindir").Output()
	if initdb := find("initdb", filepath.Join(strings.TrimSpace(string(configured)), "initdb"), "/usr/lib/postgresql/*/bin/initdb",
		"/opt/homebrew/opt/postgresql*/bin/initdb", "/usr/local/opt/postgresql*/bin/initdb"); initdb != "" {
		return filepath.Dir(initdb), nil
	}
	fmt.Fprintln(os.Stderr, "No PostgreSQL is installed. Using a downloaded one, which takes a moment the first time.")
	installation, err := download.DownloadProvider{}.Acquire(ctx, download.BinaryRequest{Version: download.V18, GOOS: runtime.GOOS, GOARCH: runtime.GOARCH})
	if err != nil {
		return "", fmt.Errorf("PostgreSQL is %w (apt install postgresql, or brew install postgresql), and the download failed: %w", ErrNotInstalled, err)
	}
	return filepath.Join(installation.Dir, "bin"), nil // in use until this process ends
}

// NewSchema creates an empty schema in a database. It returns a URL that sees
// only that schema, and a function that drops it.
func NewSchema(ctx context.Context, databaseURL, prefix string) (string, func() error, error) {
	name := prefix + "_" + strings.ToLower(rand.Text()[:10])
	if err := execute(ctx, databaseURL, "CREATE SCHEMA "+name); err != nil {
		return "", nil, err
	}
	scoped := databaseURL + " search_path=" + name // the keyword form
	if u, err := url.Parse(databaseURL); err == nil && u.Scheme != "" {
		query := u.Query()
		query.Set("search_path", name)
		u.RawQuery = query.Encode()
		scoped = u.String()
	}
	return scoped, func() error {
		return execute(context.WithoutCancel(ctx), databaseURL, "DROP SCHEMA "+name+" CASCADE")
	}, nil
}

func execute(ctx context.Context, databaseURL, statement string) error {
	db, err := postgres.Open(databaseURL, postgres.Options{})
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.ExecContext(ctx, statement)
	return err
}
