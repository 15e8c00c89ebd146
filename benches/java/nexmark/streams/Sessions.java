import java.time.Duration;
import java.util.Arrays;
import java.util.Objects;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/**
 * Counts the bids in each bidder's sessions, and emits each session once.
 *
 * <p>A bid costs a get and a put. In the DSL it would cost a range scan, a delete and a put.
 */
final class Sessions extends ContextualProcessor<Long, byte[], Long, byte[]> {
    static final String STORE = "sessions";
    private static final long GAP = 10_000;
    /** A session is three numbers: the times of its first and its last bid, and its count. */
    private static final int FIRST = 0, LAST = 1, COUNT = 2, WIDTH = 3;

    private record Session(long bidder, long bidCount, long startTime, long endTime) { }

    private final long grace;
    /** Each bidder's open sessions, one after another. */
    private KeyValueStore<Long, long[]> open;

    Sessions(Duration grace) {
        this.grace = grace.toMillis();
    }

    @Override
    public void init(ProcessorContext<Long, byte[]> context) {
        super.init(context);
        open = context.getStateStore(STORE);
        // A sweep reads every open session, so it comes about once in a session's life.
        context.schedule(Duration.ofMillis(GAP + grace), PunctuationType.STREAM_TIME, this::emitClosed);
    }

    @Override
    public void process(Record<Long, byte[]> bid) {
        long time = bid.timestamp();
        if (isClosed(time, context().currentStreamTimeMs())) {
            return;
        }
        long[] before = Objects.requireNonNullElse(open.get(bid.key()), new long[0]);
        long[] after = new long[before.length + WIDTH];
        after[FIRST] = after[LAST] = time;
        after[COUNT] = 1;
        int length = WIDTH;
        for (int at = 0; at < before.length; at += WIDTH) {
            if (before[at + FIRST] - GAP <= time && time <= before[at + LAST] + GAP) {
                after[FIRST] = Math.min(after[FIRST], before[at + FIRST]);
                after[LAST] = Math.max(after[LAST], before[at + LAST]);
                after[COUNT] += before[at + COUNT];
            } else {
                System.arraycopy(before, at, after, length, WIDTH);
                length += WIDTH;
            }
        }
        open.put(bid.key(), Arrays.copyOf(after, length));
    }

    private boolean isClosed(long lastBid, long now) {
        return lastBid + GAP + grace < now;
    }

    private void emitClosed(long now) {
        try (var bidders = open.all()) {
            bidders.forEachRemaining(bidder -> {
                long[] sessions = bidder.value;
                int length = 0;
                for (int at = 0; at < sessions.length; at += WIDTH) {
                    if (isClosed(sessions[at + LAST], now)) {
                        var session = new Session(bidder.key, sessions[at + COUNT], sessions[at + FIRST], sessions[at + LAST] + GAP);
                        context().forward(new Record<>(bidder.key, Formats.encode(session), sessions[at + LAST]));
                    } else {
                        System.arraycopy(sessions, at, sessions, length, WIDTH);
                        length += WIDTH;
                    }
                }
                if (length < sessions.length) {
                    open.put(bidder.key, length == 0 ? null : Arrays.copyOf(sessions, length));
                }
            });
        }
    }
}
