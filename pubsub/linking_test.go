package pubsub_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	_ "example.com/millrace/pubsub/all"
)

func TestASettingWhosePackageIsNotLinkedNamesTheImport(t *testing.T) {
	t.Parallel()
	for setting, missing := range map[string]string{
		"sql://":                         "sqlbroker",
		"kafka://h?client=watermill":     "kafka/watermill",
		"kafka://u:p@h?sasl=oauthbearer": "kafka/oauth",
		"amqp://h?client=watermill":      "rabbitmq/watermill",
		"masstransit":                    "format/masstransit",
		"debezium":                       "format/confluent",
		"kafka://h":                      "",
		"amqps://h":                      "",
	} {
		output, err := exec.CommandContext(t.Context(), "go", "run", "./testdata/few", setting).CombinedOutput()
		require.NoError(t, err, "%s", output)
		if missing == "" {
			assert.Equal(t, "<nil>", string(output), setting)
		} else {
			assert.Contains(t, string(output), `import _ "example.com/millrace/pubsub/`+missing+`"`, setting)
		}
	}
}

func TestABrokerLinksNoOtherClient(t *testing.T) {
	t.Parallel()
	for path, unwanted := range map[string]string{
		".":          `franz-go|amqp|watermill-sql`,
		"./format":   `avro|protobuf|franz-go`,
		"./kafka":    `sarama|watermill-kafka|oauth2|amqp|watermill-sql`,
		"./rabbitmq": `watermill-amqp|franz-go|watermill-sql`,
	} {
		linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", path).Output()
		require.NoError(t, err)
		assert.NotRegexp(t, unwanted, string(linked), path)
	}
}
