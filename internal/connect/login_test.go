package connect_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// strictProxy passes a connection on, unless its start-up message has a setting that the proxy does not know.
func strictProxy(t *testing.T, databaseURL string, refusal pgproto3.ErrorResponse) string {
	server := parse(t, databaseURL).Host
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	serve := func(client net.Conn) {
		defer client.Close()
		var startup bytes.Buffer
		var length int32
		_ = binary.Read(io.TeeReader(client, &startup), binary.BigEndian, &length)
		_, _ = io.CopyN(&startup, client, int64(length-4))
		for _, name := range []string{"millrace", "timeout", "search_path"} {
			if strings.Contains(startup.String(), name) {
				reply, _ := refusal.Encode(nil)
				_, _ = client.Write(reply)
				return
			}
		}
		upstream, err := net.Dial("tcp", server)
		if err != nil {
			return
		}
		go func() {
			defer upstream.Close()
			_, _ = io.Copy(upstream, io.MultiReader(&startup, client))
		}()
		_, _ = io.Copy(client, upstream)
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go serve(client)
		}
	}()
	return strings.Replace(databaseURL, server, listener.Addr().String(), 1)
}

func TestAProxyMayRefuseStartUpSettingsInAnyWords(t *testing.T) {
	t.Parallel()
	direct, _ := testenv.Database(t)
	for _, code := range []string{"0A000", "28000", "08P01"} {
		proxied := strictProxy(t, direct, pgproto3.ErrorResponse{
			Severity: "FATAL", Code: code, Message: "Feature not supported: RDS Proxy currently doesn't support the option search_path.",
		})
		assert.Equal(t, parse(t, direct).Query().Get("search_path")+" 15s", testenv.Value[string](t, open(t, proxied, drivers.Options{}),
			`SELECT current_schema() || ' ' || current_setting('statement_timeout')`), code)
	}
}

func TestARotatedPasswordIsReadAtTheNextConnect(t *testing.T) {
	t.Parallel()
	admin := testenv.Open(t, testenv.URL(t, "postgres"))
	user := testenv.Name()
	testenv.Exec(t, admin, `CREATE USER `+user+` PASSWORD 'old'`)
	defer testenv.Exec(t, admin, `DROP USER `+user)
	address := parse(t, testenv.URL(t, "postgres"))
	address.User = url.User(user)
	file := filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(file, []byte("old\n"), 0o600))
	db := open(t, address.String()+"&password_file="+url.QueryEscape(file), drivers.Options{})
	db.SetMaxIdleConns(0)
	require.NoError(t, db.PingContext(t.Context()))

	testenv.Exec(t, admin, `ALTER USER `+user+` PASSWORD 'new'`)
	err := db.PingContext(t.Context())
	assert.True(t, postgres.IsRefused(err) && postgres.IsTransient(err), "got %v", err)
	require.NoError(t, os.WriteFile(file, []byte("new\n"), 0o600))
	require.NoError(t, db.PingContext(t.Context()))

	fresh := func(context.Context) (string, error) { return "new", nil }
	assert.NoError(t, tryURL(t, address.String(), drivers.Options{Password: fresh}))
}
