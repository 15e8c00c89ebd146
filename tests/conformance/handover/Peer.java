import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.time.Instant;
import java.util.*;
import java.util.concurrent.Future;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.IsolationLevel;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The handover's own client of the broker. It answers each line of JSON with one; broker.py describes them. */
public final class Peer {
    private static final ObjectMapper JSON = new ObjectMapper();
    private final Admin admin;
    private final KafkaProducer<String, String> producer;
    private final KafkaConsumer<byte[], byte[]> consumer;

    private Peer(String servers) {
        admin = Admin.create(Map.of("bootstrap.servers", servers));
        producer = new KafkaProducer<>(Map.of("bootstrap.servers", servers), new StringSerializer(), new StringSerializer());
        consumer = new KafkaConsumer<>(
                Map.of("bootstrap.servers", servers, "isolation.level", "read_committed", "fetch.max.wait.ms", 10),
                new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    public static void main(String[] args) throws Exception {
        System.getProperties().putIfAbsent("org.slf4j.simpleLogger.defaultLogLevel", "error");
        var peer = new Peer(args[0]);
        var in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var out = new PrintStream(System.out, true, UTF_8);
        for (String line = in.readLine(); line != null; line = in.readLine()) {
            JsonNode request = JSON.readTree(line);
            out.println(JSON.writeValueAsString(peer.answer(request.get(0).asText(), request.get(1))));
        }
    }

    private Object answer(String verb, JsonNode items) throws Exception {
        return switch (verb) {
            case "create" -> create(items);
            case "topics" -> admin.listTopics().names().get();
            case "produce" -> produce(items);
            case "committed" -> committed(items);
            case "ends" -> ends(items, IsolationLevel.READ_UNCOMMITTED);
            case "stable" -> ends(items, IsolationLevel.READ_COMMITTED);
            case "read" -> read(items);
            case "evict" -> evict(items);
            default -> throw new IllegalArgumentException(verb);
        };
    }

    private Object create(JsonNode topics) throws Exception {
        List<NewTopic> wanted = new ArrayList<>();
        topics.forEach(topic -> wanted.add(new NewTopic(topic.get(0).asText(), topic.get(1).asInt(), (short) 1)));
        return admin.createTopics(wanted).all().get();
    }

    private Object produce(JsonNode records) throws Exception {
        List<Future<?>> sent = new ArrayList<>();
        for (JsonNode it : records) {
            var record = new ProducerRecord<>(it.get("topic").asText(), (Integer) it.get("partition").numberValue(),
                    it.get("timestamp").asLong(), it.get("key").textValue(), it.get("value").textValue());
            if (it.hasNonNull("header")) record.headers().add(it.get("header").asText(), new byte[0]);
            sent.add(producer.send(record));
        }
        producer.flush();
        for (Future<?> delivery : sent) delivery.get();
        return null;
    }

    private Object committed(JsonNode groups) throws Exception {
        Map<String, ListConsumerGroupOffsetsSpec> wanted = new HashMap<>();
        groups.forEach(group -> wanted.put(group.asText(), new ListConsumerGroupOffsetsSpec()));
        List<Object> rows = new ArrayList<>();
        for (var offsets : admin.listConsumerGroupOffsets(wanted).all().get().values()) {
            offsets.forEach((at, offset) -> {
                if (offset != null) rows.add(List.of(at.topic(), at.partition(), offset.offset()));
            });
        }
        return rows;
    }

    private List<Long> ends(JsonNode partitions, IsolationLevel isolation) throws Exception {
        Map<TopicPartition, OffsetSpec> wanted = new LinkedHashMap<>();
        partitions.forEach(row -> wanted.put(partition(row), OffsetSpec.latest()));
        var found = admin.listOffsets(wanted, new ListOffsetsOptions(isolation)).all().get();
        return wanted.keySet().stream().map(at -> found.get(at).offset()).toList();
    }

    private Object read(JsonNode spans) throws TimeoutException {
        Map<TopicPartition, Long> ends = new HashMap<>();
        spans.forEach(span -> ends.put(partition(span), span.get(3).asLong()));
        consumer.assign(ends.keySet());
        for (JsonNode span : spans) {
            if (span.get(2).asLong() == 0) consumer.seekToBeginning(List.of(partition(span)));
            else consumer.seek(partition(span), span.get(2).asLong());
        }
        List<Object> rows = new ArrayList<>();
        Instant deadline = Instant.now().plusSeconds(60);
        while (ends.keySet().stream().anyMatch(at -> consumer.position(at) < ends.get(at))) {
            if (Instant.now().isAfter(deadline)) throw new TimeoutException("reading " + ends);
            for (var it : consumer.poll(Duration.ofMillis(20))) {
                rows.add(Arrays.asList(it.topic(), it.partition(), it.key(), it.value(), it.timestamp()));
            }
        }
        consumer.unsubscribe();
        return rows;
    }

    private Object evict(JsonNode groups) throws Exception {
        List<String> names = new ArrayList<>();
        groups.forEach(group -> names.add(group.asText()));
        for (var group : admin.describeConsumerGroups(names).all().get().values()) {
            if (group.members().isEmpty()) continue;
            admin.removeMembersFromConsumerGroup(group.groupId(), new RemoveMembersFromConsumerGroupOptions()).all().get();
        }
        return null;
    }

    private static TopicPartition partition(JsonNode row) {
        return new TopicPartition(row.get(0).asText(), row.get(1).asInt());
    }
}
