package interop

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
)

// java returns a command with the libraries that java.sh has fetched.
func java(t *testing.T, args ...string) *exec.Cmd {
	classPath := os.Getenv("TEST_JAVA_CLASSPATH")
	if classPath == "" {
		t.Skip("run java.sh for this")
	}
	cmd := exec.CommandContext(t.Context(), "java", append([]string{"-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp", classPath}, args...)...)
	cmd.Stderr = t.Output()
	return cmd
}

func TestSpring(t *testing.T) {
	for _, broker := range []string{"apache-kafka", "rabbitmq"} {
		t.Run(broker, func(t *testing.T) {
			producer := java(t, "java/Producers.java")
			url := testenv.URL(t, broker)
			r := start(t, process.Settings{BrokerURL: url})
			producer.Args = append(producer.Args, url, r.in, fmt.Sprint(events))
			require.NoError(t, producer.Run())
			r.awaitEachOnce()
		})
	}
}

// Two connectors in Kafka Connect read one outbox table, each through other converters.
// Half of the rows are in their snapshots, and half come through the log.
func TestDebezium(t *testing.T) {
	const jsonConverter, stringConverter = "org.apache.kafka.connect.json.JsonConverter", "org.apache.kafka.connect.storage.StringConverter"
	for name, connectors := range map[string][]string{
		"as it comes, and as a string": {
			"",
			"value.converter=" + stringConverter,
		},
		"expanded, and without a schema": {
			"transforms.outbox.table.expand.json.payload=true\nheader.converter=" + jsonConverter,
			"value.converter=" + jsonConverter + "\nvalue.converter.schemas.enable=false\n" +
				"transforms.outbox.table.fields.additional.placement=type:envelope:eventType",
		},
	} {
		t.Run(name, func(t *testing.T) {
			connect := java(t, "org.apache.kafka.connect.cli.ConnectStandalone")
			source := testenv.Own(t, embedded.Postgres)
			db := testenv.Open(t, source.URL)
			testenv.Exec(t, db, `ALTER SYSTEM SET wal_level = logical`)
			source.Crash()
			require.NoError(t, source.Restart(t.Context()))
			db = testenv.Open(t, source.URL)
			testenv.Exec(t, db, `
				CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb);
				CREATE PUBLICATION dbz_publication FOR TABLE outbox`)
			insert := func(from, to int) {
				testenv.Exec(t, db, `INSERT INTO outbox SELECT gen_random_uuid(), 'in', n % 10, 'Counter', jsonb_build_object('value', n)
					FROM generate_series($1::int, $2) n`, from, to)
			}
			insert(1, events/2)

			kafka := testenv.URL(t, "apache-kafka")
			r := start(t, process.Settings{BrokerURL: kafka, TopicFormats: []string{"in=debezium"}})
			dir := t.TempDir()
			write := func(name, text string) {
				path := filepath.Join(dir, name+".properties")
				require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
				connect.Args = append(connect.Args, path)
			}
			write("worker", fmt.Sprintf(workerProperties, kafkaHosts(kafka)[0], embedded.FreeAddr(), dir, jsonConverter))
			u, err := url.Parse(source.URL)
			require.NoError(t, err)
			password, _ := u.User.Password()
			for i, own := range connectors {
				name := fmt.Sprint("outbox", i)
				write(name, fmt.Sprintf(connectorProperties, name, u.Port(), u.User.Username(), password, u.Path[1:], r.in)+own)
			}
			require.NoError(t, connect.Start())
			t.Cleanup(func() { _ = connect.Wait() }) // The test's end kills it.

			testenv.AwaitValue(t, db, 2, `SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'`)
			insert(events/2+1, events)
			r.awaitEachOnce()
		})
	}
}

const workerProperties = `
bootstrap.servers=%s
listeners=http://%s
offset.storage.file.filename=%s/offsets
key.converter=%[4]s
value.converter=%[4]s
plugin.discovery=service_load
`

const connectorProperties = `
name=%[1]s
topic.prefix=%[1]s
slot.name=%[1]s
connector.class=io.debezium.connector.postgresql.PostgresConnector
plugin.name=pgoutput
database.hostname=127.0.0.1
database.port=%[2]s
database.user=%[3]s
database.password=%[4]s
database.dbname=%[5]s
table.include.list=public.outbox
transforms=outbox
transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
transforms.outbox.route.topic.replacement=%[6]s
transforms.outbox.table.fields.additional.placement=type:header:eventType
`
