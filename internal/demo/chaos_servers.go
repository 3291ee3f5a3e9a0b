package demo

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"example.com/millrace/internal/demo/edits"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
)

// chaos is what the chaos test strikes at.
type chaos struct {
	random   *rand.Rand // for the faults of replicas
	on       servers
	stage    *stage
	replicas [3]replica
	stops    []func()
	carrier  *carrier // is optional

	builds            *rand.Rand // chooses what is deployed
	current, previous build
	replayed          int // the dead letters of bad builds

	counting sync.Mutex // It also guards the stage's list of processes.
	fired    map[string]int

	primary, standby target
	databases        []target  // both of those
	brokers          []target  // those that the test started
	queuesMadeAt     time.Time // when the broker's topology was last made

	grown      bool // Citus has been given another worker.
	nextWorker int  // is the next to be struck

	producing sync.Mutex // is held to send checkouts, and to keep them from being sent
	produced  []body
}

// target is a server, and the proxy through which everything reaches it.
type target struct {
	server *embedded.Server
	proxy  *embedded.Proxy
}

type replica struct {
	mu      sync.Mutex // is held to replace the process
	job     job
	process *child
}

// start starts the servers, each behind a proxy, and then three replicas.
func (c *chaos) start(ctx context.Context, settings process.Settings, parent *Command, m mode) (err error) {
	c.on.settings = settings
	c.on.settings.PreviousBrokerURL = ""
	c.on.settings.HandlerTimeout = 5 * time.Second // The timeouts that free a frozen replica's locks follow it.
	if err := c.startDatabase(ctx, parent.Citus); err != nil {
		return err
	}
	c.on.settings.DatabaseURL = withDriver(c.on.settings.DatabaseURL, parent.Driver)
	if err := c.startBroker(ctx, parent.Broker); err != nil {
		return err
	}
	c.on.settings.BrokerURL = withClient(c.on.settings.BrokerURL, parent.Client)
	j := job{Mode: m, Build: &build{Edits: edits.Widest}}
	if c.carrier != nil {
		j.CarrierURL = "http://" + c.carrier.addr
	}
	if c.stage, err = newStage(ctx, &c.on, j); err != nil {
		return err
	}
	c.queuesMadeAt = time.Now()
	for i := range c.replicas {
		r := &c.replicas[i]
		r.job = c.stage.job
		r.job.Build = &build{}
		r.job.Settings.HTTPAddr = embedded.FreeAddr()
		if c.on.isKafka() && i > 0 { // One leaves and joins, and two keep their place in the group.
			r.job.Settings.BrokerURL = withOption(r.job.Settings.BrokerURL, fmt.Sprint("instance_id=", i))
		}
		if r.process, err = c.stage.launch(ctx, "", r.job); err != nil {
			return err
		}
	}
	return nil
}

// startDatabase ignores DATABASE_URL: only a database of the test's own is crashed.
func (c *chaos) startDatabase(ctx context.Context, citusWorkers int) error {
	if citusWorkers > 0 {
		return c.startCitus(ctx, citusWorkers)
	}
	progress("Starting PostgreSQL and a synchronous standby")
	primary, err := embedded.Postgres(ctx)
	if err != nil {
		return err
	}
	c.stops = append(c.stops, primary.Stop)
	standby, err := primary.Standby(ctx)
	if err != nil {
		return err
	}
	c.stops = append(c.stops, standby.Stop)

	targets, url, err := c.behindProxies(ctx, primary, standby)
	if err == nil {
		c.databases = targets
		c.primary, c.standby = targets[0], targets[1]
		c.on.settings.DatabaseURL = url
	}
	return err
}

func (c *chaos) startBroker(ctx context.Context, name string) (err error) {
	var nodes []*embedded.Server
	switch {
	case name == "sql":
		c.on.settings.BrokerURL = "sql://"
		return nil
	case strings.Contains(name, "://"):
		c.on.settings.BrokerURL = name
		return nil
	case name == "apache-kafka":
		progress("Starting three nodes of Apache Kafka")
		nodes, err = embedded.ApacheKafkaCluster(ctx, embedded.KafkaCluster{Nodes: 3})
	default:
		nodes = make([]*embedded.Server, 1)
		nodes[0], err = embedded.Broker(ctx, name)
	}
	if err != nil {
		return err
	}
	for _, node := range nodes {
		c.stops = append(c.stops, node.Stop)
	}
	c.brokers, c.on.settings.BrokerURL, err = c.behindProxies(ctx, nodes...)
	if c.on.isKafka() { // With the usual session, a group would wait for one dead member after another, and never work.
		c.on.settings.BrokerURL = withOption(c.on.settings.BrokerURL, "session_timeout=1500ms")
	}
	return err
}

// behindProxies also returns a URL that lists every proxy.
func (c *chaos) behindProxies(ctx context.Context, all ...*embedded.Server) (targets []target, url string, err error) {
	var hosts []string
	for _, server := range all {
		proxy, err := server.Proxy(ctx)
		if err != nil {
			return nil, "", err
		}
		c.stops = append(c.stops, proxy.Close)
		targets = append(targets, target{server, proxy})
		hosts = append(hosts, proxy.Addr())
	}
	return targets, strings.Replace(targets[0].proxy.URL, hosts[0], strings.Join(hosts, ","), 1), nil
}

func (c *chaos) close() {
	if c.stage != nil {
		for _, t := range append(c.brokers, c.databases...) {
			t.proxy.Cut() // Silent connections may hold locks.
		}
		c.stage.close()
	}
	for _, stop := range c.stops {
		stop()
	}
}
