import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.databind.JavaType;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.KStream;

/** The input topic. A query names the smallest classes that have its columns, and the parser skips the others. */
record Events(StreamsBuilder builder, String topic) {
    /** One of the three is set. */
    static final class Event<P, A, B> {
        @JsonProperty("Person") public P person;
        @JsonProperty("Auction") public A auction;
        @JsonProperty("Bid") public B bid;
    }

    /** For a kind of event that the query does not read. */
    static final class Skipped { }

    static final class Person {
        public long id;
        public String name, city, state;
    }

    static class AuctionNumbers {
        public long id, initialBid, reserve, dateTime, expires, seller, category;
    }

    static final class Auction extends AuctionNumbers {
        public String itemName, description, extra;
    }

    static class BidNumbers {
        public long auction, bidder, price, dateTime;
    }

    static class ShortBid extends BidNumbers {
        public String extra;
    }

    static final class Bid extends ShortBid {
        public String channel, url;
    }

    <P, A, B> KStream<byte[], Event<P, A, B>> read(Class<P> person, Class<A> auction, Class<B> bid) {
        JavaType type = Formats.MAPPER.getTypeFactory().constructParametricType(Event.class, person, auction, bid);
        return builder.stream(topic, Consumed.with(Serdes.ByteArray(), Formats.json(type)));
    }

    <B> KStream<byte[], B> bids(Class<B> bid) {
        return read(Skipped.class, Skipped.class, bid).filter((key, event) -> event.bid != null).mapValues(event -> event.bid);
    }
}
