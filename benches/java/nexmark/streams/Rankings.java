import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.KStream;

/** The queries that keep the last or the highest bids. A row's one number is what it is ranked by. */
final class Rankings {
    private static final int TOP = 10;

    private record Rank(int rankNumber) { }

    private static final List<byte[]> RANKS = IntStream.rangeClosed(1, TOP).mapToObj(it -> Formats.encode(new Rank(it))).toList();

    static KStream<long[], byte[]> q18(Events events, State state) {
        return events.bids(Events.Bid.class)
            .map((key, bid) -> KeyValue.pair(new long[] {bid.bidder, bid.auction}, Formats.Row.of(bid, bid.dateTime)))
            .groupByKey(Grouped.with(Formats.NUMBERS, Formats.ROW))
            .reduce((last, next) -> next.numbers()[0] > last.numbers()[0] ? next : last, state.table("last", Formats.NUMBERS, Formats.ROW))
            .toStream().mapValues(row -> row.json());
    }

    static KStream<Long, byte[]> q19(Events events, State state) {
        return events.bids(Events.Bid.class)
            .map((key, bid) -> KeyValue.pair(bid.auction, Formats.Row.of(bid, bid.price)))
            .groupByKey(Grouped.with(Serdes.Long(), Formats.ROW))
            .<List<Formats.Row>>aggregate(ArrayList::new, (auction, bid, top) -> with(top, bid), state.table("top", Serdes.Long(), Formats.ROWS))
            .toStream().mapValues(top -> asArray(top));
    }

    private static List<Formats.Row> with(List<Formats.Row> top, Formats.Row bid) {
        int place = top.size();
        while (place > 0 && top.get(place - 1).numbers()[0] < bid.numbers()[0]) {
            place--;
        }
        List<Formats.Row> next = new ArrayList<>(top);
        next.add(place, bid);
        return next.subList(0, Math.min(next.size(), TOP));
    }

    private static byte[] asArray(List<Formats.Row> top) {
        ByteArrayOutputStream array = new ByteArrayOutputStream(top.size() * 300);
        for (int place = 0; place < top.size(); place++) {
            array.write(place == 0 ? '[' : ',');
            array.writeBytes(Formats.merge(top.get(place).json(), RANKS.get(place)));
        }
        array.write(']');
        return array.toByteArray();
    }
}
