import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;

/** Reads a topic as a Kafka Streams application. Arguments: broker, application id, topic, state directory. */
public final class Bystander {
    public static void main(String[] args) {
        StreamsBuilder builder = new StreamsBuilder();
        builder.stream(args[2], Consumed.with(Serdes.ByteArray(), Serdes.ByteArray())).foreach((key, value) -> { });
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("application.id", args[1]);
        settings.put("state.dir", args[3]);
        settings.put("commit.interval.ms", 100);
        settings.put("session.timeout.ms", 3000);
        settings.put("heartbeat.interval.ms", 500);
        new KafkaStreams(builder.build(), settings).start();
    }
}
