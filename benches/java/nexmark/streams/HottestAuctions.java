import java.time.Duration;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/**
 * Emits a task's auctions with the most bids in each hopping window, dated in the window's last millisecond.
 *
 * <p>It counts a bid once, in a pane as long as the hop. The DSL would count it in each of five windows.
 */
final class HottestAuctions extends ContextualProcessor<Long, byte[], Long, List<Formats.Row>> {
    static final String PANES = "panes", CLOSED = "closed";
    static final long HOP = 2_000;

    private record BidCount(long auction, long num) { }

    private final long grace;
    /** The number of bids, by a pane's start and an auction. */
    private KeyValueStore<long[], Long> panes;
    /** Its one value is the end of the last window that was emitted. */
    private KeyValueStore<Long, Long> closed;
    private long closedUntil;

    HottestAuctions(Duration grace) {
        this.grace = grace.toMillis();
    }

    @Override
    public void init(ProcessorContext<Long, List<Formats.Row>> context) {
        super.init(context);
        panes = context.getStateStore(PANES);
        closed = context.getStateStore(CLOSED);
        closedUntil = Objects.requireNonNullElse(closed.get(Windows.EVERYTHING), Windows.SIZE);
        context.schedule(Duration.ofMillis(HOP), PunctuationType.STREAM_TIME, now -> closeUntil(now - grace));
    }

    @Override
    public void process(Record<Long, byte[]> bid) {
        long[] key = {bid.timestamp() / HOP * HOP, bid.key()};
        if (key[0] >= firstOpenPane()) {
            panes.put(key, Objects.requireNonNullElse(panes.get(key), 0L) + 1);
        }
    }

    private long firstOpenPane() {
        return closedUntil + HOP - Windows.SIZE;
    }

    private void closeUntil(long time) {
        while (closedUntil + HOP <= time) {
            long end;
            try (var open = panes.range(new long[] {firstOpenPane()}, new long[] {time - HOP + 1})) {
                if (!open.hasNext()) {
                    return;
                }
                end = Math.max(closedUntil, open.next().key[0]) + HOP;
            }
            close(end);
        }
    }

    private void close(long end) {
        long start = end - Windows.SIZE;
        Map<Long, Long> counts = new HashMap<>();
        try (var window = panes.range(new long[] {start}, new long[] {end})) {
            window.forEachRemaining(pane -> {
                counts.merge(pane.key[1], pane.value, Long::sum);
                if (pane.key[0] == start) {
                    panes.put(pane.key, null);
                }
            });
        }
        long most = Collections.max(counts.values());
        List<Formats.Row> hottest = counts.entrySet().stream().filter(it -> it.getValue() == most)
            .map(it -> Formats.Row.of(new BidCount(it.getKey(), most), most)).toList();
        context().forward(new Record<>(Windows.EVERYTHING, hottest, end - 1));
        closedUntil = end;
        closed.put(Windows.EVERYTHING, end);
    }
}
