import java.util.Arrays;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.LagInfo;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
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

    public static void main(String[] args) throws InterruptedException {
        copies = args[0].equals("map");
        String id = args[3];
        boolean failover = args[0].equals("failover");
        total = failover ? Integer.MAX_VALUE : Arrays.stream(args).skip(5).filter(it -> !it.startsWith("--")).mapToLong(Long::parseLong).sum();
        String topic = Arrays.stream(args).filter(it -> it.startsWith("--input=")).findAny().orElseThrow().split("=")[1];

        StreamsBuilder builder = new StreamsBuilder();
        KStream<byte[], byte[]> input =
            builder.stream(topic, Consumed.with(Serdes.ByteArray(), Serdes.ByteArray())).processValues(Meter::new);
        if (copies) {
            input.to(id, Produced.with(Serdes.ByteArray(), Serdes.ByteArray()));
        } else {
            input.groupByKey().count(Materialized.as("counts")).toStream().to(id, Produced.with(Serdes.ByteArray(), Serdes.Long()));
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
        if (failover) {
            settings.put("num.standby.replicas", 1);
            settings.put("session.timeout.ms", 10_000);
            settings.put("heartbeat.interval.ms", 500);
        }
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.start();
        if (failover) {
            reportUntilTerminated(streams);
        }
    }

    /** By default a close does not leave the group, and so would take a session too. */
    private static void reportUntilTerminated(KafkaStreams streams) throws InterruptedException {
        CloseOptions leaving = CloseOptions.groupMembershipOperation(CloseOptions.GroupMembershipOperation.LEAVE_GROUP);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(leaving)));
        while (true) {
            String status = "0 0 0";
            if (streams.state() == KafkaStreams.State.RUNNING) {
                int active = streams.metadataForLocalThreads().stream().mapToInt(it -> it.activeTasks().size()).sum();
                var lags = streams.allLocalStorePartitionLags().values().stream()
                    .flatMap(it -> it.values().stream()).mapToLong(LagInfo::offsetLag).summaryStatistics();
                status = active + " " + lags.getCount() + " " + Math.max(lags.getMax(), 0);
            }
            System.out.println("status " + status);
            Thread.sleep(500);
        }
    }
}
