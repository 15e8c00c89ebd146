import java.math.BigDecimal;
import org.apache.kafka.streams.kstream.KStream;

/** The queries that look at one bid at a time. */
final class Stateless {
    static KStream<byte[], byte[]> q0(Events events) {
        return events.bids(Events.ShortBid.class).mapValues(bid -> Formats.encode(bid));
    }

    static KStream<byte[], byte[]> q1(Events events) {
        record InEuros(long auction, long bidder, BigDecimal price, long dateTime, String extra) { }
        return events.bids(Events.ShortBid.class).mapValues(bid -> Formats.encode(
            new InEuros(bid.auction, bid.bidder, BigDecimal.valueOf(bid.price * 908, 3), bid.dateTime, bid.extra)));
    }

    static KStream<byte[], byte[]> q2(Events events) {
        record Price(long auction, long price) { }
        return events.bids(Events.BidNumbers.class).filter((key, bid) -> bid.auction % 123 == 0)
            .mapValues(bid -> Formats.encode(new Price(bid.auction, bid.price)));
    }
}
