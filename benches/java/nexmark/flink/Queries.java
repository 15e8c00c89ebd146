import java.util.List;

/** The queries, over the views `people`, `auctions` and `bids`. Their column `ts` is `date_time` as a time attribute. */
final class Queries {
    /** An updating query has the columns that identify a row as its key. One that only appends has none. */
    record Query(String sql, List<String> key) {
        Query(String sql, String... key) {
            this(sql, List.of(key));
        }
    }

    static Query named(String name) {
        return switch (name) {
            case "q0" -> new Query("SELECT auction, bidder, price, date_time, extra FROM bids");
            case "q1" -> new Query("SELECT auction, bidder, price * 0.908 AS price, date_time, extra FROM bids");
            case "q2" -> new Query("SELECT auction, price FROM bids WHERE auction % 123 = 0");
            case "q3" -> new Query("""
                SELECT name, city, state, a.id
                FROM people p JOIN auctions a ON a.seller = p.id
                WHERE category = 10 AND state IN ('or', 'id', 'ca')""");
            case "q4" -> new Query("""
                WITH winning AS (
                  SELECT category, MAX(price) AS price
                  FROM auctions a JOIN bids b ON b.auction = a.id AND b.date_time BETWEEN a.date_time AND a.expires
                  GROUP BY a.id, category)
                SELECT category, AVG(price) AS average FROM winning GROUP BY category""", "category");
            // Joining on both bounds of the window makes it a window join, whose state is dropped with the window.
            case "q5" -> new Query("""
                WITH counts AS (
                  SELECT window_start, window_end, auction, COUNT(*) AS num
                  FROM HOP(TABLE bids, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '10' SECOND)
                  GROUP BY window_start, window_end, auction),
                highest AS (SELECT window_start, window_end, MAX(num) AS num FROM counts GROUP BY window_start, window_end)
                SELECT c.auction, c.num
                FROM counts c JOIN highest h ON c.window_start = h.window_start AND c.window_end = h.window_end AND c.num = h.num""");
            // Bounds on both time attributes make it an interval join, which forgets old bids. `window_time` is a window's last millisecond.
            case "q7" -> new Query("""
                WITH highest AS (
                  SELECT window_time, MAX(price) AS price
                  FROM TUMBLE(TABLE bids, DESCRIPTOR(ts), INTERVAL '10' SECOND)
                  GROUP BY window_start, window_end, window_time)
                SELECT auction, b.price, bidder, date_time, extra
                FROM bids b JOIN highest h ON b.price = h.price
                  AND b.ts BETWEEN h.window_time - INTERVAL '9.999' SECOND AND h.window_time + INTERVAL '0.001' SECOND""");
            case "q8" -> new Query("""
                WITH joined AS (
                  SELECT window_start, window_end, id, name
                  FROM TUMBLE(TABLE people, DESCRIPTOR(ts), INTERVAL '10' SECOND)
                  GROUP BY window_start, window_end, id, name),
                selling AS (
                  SELECT window_start, window_end, seller
                  FROM TUMBLE(TABLE auctions, DESCRIPTOR(ts), INTERVAL '10' SECOND)
                  GROUP BY window_start, window_end, seller)
                SELECT id, name, CAST(TIMESTAMPDIFF(SECOND, TIMESTAMP '1970-01-01 00:00:00', j.window_start) AS BIGINT) * 1000 AS start_time
                FROM joined j JOIN selling s ON j.window_start = s.window_start AND j.window_end = s.window_end AND id = seller""");
            case "q9" -> new Query("""
                WITH ranked AS (
                  SELECT a.*, auction, bidder, price, b.date_time AS bid_date_time, b.extra AS bid_extra,
                    ROW_NUMBER() OVER (PARTITION BY id ORDER BY price DESC, b.date_time) AS place
                  FROM auctions a JOIN bids b ON b.auction = a.id AND b.date_time BETWEEN a.date_time AND a.expires)
                SELECT id, item_name, description, initial_bid, reserve, date_time, expires, seller, category, extra,
                  auction, bidder, price, bid_date_time, bid_extra
                FROM ranked WHERE place = 1""", "id");
            case "q11" -> new Query("""
                SELECT bidder, COUNT(*) AS bid_count, MIN(date_time) AS start_time, MAX(date_time) + 10000 AS end_time
                FROM bids GROUP BY bidder, SESSION(ts, INTERVAL '10' SECOND)""");
            case "q15" -> new Query("SELECT CAST(ts AS DATE) AS `day`, %s, %s, %s FROM bids GROUP BY CAST(ts AS DATE)".formatted(
                countsByPrice("*", "bids"), countsByPrice("DISTINCT bidder", "bidders"), countsByPrice("DISTINCT auction", "auctions")), "day");
            case "q18" -> new Query("""
                WITH ranked AS (SELECT *, ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC) AS place FROM bids)
                SELECT auction, bidder, price, channel, url, date_time, extra FROM ranked WHERE place = 1""", "bidder", "auction");
            case "q19" -> new Query("""
                WITH ranked AS (SELECT *, ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC) AS rank_number FROM bids)
                SELECT auction, bidder, price, channel, url, date_time, extra, rank_number
                FROM ranked WHERE rank_number <= 10""", "auction", "rank_number");
            case "q20" -> new Query("""
                SELECT auction, bidder, price, channel, url, b.date_time, b.extra, item_name, description, initial_bid, reserve,
                  a.date_time AS auction_date_time, expires, seller, category, a.extra AS auction_extra
                FROM bids b JOIN auctions a ON b.auction = a.id
                WHERE category = 10""");
            default -> throw new IllegalArgumentException("no such query: " + name);
        };
    }

    private static String countsByPrice(String counted, String name) {
        return """
            COUNT(%1$s) AS total_%2$s,
            COUNT(%1$s) FILTER (WHERE price < 10000) AS rank1_%2$s,
            COUNT(%1$s) FILTER (WHERE price >= 10000 AND price < 1000000) AS rank2_%2$s,
            COUNT(%1$s) FILTER (WHERE price >= 1000000) AS rank3_%2$s""".formatted(counted, name);
    }
}
