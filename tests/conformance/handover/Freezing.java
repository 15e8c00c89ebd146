import java.time.Duration;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.streams.processor.internals.DefaultKafkaClientSupplier;

/**
 * The oracle's {@code run}, with clients that stop for good at the commit of a marked input. A kill
 * then finds two applications at the same point, which no timing could arrange.
 */
public final class Freezing extends DefaultKafkaClientSupplier {
    private static final String BEFORE = "freeze-before-commit";
    private static final String AFTER = "freeze-after-commit";

    private ConsumerRecord<?, ?> marked;

    public static void main(String[] args) throws Exception {
        Oracle.run(args, Freezing::new);
    }

    private static boolean has(ConsumerRecord<?, ?> record, String header) {
        return record.headers().lastHeader(header) != null;
    }

    @Override
    public Consumer<byte[], byte[]> getConsumer(Map<String, Object> config) {
        return new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer()) {
            @Override
            public ConsumerRecords<byte[], byte[]> poll(Duration timeout) {
                var records = super.poll(timeout);
                for (var record : records) {
                    if (has(record, BEFORE) || has(record, AFTER)) marked = record;
                }
                return records;
            }
        };
    }

    @Override
    public Producer<byte[], byte[]> getProducer(Map<String, Object> config) {
        return new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer()) {
            /** Set once the open transaction has the marked input. */
            private String application;

            @Override
            public void sendOffsetsToTransaction(Map<TopicPartition, OffsetAndMetadata> offsets, ConsumerGroupMetadata group) {
                super.sendOffsetsToTransaction(offsets, group);
                var next = marked == null ? null : offsets.get(new TopicPartition(marked.topic(), marked.partition()));
                if (next != null && next.offset() > marked.offset()) application = group.groupId();
            }

            @Override
            public void commitTransaction() {
                if (application == null || has(marked, AFTER)) super.commitTransaction();
                if (application == null) return;
                flush();
                System.out.println(Oracle.JSON.createObjectNode().put("application", application).put("frozen", true));
                while (true) LockSupport.park();
            }
        };
    }
}
