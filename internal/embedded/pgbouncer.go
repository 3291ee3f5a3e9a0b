package embedded

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// PgBouncer starts one before a database. It is in transaction mode, unless the further settings say otherwise.
func PgBouncer(ctx context.Context, databaseURL string, settings ...string) (*Server, error) {
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/pgbouncer"); err != nil {
			return nil, fmt.Errorf("PgBouncer is %w", ErrNotInstalled)
		}
	}
	server, err := url.Parse(databaseURL)
	if err != nil {
		return nil, err
	}
	return Home("").start(ctx, "pgbouncer", "KILL", func(s *Server) error {
		pooled := *server
		pooled.Host = s.addr
		s.URL = pooled.String()
		s.commands = func() []*exec.Cmd {
			cmd := exec.Command(program, "config")
			if os.Geteuid() == 0 {
				cmd.Args = append(cmd.Args, "--user=nobody")
			}
			return []*exec.Cmd{cmd}
		}
		s.ready = s.accepting
		password, _ := server.User.Password()
		if err := os.WriteFile(filepath.Join(s.dir, "users"), fmt.Appendf(nil, "%q %q\n", server.User.Username(), password), 0o600); err != nil {
			return err
		}
		config := fmt.Sprintf("[databases]\n%s = host=%s port=%s\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %s\n"+
			"unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\nauth_user = %s\npool_mode = transaction\nmax_client_conn = 400\n%s\n",
			server.Path[1:], server.Hostname(), server.Port(), pooled.Port(), server.User.Username(), strings.Join(settings, "\n"))
		return os.WriteFile(filepath.Join(s.dir, "config"), []byte(config), 0o600)
	})
}
