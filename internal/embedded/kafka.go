package embedded

import (
	"cmp"
	"context"
	"log"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
)

const kafkaVariable = "EMBEDDED_KAFKA_ADDRESSES"

// Kafka starts kfake, which speaks the Kafka protocol but is not Apache Kafka.
// It runs in a copy of this program, so that it can be killed.
func Kafka(ctx context.Context) (*Server, error) { return Home("").kafka(ctx) }

func (h Home) kafka(ctx context.Context) (*Server, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	return h.start(ctx, "kafka", "KILL", func(s *Server) error {
		s.URL = "kafka://" + s.addr
		s.commands = func() []*exec.Cmd {
			cmd := exec.Command(self)
			cmd.Env = append(os.Environ(), kafkaVariable+"="+s.addr+" "+cmp.Or(s.advertised, s.addr))
			return []*exec.Cmd{cmd}
		}
		s.ready = s.accepting
		return nil
	})
}

func (s *Server) accepting(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.addr)
	if err != nil {
		return err
	}
	return conn.Close()
}

// init turns that copy into the broker. It is here and not in main so that it
// works in test binaries too.
func init() {
	addr, advertised, ok := strings.Cut(os.Getenv(kafkaVariable), " ")
	if !ok {
		return
	}
	_, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.GroupMinSessionTimeout(time.Second), kfake.DataDir("data"),
		kfake.ListenFn(func(network, _ string) (net.Listener, error) {
			listener, err := net.Listen(network, addr)
			return advertising{listener, advertised}, err
		}))
	if err != nil {
		log.Fatal(err)
	}
	select {}
}

type advertising struct {
	net.Listener
	addr string
}

func (a advertising) Addr() net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(a.addr)) }
