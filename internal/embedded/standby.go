package embedded

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"example.com/millrace/app/pqdb"
)

// Standby starts a synchronous standby of a PostgreSQL server. From then on a
// commit on either of the two waits until the other has it.
func (s *Server) Standby(ctx context.Context) (*Server, error) {
	for _, statement := range []string{
		`ALTER SYSTEM SET synchronous_standby_names = '*'`,
		`ALTER SYSTEM SET wal_keep_size = '1GB'`,
		`ALTER SYSTEM SET wal_retrieve_retry_interval = '200ms'`,
		`SELECT pg_reload_conf()`,
	} {
		if err := execute(ctx, s.URL, pqdb.Options{}, statement); err != nil {
			return nil, err
		}
	}
	return Home("").startPostgres(ctx, func(standby *Server) error {
		standby.URL = strings.Replace(s.URL, s.addr, standby.addr, 1)
		return standby.copyFrom(s)
	})
}

// Promote makes a standby the primary. Its commits wait until another server follows it.
func (s *Server) Promote(context.Context) error {
	return s.runTool("pg_ctl", "promote", "-D", "data", "--wait") // Recovery can cancel a call of pg_promote().
}

// Follow discards a PostgreSQL server's data, and starts it again as a standby of primary.
func (s *Server) Follow(ctx context.Context, primary *Server) error {
	s.Crash()
	if err := errors.Join(os.RemoveAll(filepath.Join(s.dir, "data")), s.copyFrom(primary)); err != nil {
		return err
	}
	return s.Restart(ctx)
}

func (s *Server) copyFrom(primary *Server) error {
	return s.runTool("pg_basebackup", "-D", "data", "-d", primary.URL,
		"--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest")
}
