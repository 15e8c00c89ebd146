import java.time.Duration;
import java.util.List;
import java.util.stream.Stream;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Reducer;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.kstream.Suppressed;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.kstream.Windowed;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/** The queries that give a final result for each window of time. */
final class Windows {
    static final long SIZE = 10_000;
    /** The key of what all goes to one task. */
    static final long EVERYTHING = 0;

    static KStream<Long, byte[]> q5(Events events, State state) {
        KStream<Long, List<Formats.Row>> hottestOfEachTask = events.bids(Events.BidNumbers.class)
            .map((key, bid) -> KeyValue.pair(bid.auction, new byte[0]))
            .repartition(Repartitioned.with(Serdes.Long(), Serdes.ByteArray()))
            .process(() -> new HottestAuctions(state.grace()),
                state.store(HottestAuctions.PANES, Formats.NUMBERS, Serdes.Long()),
                state.store(HottestAuctions.CLOSED, Serdes.Long(), Serdes.Long()));
        return finalResults(hottestOfEachTask, 1, Formats.ROWS, HottestAuctions.HOP, Windows::highest, state)
            .flatMap((window, rows) -> results(rows));
    }

    static KStream<Long, byte[]> q7(Events events, State state) {
        KStream<Long, List<Formats.Row>> candidates = events.bids(Events.ShortBid.class)
            .process(Candidates::new, state.store(Candidates.STORE, Serdes.Long(), Formats.NUMBERS));
        return finalResults(candidates, 1, Formats.ROWS, SIZE, Candidates::remaining, state).flatMap((window, rows) -> {
            long highest = Candidates.highestWithin(rows);
            return results(rows.stream().filter(it -> it.numbers()[0] == highest).toList());
        });
    }

    /**
     * Passes on the bids that are the highest so far of their window and their partition. A bid in the millisecond
     * after a window is reported with it too if it equals the window's highest, so that is always passed on.
     * A row's numbers are its price and whether it is such a bid.
     */
    private static final class Candidates extends ContextualProcessor<byte[], Events.ShortBid, Long, List<Formats.Row>> {
        static final String STORE = "highest-so-far";
        private static final long WITHIN = 0, AFTER = 1;
        /** The latest window's start, and its highest price. */
        private KeyValueStore<Long, long[]> latest;

        @Override
        public void init(ProcessorContext<Long, List<Formats.Row>> context) {
            super.init(context);
            latest = context.getStateStore(STORE);
        }

        @Override
        public void process(Record<byte[], Events.ShortBid> record) {
            Events.ShortBid bid = record.value();
            long start = bid.dateTime / SIZE * SIZE;
            if (bid.dateTime == start) {
                context().forward(new Record<>(EVERYTHING, List.of(Formats.Row.of(bid, bid.price, AFTER)), start - 1));
            }
            long[] best = latest.get(EVERYTHING);
            if (best == null || best[0] != start || best[1] <= bid.price) {
                latest.put(EVERYTHING, new long[] {start, bid.price});
                context().forward(new Record<>(EVERYTHING, List.of(Formats.Row.of(bid, bid.price, WITHIN)), bid.dateTime));
            }
        }

        static long highestWithin(List<Formats.Row> rows) {
            return rows.stream().filter(it -> it.numbers()[1] == WITHIN).mapToLong(it -> it.numbers()[0]).max().orElse(-1);
        }

        static List<Formats.Row> remaining(List<Formats.Row> these, List<Formats.Row> those) {
            List<Formats.Row> all = Stream.concat(these.stream(), those.stream()).toList();
            long highest = highestWithin(all);
            return all.stream().filter(it -> it.numbers()[0] >= highest).toList();
        }
    }

    /** What is known of a person in one window. The name is null unless they joined in it. */
    record Newcomer(String name, boolean sells) { }

    static KStream<Long, byte[]> q8(Events events, State state) {
        record NewSeller(long id, String name, long startTime) { }
        KStream<Long, Newcomer> people = events.read(Events.Person.class, Events.AuctionNumbers.class, Events.Skipped.class)
            .filter((key, it) -> it.bid == null)
            .map((key, it) -> it.person != null
                ? KeyValue.pair(it.person.id, new Newcomer(it.person.name, false))
                : KeyValue.pair(it.auction.seller, new Newcomer(null, true)));
        Reducer<Newcomer> both = (one, other) -> new Newcomer(one.name != null ? one.name : other.name, one.sells || other.sells);
        return finalResults(people, 4, Formats.json(Newcomer.class), SIZE, both, state)
            .filter((window, it) -> it.name != null && it.sells)
            .map((window, it) -> KeyValue.pair(window.key(), Formats.encode(new NewSeller(window.key(), it.name, window.window().start()))));
    }

    static KStream<Long, byte[]> q11(Events events, State state) {
        return events.bids(Events.BidNumbers.class)
            .map((key, bid) -> KeyValue.pair(bid.bidder, new byte[0]))
            .repartition(Repartitioned.with(Serdes.Long(), Serdes.ByteArray()))
            .process(() -> new Sessions(state.grace()), state.store(Sessions.STORE, Serdes.Long(), Formats.NUMBERS));
    }

    /** Reduces each key's values in tumbling windows, and emits each window once. */
    private static <V> KStream<Windowed<Long>, V> finalResults(
            KStream<Long, V> stream, int partitions, Serde<V> serde, long size, Reducer<V> reducer, State state) {
        return stream.repartition(Repartitioned.with(Serdes.Long(), serde).withNumberOfPartitions(partitions))
            .groupByKey()
            .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMillis(size), state.grace()))
            .reduce(reducer, state.table("windows", Serdes.Long(), serde))
            // `EmitStrategy.onWindowClose` looks for closed windows once a second at most, and so misses the last ones.
            .suppress(Suppressed.untilWindowCloses(Suppressed.BufferConfig.unbounded()))
            .toStream();
    }

    /** The rows of both lists that have the highest number. Within each list, the numbers are equal. */
    private static List<Formats.Row> highest(List<Formats.Row> these, List<Formats.Row> those) {
        int order = Long.compare(these.get(0).numbers()[0], those.get(0).numbers()[0]);
        return order > 0 ? these : order < 0 ? those : Stream.concat(these.stream(), those.stream()).toList();
    }

    private static List<KeyValue<Long, byte[]>> results(List<Formats.Row> rows) {
        return rows.stream().map(row -> KeyValue.pair(EVERYTHING, row.json())).toList();
    }
}
