import java.util.List;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;

/**
 * The input topic, as a view for each kind of event.
 *
 * <p>The Kafka connector decodes every column that is declared, so only those that the query mentions are.
 */
final class Source {
    private record Kind(String field, String view, List<String> numbers, List<String> strings) { }

    private static final List<Kind> KINDS = List.of(
        new Kind("Person", "people", List.of("id"), List.of("name", "city", "state")),
        new Kind("Auction", "auctions", List.of("id", "initial_bid", "reserve", "date_time", "expires", "seller", "category"),
            List.of("item_name", "description", "extra")),
        new Kind("Bid", "bids", List.of("auction", "bidder", "price", "date_time"), List.of("channel", "url", "extra")));

    static void declare(TableEnvironment tables, TableDescriptor.Builder topic, String sql) {
        List<Kind> kinds = KINDS.stream().filter(it -> mentions(sql, it.view))
            .map(it -> new Kind(it.field, it.view, mentioned(sql, it.numbers), mentioned(sql, it.strings))).toList();
        Schema.Builder schema = Schema.newBuilder();
        for (Kind kind : kinds) {
            schema.column(kind.field, "ROW<" + columns(kind, "`%s` BIGINT", "`%s` STRING") + ">");
        }
        boolean isTimed = mentions(sql, "ts");
        if (isTimed) {
            // The suite's delay. Each partition has a watermark of its own, so a backlog makes no record late.
            schema.columnByMetadata("ts", "TIMESTAMP_LTZ(3)", "timestamp", true).watermark("ts", "ts - INTERVAL '4' SECOND");
        }
        tables.createTemporaryTable("events", topic.schema(schema.build()).build());
        for (Kind kind : kinds) {
            String column = "e." + kind.field + ".`%s`";
            tables.executeSql("CREATE TEMPORARY VIEW %s AS SELECT %s%s FROM events e WHERE e.%s IS NOT NULL"
                .formatted(kind.view, columns(kind, column, column), isTimed ? ", ts" : "", kind.field));
        }
    }

    private static String columns(Kind kind, String number, String string) {
        return Stream.concat(kind.numbers.stream().map(number::formatted), kind.strings.stream().map(string::formatted))
            .collect(Collectors.joining(", "));
    }

    private static List<String> mentioned(String sql, List<String> names) {
        return names.stream().filter(it -> mentions(sql, it)).toList();
    }

    private static boolean mentions(String sql, String name) {
        return Pattern.compile("\\b" + name + "\\b").matcher(sql).find();
    }
}
