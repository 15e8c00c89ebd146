// Records what the persistent window, session and versioned stores of Kafka Streams answer to
// random operations. To regenerate the data (seed 1, 8 cases of each kind):
//
//   java -cp "$(scripts/kafka/classpath)" tests/java/StoreCases.java 1 8 \
//     > tests/data/java-stores.jsonl
//
// A line is one case: {"kind", "retention", "size", "ops": [[name, arguments..., answer], ...]}.
// Answers are Java's, right or wrong; only the rows of "keys" and "all" are sorted. An exception is
// recorded as {"error": ...}. It is also reported on standard error, as is a backward query that is
// not the reverse of the forward one, and either makes the exit status 1.

import static java.time.Duration.ofMillis;
import static java.time.Instant.ofEpochMilli;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.function.Function;
import java.util.function.Supplier;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.streams.*;
import org.apache.kafka.streams.kstream.Windowed;
import org.apache.kafka.streams.kstream.internals.SessionWindow;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.*;

public final class StoreCases {
    private static final int OPERATIONS = 60;
    private static final String STORE = "store";
    private static final Serde<String> TEXT = Serdes.String();
    // In byte order. All are ASCII, so that is also the order of strings.
    private static final List<String> KEYS = List.of("", "a", "a\0", "aa", "ab", "b");
    private static final long[] RETENTIONS = {10, 100_000, 5_000, 200_000};
    private static boolean failed;

    private final String kind;
    private final String label;
    private final Random random;
    private final long retention;
    private final long size;
    private final List<List<Object>> ops = new ArrayList<>();
    private final List<Write> writes = new ArrayList<>();
    // The greatest time written so far, or before any write the time at which the case begins.
    private long now;

    private record Write(String key, long start, long time) {}

    private StoreCases(String kind, int index, long seed) {
        this.kind = kind;
        label = kind + " case " + index;
        random = new Random(seed);
        retention = RETENTIONS[index % RETENTIONS.length];
        boolean windows = kind.equals("window") || kind.equals("duplicates");
        size = windows ? pick(List.of(1L, retention / 2, retention)) : 0;
        now = pick(List.of(0L, retention, 120_000 - retention / 2));
    }

    public static void main(String[] args) throws Exception {
        System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "error");
        var seeds = new Random(Long.parseLong(args[0]));
        var json = new ObjectMapper();
        for (String kind : List.of("window", "duplicates", "session", "versioned")) {
            for (int index = 0; index < Integer.parseInt(args[1]); index++) {
                var line = new StoreCases(kind, index, seeds.nextLong()).run();
                System.out.println(json.writeValueAsString(line));
            }
        }
        System.exit(failed ? 1 : 0);
    }

    private Map<String, Object> run() throws Exception {
        var kept = ofMillis(retention);
        StoreBuilder<?> store = switch (kind) {
            case "session" -> Stores.sessionStoreBuilder(
                    Stores.persistentSessionStore(STORE, kept), TEXT, TEXT);
            case "versioned" -> Stores.versionedKeyValueStoreBuilder(
                    Stores.persistentVersionedKeyValueStore(STORE, kept), TEXT, TEXT);
            default -> Stores.windowStoreBuilder(Stores.persistentWindowStore(
                    STORE, kept, ofMillis(size), kind.equals("duplicates")), TEXT, TEXT);
        };
        var topology = new Topology()
                .addSource("source", TEXT.deserializer(), TEXT.deserializer(), "input")
                .addProcessor("owner", Idle::new, "source")
                .addStateStore(store.withCachingDisabled().withLoggingDisabled(), "owner");
        Path directory = Files.createTempDirectory("store-cases");
        var config = new Properties();
        config.put(StreamsConfig.STATE_DIR_CONFIG, directory.toString());
        try (var driver = new TopologyTestDriver(topology, config)) {
            while (ops.size() < OPERATIONS) {
                switch (kind) {
                    case "session" -> sessionStep(driver.getSessionStore(STORE));
                    case "versioned" -> versionedStep(driver.getVersionedKeyValueStore(STORE));
                    default -> windowStep(driver.getWindowStore(STORE));
                }
            }
        } finally {
            Utils.delete(directory.toFile());
        }
        var line = new LinkedHashMap<String, Object>();
        line.put("kind", kind);
        line.put("retention", retention);
        line.put("size", size);
        line.put("ops", ops);
        return line;
    }

    /** A store needs a processor to belong to. */
    private static final class Idle implements Processor<String, String, Void, Void> {
        @Override
        public void process(Record<String, String> record) {}
    }

    private void windowStep(WindowStore<String, String> store) {
        boolean duplicates = kind.equals("duplicates");
        Function<KeyValue<Long, String>, List<Object>> plain = e -> row(e.key, e.value);
        Function<KeyValue<Windowed<String>, String>, List<Object>> keyed =
                e -> row(e.key.key(), e.key.window().start(), e.value);
        int choice = random.nextInt(100);
        if (choice < 50) {
            Write at = write();
            String value = value(!duplicates);
            op(row("put", at.key, at.time, value), () -> {
                store.put(at.key, value, at.time);
                return null;
            });
        } else if (choice < 65 && !duplicates) {
            Write at = target();
            op(row("fetch", at.key, at.time), () -> store.fetch(at.key, at.time));
        } else if (choice < 84) {
            String key = target().key;
            long[] span = span();
            var from = ofEpochMilli(span[0]);
            var to = ofEpochMilli(span[1]);
            op(row("range", key, span[0], span[1]), () -> mirrored(
                    rows(store.fetch(key, from, to), plain),
                    rows(store.backwardFetch(key, from, to), plain)));
        } else if (choice < 94) {
            String[] keys = keyRange();
            long[] span = span();
            op(row("keys", keys[0], keys[1], span[0], span[1]),
                    () -> sorted(rows(store.fetch(keys[0], keys[1], span[0], span[1]), keyed), 1));
        } else {
            op(row("all"), () -> sorted(rows(store.all(), keyed), 1));
        }
    }

    private void sessionStep(SessionStore<String, String> store) {
        Function<KeyValue<Windowed<String>, String>, List<Object>> plain =
                e -> row(e.key.window().start(), e.key.window().end(), e.value);
        Function<KeyValue<Windowed<String>, String>, List<Object>> keyed =
                e -> row(e.key.key(), e.key.window().start(), e.key.window().end(), e.value);
        int choice = random.nextInt(100);
        if (choice < 50) {
            Write at = write();
            String value = value(true);
            var session = new Windowed<>(at.key, new SessionWindow(at.start, at.time));
            op(row("put", at.key, at.start, at.time, value), () -> {
                if (value == null) {
                    store.remove(session);
                } else {
                    store.put(session, value);
                }
                return null;
            });
        } else if (choice < 65) {
            Write at = target();
            op(row("fetch", at.key, at.start, at.time),
                    () -> store.fetchSession(at.key, at.start, at.time));
        } else if (choice < 87) {
            String key = target().key;
            long[] span = span();
            op(row("find", key, span[0], span[1]), () -> mirrored(
                    rows(store.findSessions(key, span[0], span[1]), plain),
                    rows(store.backwardFindSessions(key, span[0], span[1]), plain)));
        } else {
            String[] keys = keyRange();
            long[] span = span();
            op(row("keys", keys[0], keys[1], span[0], span[1]), () -> sorted(
                    rows(store.findSessions(keys[0], keys[1], span[0], span[1]), keyed), 2, 1));
        }
    }

    private void versionedStep(VersionedKeyValueStore<String, String> store) {
        Function<VersionedRecord<String>, List<Object>> plain =
                r -> r == null ? null : row(r.value(), r.timestamp());
        int choice = random.nextInt(100);
        if (choice < 48) {
            Write at = write();
            String value = value(true);
            op(row("put", at.key, at.time, value), () -> store.put(at.key, value, at.time));
        } else if (choice < 56) {
            Write at = write();
            op(row("delete", at.key, at.time), () -> plain.apply(store.delete(at.key, at.time)));
        } else if (choice < 66) {
            String key = target().key;
            op(row("get", key), () -> plain.apply(store.get(key)));
        } else {
            Write at = target();
            long time = random.nextBoolean() ? near(at.time) : time();
            op(row("as_of", at.key, time), () -> {
                var r = store.get(at.key, time);
                return r == null ? null : row(r.value(), r.timestamp(), r.validTo().orElse(null));
            });
        }
    }

    private void op(List<Object> op, Supplier<Object> answer) {
        try {
            op.add(answer.get());
        } catch (RuntimeException e) {
            report(e.toString());
            op.add(Map.of("error", e.toString()));
        }
        ops.add(op);
    }

    private List<List<Object>> mirrored(List<List<Object>> forward, List<List<Object>> backward) {
        Collections.reverse(backward);
        if (!forward.equals(backward)) {
            report("forward gives " + forward + ", but backward, reversed, gives " + backward);
        }
        return forward;
    }

    private void report(String problem) {
        System.err.println(label + ", operation " + ops.size() + ": " + problem);
        failed = true;
    }

    /** Where to write: ahead of everything so far, or at some other time of interest. */
    private Write write() {
        Write at = random.nextInt(5) < 2 ? fresh(now + random.nextLong(retention / 2)) : target();
        now = Math.max(now, at.time);
        writes.add(at);
        return at;
    }

    /** The key and times of a recent write, or new ones. */
    private Write target() {
        return writes.isEmpty() || random.nextBoolean() ? fresh(time()) : recent();
    }

    private Write recent() {
        return pick(writes.subList(Math.max(0, writes.size() - 10), writes.size()));
    }

    private Write fresh(long time) {
        long length = pick(List.of(0L, 1L, random.nextLong(2 * retention)));
        return new Write(pick(KEYS), Math.max(0, time - length), time);
    }

    private long time() {
        return Math.max(0, switch (random.nextInt(10)) {
            case 0, 1, 2, 3 -> near(now - retention);
            case 4, 5 -> near(writes.isEmpty() ? now : recent().time);
            case 6 -> near(writes.isEmpty() ? now : recent().start);
            case 7 -> now - random.nextLong(3 * retention);
            default -> now - random.nextLong(retention);
        });
    }

    private long near(long time) {
        return Math.max(0, time + random.nextInt(3) - 1);
    }

    /** Two times, now and then in the wrong order. */
    private long[] span() {
        long from = random.nextInt(4) == 0 ? 0 : time();
        long to = random.nextInt(3) == 0 ? now + random.nextLong(retention) : time();
        return from > to && random.nextInt(4) > 0 ? new long[] {to, from} : new long[] {from, to};
    }

    /** Two keys, now and then in the wrong order. Null leaves an end open. */
    private String[] keyRange() {
        String[] keys = {pick(KEYS), pick(KEYS)};
        if (random.nextInt(8) > 0) {
            Arrays.sort(keys);
        }
        Arrays.setAll(keys, end -> random.nextInt(4) == 0 ? null : keys[end]);
        return keys;
    }

    private String value(boolean nullable) {
        int choice = random.nextInt(12);
        return choice < 2 && nullable ? null : choice == 2 ? "" : "v" + ops.size();
    }

    private <T> T pick(List<T> choices) {
        return choices.get(random.nextInt(choices.size()));
    }

    private static List<Object> row(Object... cells) {
        return new ArrayList<>(Arrays.asList(cells));
    }

    private static <K> List<List<Object>> rows(
            KeyValueIterator<K, String> entries, Function<KeyValue<K, String>, List<Object>> row) {
        try (entries) {
            var rows = new ArrayList<List<Object>>();
            entries.forEachRemaining(entry -> rows.add(row.apply(entry)));
            return rows;
        }
    }

    /** Sorts by key and then by the given columns of times. Ties keep their order. */
    private static List<List<Object>> sorted(List<List<Object>> rows, int... columns) {
        Comparator<List<Object>> order = Comparator.comparing(row -> (String) row.get(0));
        for (int column : columns) {
            order = order.thenComparing(row -> (Long) row.get(column));
        }
        rows.sort(order);
        return rows;
    }
}
