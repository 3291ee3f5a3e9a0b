package embedded

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"
)

// KafkaCluster describes the nodes that [ApacheKafkaCluster] starts.
type KafkaCluster struct {
	// Nodes is how many there are. Default 1. With three or more, topics have three
	// replicas and min.insync.replicas is 2.
	Nodes int

	// Config is added to each node's server.properties. Clients use the listener named CLIENT.
	Config string
}

// ApacheKafka starts one KRaft node of the Apache Kafka in KAFKA_HOME.
func ApacheKafka(ctx context.Context) (*Server, error) { return Home("").apacheKafka(ctx) }

func (h Home) apacheKafka(ctx context.Context) (*Server, error) {
	nodes, err := h.kafkaCluster(ctx, KafkaCluster{})
	if err != nil {
		return nil, err
	}
	return nodes[0], nil
}

// ApacheKafkaCluster starts nodes that are each a broker and a controller. A node's id is its index.
func ApacheKafkaCluster(ctx context.Context, c KafkaCluster) ([]*Server, error) {
	return Home("").kafkaCluster(ctx, c)
}

func (h Home) kafkaCluster(ctx context.Context, c KafkaCluster) ([]*Server, error) {
	java, err := kafkaJava()
	if err != nil {
		return nil, err
	}
	nodes := make([]*Server, cmp.Or(c.Nodes, 1))
	controllers := make([]string, len(nodes))
	for id := range controllers {
		controllers[id] = FreeAddr()
	}
	clusterID := rand.Text()[:21] + "A" // Kafka wants 16 bytes in base64.

	// They start together, because none is ready before the controllers have a majority.
	starting, ctx := errgroup.WithContext(ctx)
	for id := range nodes {
		starting.Go(func() (err error) {
			nodes[id], err = h.start(ctx, "apache-kafka", "KILL", func(s *Server) error {
				s.URL = "kafka://" + s.addr
				s.ready = s.accepting
				internal := FreeAddr()
				s.commands = func() []*exec.Cmd {
					return []*exec.Cmd{java("kafka.Kafka", "server.properties", "--override", s.advertisedListeners(internal))}
				}
				config := s.kafkaConfig(id, internal, controllers) + c.Config
				if err := os.WriteFile(filepath.Join(s.dir, "server.properties"), []byte(config), 0o600); err != nil {
					return err
				}
				if s.has("data/meta.properties") {
					return nil
				}
				format := java("kafka.tools.StorageTool", "format", "--cluster-id", clusterID, "--config", "server.properties")
				format.Dir = s.dir
				if output, err := format.CombinedOutput(); err != nil {
					return fmt.Errorf("format Kafka's storage: %w: %s", err, output)
				}
				return nil
			})
			return err
		})
	}
	if err := starting.Wait(); err != nil {
		for _, node := range nodes {
			if node != nil {
				node.Stop()
			}
		}
		return nil, err
	}
	return nodes, nil
}

// kafkaJava returns a function that makes a command for one of Kafka's main classes.
func kafkaJava() (func(class string, args ...string) *exec.Cmd, error) {
	libs, err := filepath.Abs(filepath.Join(os.Getenv("KAFKA_HOME"), "libs"))
	if err != nil {
		return nil, err
	}
	if jars, _ := filepath.Glob(filepath.Join(libs, "kafka_*.jar")); len(jars) == 0 {
		return nil, fmt.Errorf("the Apache Kafka of KAFKA_HOME is %w: set it to an unpacked download of Kafka 4, "+
			"or run export KAFKA_HOME=$(scripts/kafka.sh)", ErrNotInstalled)
	}
	java := find(filepath.Join(os.Getenv("JAVA_HOME"), "bin", "java"), "java")
	if java == "" {
		return nil, fmt.Errorf("the Java 17 that Apache Kafka needs is %w (apt install default-jre-headless, "+
			"or brew install openjdk)", ErrNotInstalled)
	}
	return func(class string, args ...string) *exec.Cmd {
		// The quick compiler and the serial collector leave the cores to everything else that runs here.
		flags := []string{
			"-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djava.io.tmpdir=.",
			"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", filepath.Join(libs, "*"), class,
		}
		return exec.Command(java, append(flags, args...)...)
	}, nil
}

func (s *Server) advertisedListeners(internal string) string {
	return fmt.Sprintf("advertised.listeners=CLIENT://%s,INTERNAL://%s", cmp.Or(s.advertised, s.addr), internal)
}

func (s *Server) kafkaConfig(id int, internal string, controllers []string) string {
	voters := make([]string, len(controllers))
	for i, addr := range controllers {
		voters[i] = fmt.Sprint(i, "@", addr)
	}
	replicas := min(len(controllers), 3)
	inSync := max(replicas-1, 1)
	return fmt.Sprintf(`
node.id=%[1]d
process.roles=broker,controller
controller.quorum.voters=%[2]s
listeners=CLIENT://%[3]s,INTERNAL://%[4]s,CONTROLLER://%[5]s
listener.security.protocol.map=CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
inter.broker.listener.name=INTERNAL
controller.listener.names=CONTROLLER
log.dirs=data
default.replication.factor=%[6]d
offsets.topic.replication.factor=%[6]d
transaction.state.log.replication.factor=%[6]d
min.insync.replicas=%[7]d
transaction.state.log.min.isr=%[7]d

# These make a small node start, and take a dead one's place, sooner.
offsets.topic.num.partitions=3
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
log.cleaner.dedupe.buffer.size=4194304
broker.heartbeat.interval.ms=1000
broker.session.timeout.ms=6000

# On a busy machine the default, 2 s, starts one election after another.
controller.quorum.fetch.timeout.ms=4000
controller.quorum.election.timeout.ms=2000
`, id, strings.Join(voters, ","), s.addr, internal, controllers[id], replicas, inSync)
}
