import java.time.LocalDate;
import java.util.Arrays;
import java.util.List;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Repartitioned;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;

/** Each day's numbers of bids, of distinct bidders and of distinct auctions, in all and in three ranks of price. */
final class Totals {
    private static final long DAY_MILLIS = 86_400_000;
    /** A day has a count for each rank of each of these, in this order. */
    private static final List<String> COUNTED = List.of("bids", "bidders", "auctions");
    private static final List<String> RANKS = List.of("total", "rank1", "rank2", "rank3");

    static KStream<Long, byte[]> q15(Events events, State state) {
        return events.bids(Events.BidNumbers.class)
            .map((key, bid) -> KeyValue.pair(bid.dateTime / DAY_MILLIS, new long[] {rank(bid.price), bid.bidder, bid.auction}))
            .repartition(Repartitioned.with(Serdes.Long(), Formats.NUMBERS))
            .processValues(Increments::new, state.store(Increments.STORE, Formats.NUMBERS, Serdes.Integer()))
            .groupByKey()
            .reduce(Totals::sum, state.table("totals", Serdes.Long(), Formats.NUMBERS))
            .toStream().mapValues(Totals::row);
    }

    private static int rank(long price) {
        return price < 10_000 ? 1 : price < 1_000_000 ? 2 : 3;
    }

    private static long[] sum(long[] these, long[] those) {
        long[] sums = new long[these.length];
        Arrays.setAll(sums, i -> these[i] + those[i]);
        return sums;
    }

    private static byte[] row(long day, long[] counts) {
        var row = Formats.MAPPER.createObjectNode().put("day", LocalDate.ofEpochDay(day).toString());
        for (int i = 0; i < counts.length; i++) {
            row.put(RANKS.get(i % RANKS.size()) + "_" + COUNTED.get(i / RANKS.size()), counts[i]);
        }
        return Formats.encode(row);
    }

    /** Turns a bid's rank, bidder and auction into what the bid adds to each of its day's counts. */
    private static final class Increments extends ContextualFixedKeyProcessor<Long, long[], long[]> {
        static final String STORE = "seen";
        /** For each day and each bidder or auction, a bit for each rank that it has been counted in. */
        private KeyValueStore<long[], Integer> seen;

        @Override
        public void init(FixedKeyProcessorContext<Long, long[]> context) {
            super.init(context);
            seen = context.getStateStore(STORE);
        }

        @Override
        public void process(FixedKeyRecord<Long, long[]> record) {
            int rank = (int) record.value()[0];
            long[] increments = new long[COUNTED.size() * RANKS.size()];
            increments[0] = increments[rank] = 1;
            for (int counted = 1; counted < COUNTED.size(); counted++) {
                long[] key = {record.key(), counted, record.value()[counted]};
                Integer ranks = seen.get(key);
                if (ranks == null || (ranks & 1 << rank) == 0) {
                    seen.put(key, (ranks == null ? 0 : ranks) | 1 << rank);
                    increments[counted * RANKS.size()] = ranks == null ? 1 : 0;
                    increments[counted * RANKS.size() + rank] = 1;
                }
            }
            context().forward(record.withValue(increments));
        }
    }
}
