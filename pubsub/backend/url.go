package backend

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
)

// URL is a broker's address. net/url cannot read a list of hosts, and its
// errors quote the password; the errors here quote nothing.
type URL struct {
	Raw                    string // all of it, with the password
	Scheme, User, Password string
	Hosts                  []string
	Path                   string // unescaped, without its first slash
	Options                url.Values
}

var validHost = regexp.MustCompile(`^([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?$`)

// ParseURL reads scheme://user:password@host1,host2/path?options.
func ParseURL(raw string) (u URL, err error) {
	u.Raw = strings.TrimSpace(raw)
	scheme, rest, ok := strings.Cut(u.Raw, "://")
	if !ok {
		return u, errors.New("the scheme is missing")
	}
	u.Scheme = strings.ToLower(scheme)
	var userErr, passwordErr, pathErr, queryErr error
	if at := strings.LastIndex(rest, "@"); at >= 0 {
		user, password, _ := strings.Cut(rest[:at], ":")
		u.User, userErr = url.PathUnescape(user)
		u.Password, passwordErr = url.PathUnescape(password)
		rest = rest[at+1:]
	}
	rest, query, _ := strings.Cut(rest, "?")
	hosts, path, _ := strings.Cut(rest, "/")
	u.Path, pathErr = url.PathUnescape(path)
	u.Options, queryErr = url.ParseQuery(query)
	if cmp.Or(userErr, passwordErr, pathErr, queryErr) != nil {
		return u, errors.New("a special character is not percent-encoded (% is %25)")
	}
	u.Hosts = strings.FieldsFunc(hosts, func(r rune) bool { return r == ',' || r == ' ' })
	for _, host := range u.Hosts {
		if !validHost.MatchString(host) {
			return u, errors.New("an address is not of the form host:port")
		}
	}
	return u, nil
}

// Addresses returns the hosts, each with a port.
func (u URL) Addresses(defaultPort string) ([]string, error) {
	if len(u.Hosts) == 0 {
		return nil, errors.New("the host is missing")
	}
	addresses := slices.Clone(u.Hosts)
	for i, host := range addresses {
		if _, _, err := net.SplitHostPort(host); err != nil {
			addresses[i] += ":" + defaultPort
		}
	}
	return addresses, nil
}

// UsesWatermill reads the option client.
func (u URL) UsesWatermill() (bool, error) {
	if u.Options.Has("client") && u.Options.Get("client") != "watermill" {
		return false, errors.New("the option client can only be watermill")
	}
	return u.Options.Has("client"), nil
}

// TLS returns nil unless the scheme ends in s. It reads the options ca, cert
// and key, and refuses any other that is not in known.
func (u URL) TLS(known ...string) (*tls.Config, error) {
	secure := strings.HasSuffix(u.Scheme, "s")
	for name := range u.Options {
		if forTLS := name == "ca" || name == "cert" || name == "key"; forTLS && !secure {
			return nil, fmt.Errorf("the option %s needs %ss://", name, u.Scheme)
		} else if !forTLS && !slices.Contains(known, name) {
			return nil, fmt.Errorf("an option is unknown: %.40q (there are ca, cert, key, %s)", name, strings.Join(known, ", "))
		}
	}
	if !secure {
		return nil, nil
	}
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	if file := u.Options.Get("ca"); file != "" {
		pem, err := os.ReadFile(file)
		if err != nil {
			return nil, fmt.Errorf("the option ca: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("the option ca: %s holds no PEM certificate", file)
		}
	}
	if u.Options.Has("cert") || u.Options.Has("key") {
		pair, err := tls.LoadX509KeyPair(u.Options.Get("cert"), u.Options.Get("key"))
		if err != nil {
			return nil, fmt.Errorf("the options cert and key: %w", err)
		}
		cfg.Certificates = []tls.Certificate{pair}
	}
	return cfg, nil
}

// Explain adds what to try to an error from connecting.
func (u URL) Explain(err error) error {
	network, _ := errors.AsType[*net.OpError](err)
	const cut = "%w; the connection was cut: check that the broker is running. If this URL has never worked, it may want "
	plain := strings.TrimSuffix(u.Scheme, "s")
	switch {
	case err == nil:
		return nil
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return fmt.Errorf("%w: %w; check the host name, and for a private CA add ?ca=/path/to/ca.pem", ErrRefused, err)
	case network != nil && network.Op == "remote error":
		return fmt.Errorf("%w: %w; the broker may want a client certificate: "+
			"add ?cert=/path/to/cert.pem&key=/path/to/key.pem", ErrRefused, err)
	case network != nil && network.Op == "dial":
		return fmt.Errorf("%w; check the address, and that the broker is running", err)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%w; the broker takes connections but does not answer: it may be frozen or overloaded", err)
	case errors.As(err, new(tls.RecordHeaderError)):
		return fmt.Errorf("%w: %w; this port does not speak TLS: try %s://", ErrRefused, err, plain)
	case network == nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF):
		return err
	case u.Scheme == plain:
		return fmt.Errorf(cut+"TLS (%ss://) or credentials", err, plain)
	}
	return fmt.Errorf(cut+"credentials or a client certificate, or no TLS (%s://)", err, plain)
}
