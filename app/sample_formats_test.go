package app_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/bufbuild/protocompile"
	"github.com/stretchr/testify/assert"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"example.com/millrace/internal/testenv"
)

var sampleTopics = []string{"checkouts", "orders", "payments"}

// sampleSchemas each fit all of the sample's events.
var sampleSchemas = map[string]sr.Schema{
	"avro": {Schema: `{"type":"record","name":"Event","fields":[
		{"name":"eventId","type":"string"},{"name":"type","type":"string"},
		{"name":"orderId","type":"string","default":""},{"name":"walletId","type":"string"},
		{"name":"amount","type":"long"},{"name":"reason","type":"string","default":""}]}`},
	"protobuf": {Type: sr.TypeProtobuf, Schema: sampleProto},
	"json":     {Type: sr.TypeJSON, Schema: `{"type":"object","properties":{"eventId":{},"type":{}}}`},
}

const sampleProto = `syntax = "proto3"; package shop;
	message CheckoutCompleted { string event_id = 1; string wallet_id = 2; int64 amount = 3; }
	message OrderPlaced { string event_id = 1; string wallet_id = 2; int64 amount = 3; string order_id = 4; }
	message PaymentCharged { string event_id = 1; string wallet_id = 2; int64 amount = 3; string order_id = 4; }
	message PaymentDeclined { string event_id = 1; string wallet_id = 2; int64 amount = 3; string order_id = 4; string reason = 5; }`

func TestTheSampleTakesTheRightMoneyUnderEveryFormat(t *testing.T) {
	t.Parallel()
	for _, broker := range []string{"apache-kafka", "rabbitmq"} {
		for _, name := range []string{
			"flat", "cloudevents", "cloudevents-binary", "masstransit", "watermill", "watermill-protobuf",
			"confluent avro", "confluent protobuf", "confluent json",
		} {
			t.Run(broker+" "+name, func(t *testing.T) {
				t.Parallel()
				format, language, _ := strings.Cut(name, " ")
				s, db := newShell(t, testenv.URL(t, broker))
				s = s.with("TOPIC_FORMATS=" + strings.Join(sampleTopics, "="+format+",") + "=" + format)
				if language != "" {
					s = s.withRegistry(sampleSchemas[language])
				}
				s.serve()
				testenv.Exec(t, db, `INSERT INTO wallets VALUES ('rich', 1000), ('poor', 25)`)

				var checkouts strings.Builder
				for n := range 20 {
					wallet := []string{"rich", "poor"}[n%2]
					fmt.Fprintf(&checkouts, `{"eventId":"c%d","type":"CheckoutCompleted","walletId":%q,"amount":10}`+"\n", n, wallet)
				}
				s.run(strings.Repeat(checkouts.String(), 2), "publish", "checkouts", "--key-field", "walletId")

				testenv.AwaitValue(t, db, true, `SELECT (SELECT count(*) >= 20 FROM orders WHERE status <> 'pending') OR EXISTS (TABLE millrace_dead_letters)`)
				s.awaitDrained("orders|payments")
				assert.Empty(t, testenv.Value[string](t, db, `SELECT coalesce(string_agg(DISTINCT reason, '; '), '') FROM millrace_dead_letters`))
				assert.Equal(t, "poor has 5: 2 paid, 8 declined; rich has 900: 10 paid, 0 declined", testenv.Value[string](t, db, `
					WITH counted AS MATERIALIZED (
						SELECT wallet_id AS id, count(*) FILTER (WHERE status = 'paid') AS paid, count(*) FILTER (WHERE status = 'declined') AS declined
						FROM orders GROUP BY 1),
					balances AS MATERIALIZED (TABLE wallets)
					SELECT string_agg(format('%s has %s: %s paid, %s declined', id, balance, paid, declined), '; ' ORDER BY id)
					FROM balances FULL JOIN counted USING (id)`))
				if broker == "apache-kafka" {
					assert.Equal(t, map[string]int{"OrderPlaced": 20, "PaymentCharged": 12, "PaymentDeclined": 8}, s.checkEmitted(format))
				}
			})
		}
	}
}

// withRegistry gives each of the sample's topics the schema.
func (s shell) withRegistry(schema sr.Schema) shell {
	registry := srfake.New()
	s.t.Cleanup(registry.Close)
	prefix := s.setting("TOPIC_PREFIX")
	for _, topic := range sampleTopics {
		registry.SeedSchema(prefix+topic+"-value", 1, 1, schema)
	}
	return s.with("SCHEMA_REGISTRY_URL=" + registry.URL())
}

// These stand for the types that protoc would generate. Watermill names a Protobuf event by its Go type.
type (
	CheckoutCompleted struct{ proto.Message }
	OrderPlaced       struct{ proto.Message }
	PaymentCharged    struct{ proto.Message }
	PaymentDeclined   struct{ proto.Message }
)

type generatedType struct {
	protoreflect.MessageType
	goValue proto.Message
}

func (g generatedType) Zero() protoreflect.Message { return generated{g.MessageType.Zero(), g.goValue} }

type generated struct {
	protoreflect.Message
	goValue proto.Message
}

func (g generated) Interface() proto.Message { return g.goValue }

// importSampleProto does what importing a generated package does.
func importSampleProto() {
	if strings.Contains(os.Getenv("TOPIC_FORMATS"), "watermill-protobuf") {
		registerSampleProto()
	}
}

var registerSampleProto = sync.OnceFunc(func() {
	source := protocompile.SourceAccessorFromMap(map[string]string{"shop.proto": sampleProto})
	compiler := protocompile.Compiler{Resolver: &protocompile.SourceResolver{Accessor: source}}
	files, err := compiler.Compile(context.Background(), "shop.proto")
	if err != nil {
		panic(err)
	}
	for i, goValue := range []proto.Message{CheckoutCompleted{}, OrderPlaced{}, PaymentCharged{}, PaymentDeclined{}} {
		dynamic := dynamicpb.NewMessageType(files[0].Messages().Get(i))
		if err := protoregistry.GlobalTypes.RegisterMessage(generatedType{dynamic, goValue}); err != nil {
			panic(err)
		}
	}
})
