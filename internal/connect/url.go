package connect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// address is what a database URL says.
type address struct {
	hosts          []pq.Config
	settings       settings
	pooler         bool
	channelBinding bool
	driver         string
	passwordFile   string
}

// DriverName returns "pgx" or "pq" if a URL asks for one, and otherwise "".
func DriverName(url string) string {
	a, _ := parseURL(url) // Open says what is wrong with it.
	return a.driver
}

// readPassword reads the file anew each time, so that it can be replaced under a running service.
func (a address) readPassword(context.Context) (string, error) {
	password, err := os.ReadFile(a.passwordFile)
	if err != nil {
		return "", advise("%w; check the URL's password_file", err)
	}
	return strings.TrimRight(string(password), "\r\n"), nil
}

// errNotAURL quotes nothing, because the driver's own error can hold the password.
var errNotAURL = errors.New("not a PostgreSQL URL; write it like postgres://user:password@localhost:5432/db, " +
	"with special characters percent-encoded")

// otherClients are options that hosting providers add for other drivers. lib/pq would send
// them to the server, which refuses them. The pool has deadlines and a size of its own.
var otherClients = []string{
	"keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
	"sslcompression", "connection_limit", "pool_timeout", "supa",
	"pgbouncer", "gssencmode", "channel_binding", "driver", "password_file", // These are read before they are dropped.
}

func parseURL(raw string) (address, error) {
	if _, err := pq.NewConfig("user=any"); err != nil && strings.Contains(err.Error(), "$PG") {
		return address{}, fmt.Errorf("%w; unset it", err)
	}
	cfg, err := pq.NewConfig(hostsToOptions(strings.TrimSpace(raw)))
	if err != nil && isAboutAnOption(err) {
		return address{}, err
	}
	// A "/" in the password splits the URL there, and leaves the "@" in the database's name.
	if err != nil || raw == "" || strings.Contains(cfg.Database, "@") {
		return address{}, errNotAURL
	}

	if cfg.SSLMode == pq.SSLModePrefer && !namesSSLMode.MatchString(raw) && os.Getenv("PGSSLMODE") == "" {
		cfg.SSLMode = "" // Later versions of lib/pq fill that in, and the default here is stricter.
	}

	options := cfg.Runtime
	a := address{
		pooler:         options["pgbouncer"] == "true",
		channelBinding: options["channel_binding"] == "require",
		driver:         options["driver"],
		passwordFile:   options["password_file"],
	}
	if !slices.Contains([]string{"", "pq", "pgx"}, a.driver) {
		return address{}, fmt.Errorf("the driver %q is unknown; write driver=pgx, or leave it out for lib/pq", a.driver)
	}
	if options["gssencmode"] == "require" {
		return address{}, errors.New("the option gssencmode=require is not supported; use sslmode=verify-full")
	}
	if isSocket(cfg) && slices.ContainsFunc(eachHost(cfg), isRemote) {
		return address{}, errors.New("the driver turns TLS off for all hosts if the first is a Unix socket; list the socket last")
	}
	// Channel binding keeps out a man in the middle. lib/pq lacks it, but verifying the certificate does the same.
	if a.channelBinding && cfg.SSLMode != pq.SSLModeVerifyCA {
		cfg.SSLMode = pq.SSLModeVerifyFull
	}
	for _, name := range otherClients {
		delete(options, name)
	}
	a.settings, cfg.Options = settingsIn(cfg.Options)
	for name, value := range options {
		a.settings[strings.ToLower(name)] = value
	}
	cfg.Runtime = nil
	cfg.ConnectTimeout = cmp.Or(cfg.ConnectTimeout, postgres.Promptly)

	a.hosts = eachHost(cfg)
	if cfg.TargetSessionAttrs == pq.TargetSessionAttrsPreferStandby || cfg.LoadBalanceHosts == pq.LoadBalanceHostsRandom {
		a.hosts = []pq.Config{cfg} // The driver chooses among the hosts.
	}
	for i, host := range a.hosts {
		a.hosts[i].SSLMode = sslMode(host)
	}
	return a, nil
}

var namesSSLMode = regexp.MustCompile(`(^|[?&\s])sslmode\s*=`)

func eachHost(cfg pq.Config) []pq.Config {
	first := cfg
	first.Multi = nil
	hosts := []pq.Config{first}
	for _, other := range cfg.Multi {
		host := first
		host.Host = other.Host
		host.Hostaddr = other.Hostaddr
		host.Port = other.Port
		hosts = append(hosts, host)
	}
	return hosts
}

// sslMode lets plain text leave this machine only if the URL or PGSSLMODE says so.
func sslMode(cfg pq.Config) pq.SSLMode {
	switch {
	case isSocket(cfg):
		return pq.SSLModeDisable
	case slices.ContainsFunc(eachHost(cfg), isRemote):
		return cmp.Or(cfg.SSLMode, pq.SSLModeRequire)
	}
	return cmp.Or(cfg.SSLMode, pq.SSLModePrefer)
}

func isSocket(cfg pq.Config) bool {
	return !cfg.Hostaddr.IsValid() && (filepath.IsAbs(cfg.Host) || strings.HasPrefix(cfg.Host, "@"))
}

func isRemote(cfg pq.Config) bool {
	if cfg.Hostaddr.IsValid() {
		return !cfg.Hostaddr.IsLoopback()
	}
	return !isSocket(cfg) && !strings.EqualFold(cfg.Host, "localhost") && !net.ParseIP(cfg.Host).IsLoopback()
}

var (
	settingOption = regexp.MustCompile(`(?:^|\s)(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)`)
	escaped       = regexp.MustCompile(`\\(.)`)
)

// settingsIn takes the settings out of options like "-c a=b --c=d", which a pooler would drop or refuse.
func settingsIn(options string) (found settings, rest string) {
	found = settings{}
	for _, match := range settingOption.FindAllStringSubmatch(options, -1) {
		name := strings.ToLower(strings.ReplaceAll(match[1], "-", "_"))
		found[name] = escaped.ReplaceAllString(match[2], "$1")
	}
	return found, strings.TrimSpace(settingOption.ReplaceAllString(options, ""))
}

// isAboutAnOption matches the driver's errors that name an option and quote only its
// value. The port is left out, since it may be the start of a password that holds a "/".
func isAboutAnOption(err error) bool {
	return strings.HasPrefix(err.Error(), "pq: ") && !strings.Contains(err.Error(), `"port"`)
}

var severalHosts = regexp.MustCompile(`^(postgres(?:ql)?://(?:[^/?]*@)?)([^/?@]*,[^/?@]*)(/[^?]*)?\??(.*)$`)

// hostsToOptions rewrites h1:5432,h2:5433 as host=h1,h2&port=5432,5433, the only list that lib/pq reads.
func hostsToOptions(raw string) string {
	parts := severalHosts.FindStringSubmatch(raw)
	if parts == nil {
		return raw
	}
	var hosts, ports []string
	for hostPort := range strings.SplitSeq(parts[2], ",") {
		host, port, err := net.SplitHostPort(hostPort)
		if err != nil {
			host, port = strings.Trim(hostPort, "[]"), "5432"
		}
		hosts = append(hosts, host)
		ports = append(ports, port)
	}
	list := url.Values{"host": {strings.Join(hosts, ",")}, "port": {strings.Join(ports, ",")}}
	return parts[1] + parts[3] + "?" + list.Encode() + "&" + parts[4]
}

// Name says which database a URL is for, without its credentials. It is empty for a URL that cannot be read.
func Name(url string) string {
	a, err := parseURL(url)
	if err != nil {
		return ""
	}
	var hosts []string
	for _, h := range a.hosts {
		hosts = append(hosts, net.JoinHostPort(h.Host, strconv.Itoa(int(h.Port))))
	}
	return strings.Join(hosts, ",") + "/" + a.hosts[0].Database
}
