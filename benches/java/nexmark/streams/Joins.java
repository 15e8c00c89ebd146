import java.time.Duration;
import java.util.List;
import java.util.Set;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.processor.api.ContextualFixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;
import org.apache.kafka.streams.state.KeyValueStore;

/**
 * The queries that join auctions to their sellers or their bids.
 *
 * <p>The joins' own stores are always RocksDB: a lookup in an in-memory window store visits every timestamp of the window.
 */
final class Joins {
    private static final long CATEGORY = 10;
    /** The queries set no limit on the time between two partners. */
    private static final JoinWindows ANY_TIME = JoinWindows.ofTimeDifferenceWithNoGrace(Duration.ofDays(365));

    private static <L, R> StreamJoined<Long, L, R> byId(Serde<L> left, Serde<R> right) {
        return StreamJoined.with(Serdes.Long(), left, right);
    }

    static KStream<Long, byte[]> q3(Events events) {
        record Seller(String name, String city, String state) { }
        record Id(long id) { }
        Set<String> states = Set.of("or", "id", "ca");
        var input = events.read(Events.Person.class, Events.AuctionNumbers.class, Events.Skipped.class);
        KStream<Long, byte[]> people = input.filter((key, it) -> it.person != null && states.contains(it.person.state))
            .map((key, it) -> KeyValue.pair(it.person.id, Formats.encode(new Seller(it.person.name, it.person.city, it.person.state))));
        KStream<Long, Long> auctions = input.filter((key, it) -> it.auction != null && it.auction.category == CATEGORY)
            .map((key, it) -> KeyValue.pair(it.auction.seller, it.auction.id));
        return people.join(auctions, (seller, id) -> Formats.merge(seller, Formats.encode(new Id(id))),
            ANY_TIME, byId(Serdes.ByteArray(), Serdes.Long()));
    }

    static KStream<Long, byte[]> q4(Events events, State state) {
        record Average(long category, long average) { }
        var input = events.read(Events.Skipped.class, Events.AuctionNumbers.class, Events.BidNumbers.class);
        KStream<Long, long[]> auctions = input.filter((key, it) -> it.auction != null)
            .map((key, it) -> KeyValue.pair(it.auction.id, new long[] {it.auction.dateTime, it.auction.expires, it.auction.category}));
        KStream<Long, long[]> bids = input.filter((key, it) -> it.bid != null)
            .map((key, it) -> KeyValue.pair(it.bid.auction, new long[] {it.bid.dateTime, it.bid.price}));
        KStream<Long, long[]> categoriesAndPrices = auctions.join(bids,
            (auction, bid) -> isInTime(auction, bid) ? new long[] {auction[2], bid[1]} : null,
            ANY_TIME, byId(Formats.NUMBERS, Formats.NUMBERS));
        return categoriesAndPrices.filter((id, it) -> it != null).groupByKey()
            .reduce((best, next) -> next[1] > best[1] ? next : best, state.table("winning", Serdes.Long(), Formats.NUMBERS))
            .groupBy((id, it) -> KeyValue.pair(it[0], it[1]), Grouped.with(Serdes.Long(), Serdes.Long()))
            .aggregate(() -> new long[2],
                (category, price, sumAndCount) -> new long[] {sumAndCount[0] + price, sumAndCount[1] + 1},
                (category, price, sumAndCount) -> new long[] {sumAndCount[0] - price, sumAndCount[1] - 1},
                state.table("sums", Serdes.Long(), Formats.NUMBERS))
            .toStream()
            .mapValues((category, it) -> it[1] == 0 ? null : Formats.encode(new Average(category, it[0] / it[1])));
    }

    static KStream<Long, byte[]> q9(Events events, State state) {
        record WinningBid(long auction, long bidder, long price, long bidDateTime, String bidExtra) { }
        var input = events.read(Events.Skipped.class, Events.Auction.class, Events.ShortBid.class);
        KStream<Long, Formats.Row> auctions = input.filter((key, it) -> it.auction != null)
            .map((key, it) -> KeyValue.pair(it.auction.id, Formats.Row.of(it.auction, it.auction.dateTime, it.auction.expires)));
        KStream<Long, Formats.Row> bids = input.filter((key, it) -> it.bid != null).map((key, it) -> {
            var bid = new WinningBid(it.bid.auction, it.bid.bidder, it.bid.price, it.bid.dateTime, it.bid.extra);
            return KeyValue.pair(bid.auction, Formats.Row.of(bid, bid.bidDateTime, bid.price));
        });
        return auctions.join(bids, (auction, bid) -> List.of(auction, bid), ANY_TIME, byId(Formats.ROW, Formats.ROW))
            .filter((id, pair) -> isInTime(pair.get(0).numbers(), pair.get(1).numbers()))
            .processValues(NewWinners::new, state.store(NewWinners.STORE, Serdes.Long(), Formats.NUMBERS));
    }

    /** Passes on each auction and bid that beat those before them. Only the best bid's time and price are stored. */
    private static final class NewWinners extends ContextualFixedKeyProcessor<Long, List<Formats.Row>, byte[]> {
        static final String STORE = "winning";
        private KeyValueStore<Long, long[]> winning;

        @Override
        public void init(FixedKeyProcessorContext<Long, byte[]> context) {
            super.init(context);
            winning = context.getStateStore(STORE);
        }

        @Override
        public void process(FixedKeyRecord<Long, List<Formats.Row>> record) {
            Formats.Row auction = record.value().get(0), bid = record.value().get(1);
            long[] best = winning.get(record.key()), next = bid.numbers();
            if (best == null || next[1] > best[1] || next[1] == best[1] && next[0] < best[0]) {
                winning.put(record.key(), next);
                context().forward(record.withValue(Formats.merge(auction.json(), bid.json())));
            }
        }
    }

    static KStream<Long, byte[]> q20(Events events) {
        record Item(String itemName, String description, long initialBid, long reserve, long auctionDateTime,
            long expires, long seller, long category, String auctionExtra) { }
        var input = events.read(Events.Skipped.class, Events.Auction.class, Events.Bid.class);
        KStream<Long, byte[]> auctions = input.filter((key, it) -> it.auction != null && it.auction.category == CATEGORY)
            .mapValues(it -> it.auction)
            .map((key, it) -> KeyValue.pair(it.id, Formats.encode(new Item(
                it.itemName, it.description, it.initialBid, it.reserve, it.dateTime, it.expires, it.seller, it.category, it.extra))));
        KStream<Long, byte[]> bids = input.filter((key, it) -> it.bid != null)
            .map((key, it) -> KeyValue.pair(it.bid.auction, Formats.encode(it.bid)));
        return bids.join(auctions, (bid, item) -> Formats.merge(bid, item), ANY_TIME, byId(Serdes.ByteArray(), Serdes.ByteArray()));
    }

    /** An auction's numbers begin with its opening and its expiry, and a bid's with its time. */
    private static boolean isInTime(long[] auction, long[] bid) {
        return auction[0] <= bid[0] && bid[0] <= auction[1];
    }
}
