import java.time.Duration;
import java.util.Arrays;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.CloseOptions;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.LagInfo;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.kstream.WindowedSerdes;
import org.apache.kafka.streams.processor.StateRestoreListener;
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

    private static String option(String[] args, String name) {
        return Arrays.stream(args).filter(it -> it.startsWith(name + "=")).findAny().orElseThrow().substring(name.length() + 1);
    }

    private static <K> Produced<K, Long> counts(Serde<K> key) {
        return Produced.with(key, Serdes.Long());
    }

    private static byte[] otherKey(byte[] key) {
        byte[] other = key.clone();
        other[key.length - 1] = key[key.length - 2];
        other[key.length - 2] = key[key.length - 1];
        return other;
    }

    private static StreamsBuilder topology(String[] args) {
        String output = args[3], other = option(args, "--other");
        Duration window = Duration.ofSeconds(60), reach = Duration.ofSeconds(10);
        StreamsBuilder builder = new StreamsBuilder();
        KStream<byte[], byte[]> input = builder.<byte[], byte[]>stream(option(args, "--input")).processValues(Meter::new);
        switch (args[0]) {
            case "map", "latency" -> input.to(output);
            case "window" -> input.groupByKey().windowedBy(TimeWindows.ofSizeAndGrace(window, reach))
                .count(Materialized.as("counts")).toStream().to(output, counts(WindowedSerdes.timeWindowedSerdeFrom(byte[].class, window.toMillis())));
            // With a grace shorter than the input, it would drop most of it as late.
            case "rekey-window" -> input.selectKey((key, value) -> otherKey(key)).repartition(Repartitioned.as("moved"))
                .processValues(Meter::new).groupByKey().windowedBy(TimeWindows.ofSizeAndGrace(window, Duration.ofDays(1)))
                .count(Materialized.as("counts")).toStream().to(output, counts(WindowedSerdes.timeWindowedSerdeFrom(byte[].class, window.toMillis())));
            case "table-join" -> input.join(builder.<byte[], byte[]>table(other), (value, row) -> row).to(output);
            case "stream-join" -> input.join(builder.<byte[], byte[]>stream(other).processValues(Meter::new),
                (left, right) -> right, JoinWindows.ofTimeDifferenceAndGrace(reach, reach)).to(output);
            default -> input.groupByKey().count(Materialized.as("counts")).toStream().to(output, counts(Serdes.ByteArray()));
        }
        return builder;
    }

    public static void main(String[] args) throws InterruptedException {
        copies = args[0].equals("map") || args[0].equals("latency");
        String id = args[3];
        boolean failover = args[0].equals("failover"), restore = args[0].equals("restore");
        total = Arrays.stream(args).skip(5).filter(it -> !it.startsWith("--")).mapToLong(Long::parseLong).sum();
        total = failover || restore ? Integer.MAX_VALUE : total + Long.parseLong(option(args, "--other-records"));
        StreamsBuilder builder = topology(args);

        Properties settings = new Properties();
        settings.put("processing.guarantee", args[1]);
        settings.put("bootstrap.servers", args[2]);
        settings.put("application.id", id);
        settings.put("state.dir", args[4]);
        settings.put("default.key.serde", Serdes.ByteArraySerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        settings.put("enable.transactional.statestores", Boolean.getBoolean("transactional"));
        Arrays.stream(args).filter(it -> it.startsWith("--set=")).map(it -> it.split("=", 3))
            .forEach(setting -> settings.put(setting[1], setting[2]));
        if (restore) {
            settings.put("session.timeout.ms", 6000);
            settings.put("heartbeat.interval.ms", 500);
        }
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
        if (restore) {
            reportRestores(streams);
        }
        streams.start();
        if (failover) {
            reportUntilTerminated(streams);
        }
    }

    private static void reportRestores(KafkaStreams streams) {
        AtomicBoolean begun = new AtomicBoolean();
        Runnable begin = () -> {
            if (!begun.getAndSet(true)) {
                System.out.println("restoring");
            }
        };
        streams.setGlobalStateRestoreListener(new StateRestoreListener() {
            public void onRestoreStart(TopicPartition log, String store, long from, long to) {
                begin.run();
            }

            public void onBatchRestored(TopicPartition log, String store, long offset, long records) { }

            public void onRestoreEnd(TopicPartition log, String store, long records) { }
        });
        streams.setStateListener((now, before) -> {
            if (now == KafkaStreams.State.RUNNING) {
                begin.run();
                System.out.println("running");
            }
        });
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
