package embedded

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	download "github.com/fergusstrange/embedded-postgres/v2"

	"example.com/millrace/app/pqdb"
	"example.com/millrace/internal/postgres"
)

// Postgres starts a new cluster, with fsync on.
func Postgres(ctx context.Context) (*Server, error) { return Home("").Postgres(ctx) }

// Postgres is the function of that name, with this home.
func (h Home) Postgres(ctx context.Context) (*Server, error) {
	return h.startPostgres(ctx, func(s *Server) error { return s.initialize(rand.Text) })
}

// initialize makes the server's data and its password, unless it has them from an earlier run.
func (s *Server) initialize(newPassword func() string) error {
	password, err := s.remember("password", newPassword)
	if err != nil {
		return err
	}
	s.URL = fmt.Sprintf("postgres://postgres:%s@%s/postgres?sslmode=disable", password, s.addr)
	if s.has("data/PG_VERSION") {
		return nil
	}
	if err := handOver(filepath.Join(s.dir, "password")); err != nil {
		return err
	}
	return s.runTool("initdb", "-D", s.path("data"), "-U", "postgres", "-A", "scram-sha-256",
		"--pwfile", s.path("password"), "-E", "UTF8", "--no-locale", "--no-sync")
}

// startPostgres runs a server on the folder named data that fill makes.
func (h Home) startPostgres(ctx context.Context, fill func(*Server) error) (*Server, error) {
	bin, err := PostgresBin(ctx)
	if err != nil {
		return nil, err
	}
	// QUIT is PostgreSQL's own crash: no checkpoint, and recovery at the next
	// start. KILL would leave its children and shared memory behind.
	server, err := h.start(ctx, "postgres", "QUIT", func(s *Server) (err error) {
		if err := handOver(s.dir); err != nil {
			return err
		}
		if !reachable(filepath.Dir(s.dir)) {
			if s.entrance, err = os.Open(s.dir); err != nil {
				return err
			}
		}
		s.bin = bin
		if !reachable(bin) {
			// A download lies in root's private cache, and PostgreSQL will not run as root.
			s.bin = filepath.Join(s.dir, "programs", "bin")
			programs := filepath.Dir(s.bin)
			if err := errors.Join(os.RemoveAll(programs), os.CopyFS(programs, os.DirFS(filepath.Dir(bin)))); err != nil {
				return err
			}
		}
		s.commands = func() []*exec.Cmd {
			return []*exec.Cmd{s.tool("postgres", append([]string{"-D", s.path("data"), "-h", "127.0.0.1", "-p", port(s.addr),
				"-c", "unix_socket_directories=", "-c", "max_connections=400"}, s.options...)...)}
		}
		s.ready = func(ctx context.Context) error { return execute(ctx, s.URL, pqdb.Options{}, "SELECT") }
		return fill(s)
	})
	if err != nil {
		return nil, withAdvice(err)
	}
	return server, nil
}

// withAdvice adds the way out for a machine on which the downloaded PostgreSQL cannot run.
func withAdvice(err error) error {
	switch text := err.Error(); {
	case strings.Contains(text, "GLIBC_"), strings.Contains(text, "error while loading shared libraries"):
		return fmt.Errorf("%w; the downloaded PostgreSQL needs glibc 2.36 or later: "+
			"install your system's own (apt install postgresql), or set DATABASE_URL", err)
	case strings.Contains(text, "administrative permissions"):
		return fmt.Errorf("%w; use a terminal that is not run as administrator, or set DATABASE_URL", err)
	}
	return err
}

// tool returns a command for one of PostgreSQL's programs, in the server's folder.
func (s *Server) tool(name string, args ...string) *exec.Cmd {
	cmd := unprivileged(exec.Command(filepath.Join(s.bin, name), args...))
	cmd.Dir = s.dir
	cmd.Env = s.environment
	if s.entrance != nil {
		cmd.Dir = "/"
		cmd.ExtraFiles = []*os.File{s.entrance}
	}
	Detach(cmd)
	return cmd
}

// path returns how PostgreSQL reaches a file in its folder. When root keeps that folder inside
// a private one, PostgreSQL's user cannot walk there, so it is handed the open folder instead.
func (s *Server) path(name string) string {
	if s.entrance != nil {
		return "/dev/fd/3/" + name
	}
	return filepath.Join(s.dir, name)
}

func (s *Server) runTool(name string, args ...string) error {
	if output, err := s.tool(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, output)
	}
	return nil
}

// PostgresBin returns the folder of an installed PostgreSQL, or downloads one into the user's cache.
func PostgresBin(ctx context.Context) (string, error) {
	configured, _ := exec.CommandContext(ctx, "pg_config", "--bindir").Output()
	// It looks for the server, because client packages such as Homebrew's libpq have an initdb too.
	server := find("postgres", filepath.Join(strings.TrimSpace(string(configured)), "postgres"),
		"/usr/lib/postgresql/*/bin/postgres", "/opt/homebrew/opt/postgresql*/bin/postgres",
		"/usr/local/opt/postgresql*/bin/postgres")
	if server != "" {
		return filepath.Dir(server), nil
	}
	fmt.Fprintln(os.Stderr, "No PostgreSQL is installed. Using a downloaded one, which takes a moment the first time.")
	installation, err := download.DownloadProvider{}.Acquire(ctx,
		download.BinaryRequest{Version: download.V18, GOOS: runtime.GOOS, GOARCH: runtime.GOARCH})
	if err != nil {
		return "", fmt.Errorf("PostgreSQL is %w (apt install postgresql, or brew install postgresql), and the download failed: %w",
			ErrNotInstalled, err)
	}
	return filepath.Join(installation.Dir, "bin"), nil // in use until this process ends
}

// NewSchema creates an empty schema in a database. It returns a URL that sees
// only that schema, and a function that drops it.
func NewSchema(ctx context.Context, databaseURL, prefix string) (string, func() error, error) {
	name := prefix + "_" + strings.ToLower(rand.Text()[:10])
	if err := execute(ctx, databaseURL, pqdb.Options{Primary: true}, "CREATE SCHEMA "+name); err != nil {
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
		for { // On Citus, two of these can deadlock.
			err := execute(context.WithoutCancel(ctx), databaseURL, pqdb.Options{Primary: true}, "DROP SCHEMA "+name+" CASCADE")
			if !postgres.HasCode(err, "40P01") {
				return err
			}
		}
	}, nil
}

func execute(ctx context.Context, databaseURL string, o pqdb.Options, statement string) error {
	db, err := pqdb.Open(databaseURL, o)
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.ExecContext(ctx, statement)
	return err
}
