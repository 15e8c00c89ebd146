import java.util.Arrays;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;

/** The workloads on Kafka Streams. Its arguments and its output are those of benches/src/job.rs. */
public final class StreamsSide {
    // There is one stream thread.
    private static long seen;
    private static long total;
    private static boolean copies;

    /**
     * Reports progress, and asks for the last commit rather than idle until its interval is over.
     * It also does the work of `map`, so that metering adds no node there.
     */
    private static final class Meter extends ContextualFixedKeyProcessor<byte[], byte[], byte[]> {
        @Override
        public void process(FixedKeyRecord<byte[], byte[]> record) {
            seen++;
            if (seen == total * 2 / 5) {
                System.out.println("warm " + seen);
            } else if (seen == total) {
                System.out.println("done");
                context().commit();
            }
            context().forward(copies ? record.withValue(record.value().clone()) : record);
        }
    }

    public static void main(String[] args) {
        copies = args[0].equals("map");
        String id = args[3];
        total = Arrays.stream(args).skip(5).mapToLong(Long::parseLong).sum();

        StreamsBuilder builder = new StreamsBuilder();
        KStream<byte[], byte[]> input =
            builder.stream("input", Consumed.with(Serdes.ByteArray(), Serdes.ByteArray())).processValues(Meter::new);
        if (copies) {
            input.to(id, Produced.with(Serdes.ByteArray(), Serdes.ByteArray()));
        } else {
            input.groupByKey().count().toStream().to(id, Produced.with(Serdes.ByteArray(), Serdes.Long()));
        }

        Properties settings = new Properties();
        settings.put("processing.guarantee", args[1]);
        settings.put("bootstrap.servers", args[2]);
        settings.put("application.id", id);
        settings.put("state.dir", args[4]);
        if (Boolean.getBoolean("tuned")) {
            settings.put("producer.batch.size", 256 << 10);
            settings.put("consumer.max.poll.records", 5000);
            settings.put("statestore.cache.max.bytes", 256 << 20);
        }
        new KafkaStreams(builder.build(), settings).start();
    }
}
