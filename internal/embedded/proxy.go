package embedded

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy stands between clients and a server, and makes the network misbehave.
type Proxy struct {
	// URL is the server's, with the proxy's address.
	URL string

	listener net.Listener
	target   atomic.Pointer[string]
	down     atomic.Bool
	delay    atomic.Int64
	requests atomic.Int64
	fatal    atomic.Pointer[[]byte]
	holding  atomic.Pointer[hold]
	links    sync.Map // of *link
}

type hold struct {
	text     []byte
	reached  func()
	released <-chan struct{}
}

type link struct {
	client, server net.Conn
	silent, doomed atomic.Bool
}

// NewProxy listens on loopback for the server at serverURL. It does not suit
// Kafka, whose clients go where the server tells them: see [Server.Proxy].
func NewProxy(serverURL string) (*Proxy, error) {
	u, err := url.Parse(serverURL)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{listener: listener}
	p.target.Store(new(u.Host))
	u.Host = listener.Addr().String()
	p.URL = u.String()
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(client)
		}
	}()
	return p, nil
}

// Proxy puts a proxy in front of the server. Kafka restarts, to send all its clients there.
func (s *Server) Proxy(ctx context.Context) (*Proxy, error) {
	p, err := NewProxy(s.URL)
	if err != nil || !strings.HasPrefix(s.URL, "kafka") {
		return p, err
	}
	s.advertised = p.listener.Addr().String()
	return p, s.Restart(ctx)
}

// Addr returns the proxy's host and port.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Redirect sends new connections to another server, as moving a DNS name does.
func (p *Proxy) Redirect(to *Server) { p.target.Store(&to.addr) }

// Cut closes every connection.
func (p *Proxy) Cut() { p.each((*link).close) }

// Silence makes every open connection drop its traffic from now on, and tells
// neither side for a minute. New connections work.
func (p *Proxy) Silence() {
	p.each(func(l *link) {
		l.silent.Store(true)
		time.AfterFunc(time.Minute, l.close)
	})
}

// SetDown closes every connection, new ones too, until it is called with false.
func (p *Proxy) SetDown(down bool) {
	p.down.Store(down)
	if down {
		p.Cut()
	}
}

// Delay holds each of the server's replies for d.
func (p *Proxy) Delay(d time.Duration) { p.delay.Store(int64(d)) }

// Requests counts the clients' writes. For small requests that is their round trips.
func (p *Proxy) Requests() int64 { return p.requests.Load() }

// LoseReplyTo passes on the next request that contains text, and closes that
// connection in place of the reply.
func (p *Proxy) LoseReplyTo(text string) { p.fatal.Store(new([]byte(text))) }

// Hold keeps every request that contains text from the server, until release is called. held is closed at the first.
func (p *Proxy) Hold(text string) (held <-chan struct{}, release func()) {
	first, released := make(chan struct{}), make(chan struct{})
	p.holding.Store(&hold{[]byte(text), sync.OnceFunc(func() { close(first) }), released})
	return first, sync.OnceFunc(func() {
		p.holding.Store(nil)
		close(released)
	})
}

// Close stops the proxy.
func (p *Proxy) Close() {
	p.listener.Close()
	p.Cut()
}

func (p *Proxy) each(do func(*link)) {
	for l := range p.links.Range {
		do(l.(*link))
	}
}

func (l *link) close() {
	l.client.Close()
	l.server.Close()
}

func (p *Proxy) serve(client net.Conn) {
	server, err := net.Dial("tcp", *p.target.Load())
	if err != nil {
		client.Close()
		return
	}
	l := &link{client: client, server: server}
	p.links.Store(l, nil)
	defer p.links.Delete(l)
	if p.down.Load() {
		l.close()
	}
	var both sync.WaitGroup
	both.Go(func() {
		l.pipe(client, server, func(request []byte) {
			p.requests.Add(1)
			if h := p.holding.Load(); h != nil && bytes.Contains(request, h.text) {
				h.reached()
				<-h.released
			}
			if text := p.fatal.Load(); text != nil && bytes.Contains(request, *text) && p.fatal.CompareAndSwap(text, nil) {
				l.doomed.Store(true)
			}
		})
	})
	sleep, free := preciseSleep()
	defer free()
	l.pipe(server, client, func([]byte) {
		if l.doomed.Load() {
			l.close()
		}
		sleep(time.Duration(p.delay.Load()))
	})
	both.Wait()
}

func (l *link) pipe(from io.Reader, to io.Writer, see func([]byte)) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if n > 0 && !l.silent.Load() {
			see(buffer[:n])
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			if !l.silent.Load() {
				l.close()
			}
			return
		}
	}
}
