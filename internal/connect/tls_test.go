package connect_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// selfSigned writes a certificate for localhost, and its key, and returns their paths.
func selfSigned(t *testing.T) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "localhost"}, DNSNames: []string{"localhost"},
		NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	require.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	write := func(kind string, der []byte) string {
		file := filepath.Join(t.TempDir(), "file.pem")
		require.NoError(t, os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return file
	}
	return write("CERTIFICATE", certDER), write("PRIVATE KEY", keyDER)
}

func TestBothDriversKeepToTheURLsTLS(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned(t)
	stranger, _ := selfSigned(t)
	server := parse(t, testenv.Own(t, embedded.Postgres).URL)
	admin := testenv.Open(t, server.String())
	for name, file := range map[string]string{"server.crt": cert, "server.key": key} { // The server must own its key.
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		testenv.Exec(t, admin, `COPY (SELECT unnest(string_to_array('`+string(text)+`', E'\n'))) TO PROGRAM 'umask 077; cat > `+name+`'`)
	}
	testenv.Exec(t, admin, `ALTER SYSTEM SET ssl_ca_file = 'server.crt'`)
	testenv.Exec(t, admin, `ALTER SYSTEM SET ssl = on`)
	testenv.Exec(t, admin, `SELECT pg_reload_conf()`)
	testenv.AwaitValue(t, admin, "on", `SHOW ssl`)

	for _, driver := range []string{"pq", "pgx"} {
		at := func(host, options string) string {
			u := *server
			u.Host, u.RawQuery = host+":"+server.Port(), options+"&driver="+driver
			return u.String()
		}
		for url, want := range map[string]string{
			at("localhost", "sslmode=disable"):                                  "",
			at("localhost", "application_name=default"):                         "TLSv1.3",
			at("localhost", "sslmode=require&ssl_max_protocol_version=TLSv1.2"): "TLSv1.2",
			at("localhost", "sslmode=require&sslcert="+cert+"&sslkey="+key):     "TLSv1.3 /CN=localhost",
			at("127.0.0.1", "sslmode=verify-ca&sslrootcert="+cert):              "TLSv1.3",
			at("localhost", "sslmode=verify-full&sslrootcert="+cert):            "TLSv1.3",
			at("localhost", "channel_binding=require&sslrootcert="+cert):        "TLSv1.3",
		} {
			const session = `SELECT concat_ws(' ', version, client_dn) FROM pg_stat_ssl WHERE pid = pg_backend_pid()`
			assert.Equal(t, want, testenv.Value[string](t, open(t, url, drivers.Options{}), session), url)
		}
		for _, url := range []string{
			at("127.0.0.1", "sslmode=verify-full&sslrootcert="+cert),
			at("localhost", "sslmode=verify-full&sslrootcert="+stranger),
			at("localhost", "sslmode=verify-ca&sslrootcert="+stranger),
			at("localhost", "sslmode=require&sslrootcert="+stranger),
			at("localhost", "sslmode=verify-full"),
			at("localhost", "channel_binding=require"),
		} {
			err := tryURL(t, url, drivers.Options{})
			assert.ErrorContains(t, err, "x509", url)
			assert.True(t, postgres.IsRefused(err), "%s: %v", url, err)
		}
	}
}
