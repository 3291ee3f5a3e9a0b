package embedded

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/lib/pq"
	"github.com/lib/pq/pqerror"
	"golang.org/x/sync/errgroup"

	"example.com/millrace/app/pqdb"
)

// Citus is a coordinator and its workers.
type Citus struct {
	Coordinator *Server
	Workers     []*Server

	// Proxies holds the proxy through which the other nodes reach each worker, if that was asked for.
	Proxies []*Proxy

	options  CitusOptions
	password string
}

// CitusOptions describe a cluster.
type CitusOptions struct {
	Workers int
	Shards  int // for each table
	Proxied bool
}

// StartCitus starts a cluster, if the installed PostgreSQL has the extension.
func StartCitus(ctx context.Context, o CitusOptions) (*Citus, error) {
	c := &Citus{options: o, password: rand.Text()}
	var err error
	if c.Coordinator, err = c.startNode(ctx); err != nil {
		return nil, err
	}
	err = c.exec(ctx, `SELECT citus_set_coordinator_host('127.0.0.1', `+port(c.Coordinator.addr)+`)`)
	if err == nil {
		err = c.AddWorkers(ctx, o.Workers)
	}
	if err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

// AddWorkers starts more workers, which have no shards yet.
func (c *Citus) AddWorkers(ctx context.Context, n int) error {
	nodes := make([]*Server, n)
	var starting errgroup.Group
	for i := range nodes {
		starting.Go(func() (err error) {
			nodes[i], err = c.startNode(ctx)
			return err
		})
	}
	err := starting.Wait()
	for _, node := range nodes {
		if node != nil {
			c.Workers = append(c.Workers, node)
		}
		if err == nil {
			err = c.register(ctx, node)
		}
	}
	return err
}

func (c *Citus) register(ctx context.Context, worker *Server) error {
	addr := worker.addr
	if c.options.Proxied {
		proxy, err := NewProxy(worker.URL)
		if err != nil {
			return err
		}
		c.Proxies = append(c.Proxies, proxy)
		addr = proxy.Addr()
	}
	return c.exec(ctx, `SELECT citus_add_node('127.0.0.1', `+port(addr)+`)`)
}

func (c *Citus) exec(ctx context.Context, statement string) error {
	return execute(ctx, c.Coordinator.URL, pqdb.Options{}, statement)
}

func (c *Citus) startNode(ctx context.Context) (*Server, error) {
	node, err := Home("").startPostgres(ctx, func(s *Server) error {
		if libraries, _ := filepath.Glob(filepath.Join(s.bin, "..", "lib*", "citus.*")); len(libraries) == 0 {
			return fmt.Errorf("the extension Citus is %w", ErrNotInstalled)
		}
		s.environment = append(os.Environ(), "PGPASSWORD="+c.password) // This is how the nodes log in to each other.
		for option := range strings.FieldsSeq(fmt.Sprint("shared_preload_libraries=citus wal_level=logical ",
			"citus.node_conninfo=sslmode=disable citus.local_hostname=127.0.0.1 citus.shard_count=", c.options.Shards)) {
			s.options = append(s.options, "-c", option)
		}
		return s.initialize(func() string { return c.password })
	})
	if err != nil {
		return nil, err
	}
	err = execute(ctx, node.URL, pqdb.Options{}, `ALTER SYSTEM SET output_plugin_libraries = pgoutput, citus`)
	if err == nil || pq.As(err, pqerror.UndefinedObject) != nil { // An older server allows any plugin.
		err = execute(ctx, node.URL, pqdb.Options{}, `SELECT pg_reload_conf(); CREATE EXTENSION citus`)
	}
	if err != nil {
		node.Stop()
		return nil, err
	}
	return node, nil
}

// Stop ends every node.
func (c *Citus) Stop() {
	for _, proxy := range c.Proxies {
		proxy.Close()
	}
	for _, node := range append(c.Workers, c.Coordinator) {
		node.Stop()
	}
}
