import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Produced;

/**
 * Runs one query of Nexmark on Kafka Streams until it is killed. Its arguments are those of benches/src/nexmark/side.rs.
 *
 * <p>The system properties `tuned`, `memory` and `graceless` choose the variant, and `set.KEY` gives any other setting.
 */
public final class StreamsNexmark {
    public static void main(String[] args) {
        String query = args[0], broker = args[1], id = args[2], input = args[3], stateDir = args[4], commitMs = args[5];
        Duration grace = Duration.ofMillis(Boolean.getBoolean("graceless") ? 0 : Long.parseLong(args[6]));
        StreamsBuilder builder = new StreamsBuilder();
        define(query, new Events(builder, input), new State(builder, Boolean.getBoolean("memory"), grace), id);

        Properties settings = new Properties();
        settings.put("bootstrap.servers", broker);
        settings.put("application.id", id);
        settings.put("state.dir", stateDir);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("commit.interval.ms", commitMs);
        settings.put("producer.transaction.timeout.ms", 600_000);
        settings.put("producer.compression.type", "lz4");
        if (Boolean.getBoolean("tuned")) {
            settings.put("producer.batch.size", 256 << 10);
            settings.put("consumer.max.poll.records", 5000);
            settings.put("statestore.cache.max.bytes", 256 << 20);
        }
        System.getProperties().stringPropertyNames().stream().filter(it -> it.startsWith("set."))
            .forEach(it -> settings.put(it.substring("set.".length()), System.getProperty(it)));
        new KafkaStreams(builder.build(), settings).start();
    }

    private static void define(String query, Events events, State state, String output) {
        Produced<byte[], byte[]> unkeyed = Produced.with(Serdes.ByteArray(), Serdes.ByteArray());
        Produced<Long, byte[]> keyed = Produced.with(Serdes.Long(), Serdes.ByteArray());
        switch (query) {
            case "q0" -> Stateless.q0(events).to(output, unkeyed);
            case "q1" -> Stateless.q1(events).to(output, unkeyed);
            case "q2" -> Stateless.q2(events).to(output, unkeyed);
            case "q3" -> Joins.q3(events).to(output, keyed);
            case "q4" -> Joins.q4(events, state).to(output, keyed);
            case "q5" -> Windows.q5(events, state).to(output, keyed);
            case "q7" -> Windows.q7(events, state).to(output, keyed);
            case "q8" -> Windows.q8(events, state).to(output, keyed);
            case "q9" -> Joins.q9(events, state).to(output, keyed);
            case "q11" -> Windows.q11(events, state).to(output, keyed);
            case "q15" -> Totals.q15(events, state).to(output, keyed);
            case "q18" -> Rankings.q18(events, state).to(output, Produced.with(Formats.NUMBERS, Serdes.ByteArray()));
            case "q19" -> Rankings.q19(events, state).to(output, keyed);
            case "q20" -> Joins.q20(events).to(output, keyed);
            default -> throw new IllegalArgumentException("no such query: " + query);
        }
    }
}
