import java.util.HashMap;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;

/**
 * Runs one query of Nexmark on Flink, embedded in this JVM, until it is killed. Its arguments are those of
 * benches/src/nexmark/side.rs.
 *
 * <p>The system properties `tuned` and `rocksdb` choose the variant, and `set.KEY` gives any other setting.
 */
public final class FlinkNexmark {
    public static void main(String[] args) throws Exception {
        Queries.Query query = Queries.named(args[0]);
        String broker = args[1], id = args[2], input = args[3], stateDir = args[4], commitInterval = args[5] + " ms";
        Map<String, String> settings = settings(query, id, stateDir, commitInterval);
        TableEnvironment tables = TableEnvironment.create(Configuration.fromMap(settings));
        Source.declare(tables, topic("kafka", broker, input, settings, "source:"), query.sql());

        Table results = tables.sqlQuery(query.sql());
        Schema.Builder schema = Schema.newBuilder();
        results.getResolvedSchema().getColumns().forEach(column -> schema.column(
            column.getName(), query.key().contains(column.getName()) ? column.getDataType().notNull() : column.getDataType()));
        TableDescriptor.Builder output = topic(query.key().isEmpty() ? "kafka" : "upsert-kafka", broker, id, settings, "sink:");
        if (!query.key().isEmpty()) {
            schema.primaryKey(query.key());
            output.option("key.format", "json");
        }
        results.executeInsert(output.schema(schema.build()).build()).await();
    }

    /** Flink's configuration, and with the prefixes `source:` and `sink:` the options of the two connectors. */
    private static Map<String, String> settings(Queries.Query query, String id, String stateDir, String commitInterval) {
        Map<String, String> settings = new HashMap<>();
        settings.put("parallelism.default", "1");
        settings.put("restart-strategy.type", "none");
        settings.put("rest.bind-address", "127.0.0.1");
        settings.put("table.local-time-zone", "UTC");
        settings.put("state.backend.type", Boolean.getBoolean("rocksdb") ? "rocksdb" : "hashmap");
        settings.put("execution.checkpointing.interval", commitInterval);
        settings.put("execution.checkpointing.dir", "file://" + stateDir + "/checkpoints");
        settings.put("source:scan.startup.mode", "earliest-offset");
        settings.put("source:properties.group.id", id);
        settings.put("source:properties.isolation.level", "read_committed");
        settings.put("sink:sink.delivery-guarantee", "exactly-once");
        settings.put("sink:sink.transactional-id-prefix", id + "-sink");
        // Flink's default of an hour is more than a broker allows.
        settings.put("sink:properties.transaction.timeout.ms", "600000");
        settings.put("sink:properties.compression.type", "lz4");
        if (Boolean.getBoolean("tuned")) {
            settings.put("pipeline.object-reuse", "true");
            settings.put("execution.checkpointing.incremental", "true");
            settings.put("taskmanager.memory.managed.size", "1 gb");
            settings.put("source:properties.max.poll.records", "5000");
            settings.put("sink:sink.transaction-naming-strategy", "POOLING");
            settings.put("sink:properties.batch.size", "262144");
            settings.put("sink:properties.linger.ms", "100");
            if (!query.key().isEmpty()) {
                settings.put("table.exec.mini-batch.enabled", "true");
                settings.put("table.exec.mini-batch.allow-latency", commitInterval);
                settings.put("table.exec.mini-batch.size", "50000");
                // With one subtask, no update overtakes another.
                settings.put("table.exec.sink.upsert-materialize", "NONE");
                settings.put("sink:sink.buffer-flush.max-rows", "50000");
                settings.put("sink:sink.buffer-flush.interval", commitInterval);
            }
        }
        System.getProperties().stringPropertyNames().stream().filter(it -> it.startsWith("set."))
            .forEach(it -> settings.put(it.substring("set.".length()), System.getProperty(it)));
        return settings;
    }

    private static TableDescriptor.Builder topic(String connector, String broker, String name, Map<String, String> settings, String prefix) {
        TableDescriptor.Builder topic = TableDescriptor.forConnector(connector)
            .option("properties.bootstrap.servers", broker).option("topic", name).option("value.format", "json");
        settings.forEach((key, value) -> {
            if (key.startsWith(prefix)) {
                topic.option(key.substring(prefix.length()), value);
            }
        });
        return topic;
    }
}
