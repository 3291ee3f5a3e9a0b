import java.net.URI;
import java.util.Map;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.amqp.core.MessagePostProcessor;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.support.converter.JacksonJsonMessageConverter;
import org.springframework.amqp.support.postprocessor.GZipPostProcessor;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.support.serializer.JacksonJsonSerializer;

/** Sends each event twice with Spring. The arguments are the broker's URL, the topic and the number of events. */
public class Producers {
  public record Counter(String eventId, int value) {}

  public static void main(String[] args) {
    URI broker = URI.create(args[0]);
    int events = Integer.parseInt(args[2]);
    if (broker.getScheme().equals("kafka")) {
      toKafka(broker, args[1], events);
    } else {
      toRabbit(broker, args[1], events);
    }
  }

  /** Spring Kafka sends no id, so the event has its own. */
  static void toKafka(URI broker, String topic, int events) {
    var factory = new DefaultKafkaProducerFactory<String, Counter>(
        Map.of("bootstrap.servers", broker.getAuthority()), new StringSerializer(), new JacksonJsonSerializer<>());
    var template = new KafkaTemplate<>(factory);
    for (int n = 1; n <= events; n++) {
      template.send(topic, "key" + n % 10, new Counter("id" + n, n));
      template.send(topic, "key" + n % 10, new Counter("id" + n, n));
    }
    template.flush();
    factory.destroy();
  }

  /** The id is AMQP's message_id, and the second copy is compressed. */
  static void toRabbit(URI broker, String exchange, int events) {
    var factory = new CachingConnectionFactory(broker.getHost(), broker.getPort());
    factory.setUsername(broker.getUserInfo().split(":")[0]);
    factory.setPassword(broker.getUserInfo().split(":")[1]);
    var template = new RabbitTemplate(factory);
    template.setMessageConverter(new JacksonJsonMessageConverter());
    for (int n = 1; n <= events; n++) {
      String id = "id" + n;
      MessagePostProcessor withId = message -> {
        message.getMessageProperties().setMessageId(id);
        return message;
      };
      template.convertAndSend(exchange, "key" + n % 10, new Counter(null, n), withId);
      template.convertAndSend(exchange, "key" + n % 10, new Counter(null, n),
          message -> new GZipPostProcessor().postProcessMessage(withId.postProcessMessage(message)));
    }
    factory.destroy();
  }
}
