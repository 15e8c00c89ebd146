//! The right answers, as a batch computation in SQLite.

use anyhow::{Result, bail, ensure};
use nexmark::event::Event;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, params};
use serde_json::Value;

use super::check::{Answer, Candidate, Row};
use super::queries::Query;

const SCHEMA: &str = "
    PRAGMA temp_store = MEMORY;
    PRAGMA journal_mode = OFF;
    CREATE TABLE person (id INT, name, city, state, date_time INT);
    CREATE TABLE auction (id INT, item_name, description, initial_bid INT, reserve INT, date_time INT, expires INT,
        seller INT, category INT, extra);
    CREATE TABLE bid (auction INT, bidder INT, price INT, channel, url, date_time INT, extra);";

/// Every row that a right output may have. Three columns are no part of a row, and all are optional:
///
/// - `_slot`: rows that share one are tied, and the output has exactly one of them.
/// - `_source`: rows that share one are made from the same event, and the output has one of them at most.
/// - `_closes`: the end of the row's window.
fn statement(query: Query) -> String {
    let text = match query {
        Query::Q0 => "SELECT auction, bidder, price, date_time, extra FROM bid",
        Query::Q1 => "SELECT auction, bidder, price * 0.908 AS price, date_time, extra FROM bid",
        Query::Q2 => "SELECT auction, price FROM bid WHERE auction % 123 = 0",
        Query::Q3 => {
            "SELECT name, city, state, a.id AS id FROM person p JOIN auction a ON seller = p.id
             WHERE category = 10 AND state IN ('or', 'id', 'ca')"
        }
        Query::Q4 => {
            "WITH winning AS (
                SELECT category, max(price) AS price
                FROM auction a JOIN bid b ON auction = id AND b.date_time BETWEEN a.date_time AND expires
                GROUP BY id, category)
             SELECT category, sum(price) / count(*) AS average FROM winning GROUP BY category"
        }
        Query::Q5 => {
            "WITH hops (hop) AS (VALUES (1), (2), (3), (4), (5)),
             panes AS (SELECT date_time / 2000 AS pane, auction, count(*) AS bids FROM bid GROUP BY 1, 2),
             counts AS (SELECT (pane + hop) * 2000 AS _closes, auction, sum(bids) AS num FROM panes, hops GROUP BY 1, 2),
             ranked AS (SELECT *, rank() OVER (PARTITION BY _closes ORDER BY num DESC) AS place FROM counts)
             SELECT auction, num, _closes FROM ranked WHERE place = 1"
        }
        Query::Q7 => {
            "WITH highest AS (SELECT (date_time / 10000 + 1) * 10000 AS _closes, max(price) AS price FROM bid GROUP BY 1)
             SELECT auction, price, bidder, date_time, extra, _closes FROM bid JOIN highest USING (price)
             WHERE date_time BETWEEN _closes - 10000 AND _closes"
        }
        Query::Q8 => {
            "WITH joined AS (SELECT DISTINCT id, name, date_time / 10000 * 10000 AS start_time FROM person),
             selling AS (SELECT DISTINCT seller AS id, date_time / 10000 * 10000 AS start_time FROM auction)
             SELECT id, name, start_time, start_time + 10000 AS _closes FROM joined JOIN selling USING (id, start_time)"
        }
        Query::Q9 => {
            "WITH ranked AS (
                SELECT a.rowid AS item, b.rowid AS offer, rank() OVER (PARTITION BY id ORDER BY price DESC, b.date_time) AS place
                FROM auction a JOIN bid b ON auction = id AND b.date_time BETWEEN a.date_time AND expires)
             SELECT a.*, auction, bidder, price, b.date_time AS bid_date_time, b.extra AS bid_extra, id AS _slot
             FROM ranked JOIN auction a ON a.rowid = item JOIN bid b ON b.rowid = offer WHERE place = 1"
        }
        // A gap of exactly 10 s is within a session.
        Query::Q11 => {
            "WITH gaps AS (
                SELECT bidder, date_time, date_time - lag(date_time) OVER (PARTITION BY bidder ORDER BY date_time) AS gap FROM bid),
             numbered AS (
                SELECT *, count(*) FILTER (WHERE gap > 10000) OVER (PARTITION BY bidder ORDER BY date_time) AS session FROM gaps)
             SELECT bidder, count(*) AS bid_count, min(date_time) AS start_time, max(date_time) + 10000 AS end_time,
                max(date_time) + 10000 AS _closes
             FROM numbered GROUP BY bidder, session"
        }
        Query::Q15 => return daily_totals(),
        Query::Q18 => {
            "WITH last AS (SELECT bidder, auction, max(date_time) AS date_time FROM bid GROUP BY 1, 2)
             SELECT bid.*, bidder << 32 | auction AS _slot FROM bid JOIN last USING (bidder, auction, date_time)"
        }
        // A bid may have any rank from that of the first bid at its price to that of the last.
        Query::Q19 => {
            "WITH ranks (rank_number) AS (VALUES (1), (2), (3), (4), (5), (6), (7), (8), (9), (10)),
             ranked AS (
                SELECT rowid AS _source, rank() OVER by_price AS first, count(*) OVER by_price AS last FROM bid
                WINDOW by_price AS (PARTITION BY auction ORDER BY price DESC))
             SELECT bid.*, rank_number, auction << 4 | rank_number AS _slot, _source
             FROM ranked JOIN ranks ON rank_number BETWEEN first AND last JOIN bid ON bid.rowid = _source WHERE first <= 10"
        }
        Query::Q20 => {
            "SELECT b.*, item_name, description, initial_bid, reserve, a.date_time AS auction_date_time, expires, seller,
                category, a.extra AS auction_extra
             FROM bid b JOIN auction a ON auction = id WHERE category = 10"
        }
    };
    text.into()
}

fn daily_totals() -> String {
    let ranks = [
        ("total", "true"),
        ("rank1", "price < 10000"),
        ("rank2", "price BETWEEN 10000 AND 999999"),
        ("rank3", "price >= 1000000"),
    ];
    let counted = [("bids", "*"), ("bidders", "DISTINCT bidder"), ("auctions", "DISTINCT auction")];
    let counts = counted.map(|(name, what)| {
        let count = |(rank, test)| format!("count({what}) FILTER (WHERE {test}) AS {rank}_{name}");
        ranks.map(count).join(", ")
    });
    let day = "date(date_time / 1000, 'unixepoch')";
    format!("SELECT {day} AS day, {} FROM bid GROUP BY day", counts.join(", "))
}

/// All the events, in memory.
pub struct Database(Connection);

impl Database {
    pub fn new() -> Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.execute_batch(SCHEMA)?;
        Ok(Self(connection))
    }

    pub fn insert(&self, event: &Event) -> Result<()> {
        let (time, number) = (event.timestamp() as i64, |it: usize| it as i64);
        let (sql, values) = match event {
            Event::Person(it) => (
                "INSERT INTO person VALUES (?, ?, ?, ?, ?)",
                params![number(it.id), it.name, it.city, it.state, time],
            ),
            Event::Auction(it) => (
                "INSERT INTO auction VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    number(it.id),
                    it.item_name,
                    it.description,
                    number(it.initial_bid),
                    number(it.reserve),
                    time,
                    it.expires as i64,
                    number(it.seller),
                    number(it.category),
                    it.extra
                ],
            ),
            Event::Bid(it) => (
                "INSERT INTO bid VALUES (?, ?, ?, ?, ?, ?, ?)",
                params![
                    number(it.auction),
                    number(it.bidder),
                    number(it.price),
                    it.channel,
                    it.url,
                    time,
                    it.extra
                ],
            ),
        };
        self.0.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    /// The rows of windows that end after `open_from` may be left out.
    pub fn answer(&self, query: Query, open_from: i64) -> Result<Answer> {
        let mut statement = self.0.prepare(&statement(query))?;
        let names = Vec::from_iter(statement.column_names().map(String::from));
        let (mut answer, mut rows) = (Answer::new(query.is_updating()), statement.query([])?);
        let (mut number, mut has_required_rows) = (0, false);
        while let Some(found) = rows.next()? {
            number += 1;
            let mut candidate = Candidate { slot: number, source: number, is_required: true };
            let mut row = Row::new();
            for (index, name) in names.iter().enumerate() {
                match (&**name, found.get_ref(index)?) {
                    ("_slot", ValueRef::Integer(slot)) => candidate.slot = slot,
                    ("_source", ValueRef::Integer(source)) => candidate.source = source,
                    ("_closes", ValueRef::Integer(end)) => candidate.is_required = end <= open_from,
                    (_, value) => _ = row.insert(name.clone(), json(value)?),
                }
            }
            has_required_rows |= candidate.is_required;
            answer.allow(&row, candidate);
        }
        ensure!(has_required_rows, "{query:?} has no result with so few events");
        Ok(answer)
    }
}

fn json(value: ValueRef<'_>) -> Result<Value> {
    Ok(match value {
        ValueRef::Integer(number) => number.into(),
        ValueRef::Real(number) => number.into(),
        ValueRef::Text(text) => str::from_utf8(text)?.into(),
        ValueRef::Null | ValueRef::Blob(_) => bail!("a result has the value {value:?}"),
    })
}

#[cfg(test)]
mod tests {
    use nexmark::event::Bid;
    use serde_json::json;

    use super::*;

    /// Of one auction, each as its bidder, its price and its time.
    fn answer(query: Query, bids: &[(usize, usize, u64)], open_from: i64) -> Answer {
        let database = Database::new().unwrap();
        for &(bidder, price, date_time) in bids {
            let [channel, url, extra] = Default::default();
            let bid = Bid { auction: 1, bidder, price, channel, url, date_time, extra };
            database.insert(&Event::Bid(bid)).unwrap();
        }
        database.answer(query, open_from).unwrap()
    }

    fn accepts(answer: &Answer, rows: impl IntoIterator<Item = Value>) -> bool {
        let mut check = answer.check();
        check.add(b"", Some(Value::from_iter(rows).to_string().as_bytes())).unwrap();
        check.finish().is_ok()
    }

    #[test]
    fn tied_bids_may_swap_ranks_but_not_take_both() {
        let prices = [9, 5, 5];
        let answer =
            answer(Query::Q19, &[(0, prices[0], 0), (1, prices[1], 0), (2, prices[2], 0)], 0);
        let ranked = |bidders: [usize; 3]| {
            bidders.into_iter().zip(1..).map(|(bidder, rank)| {
                json!({"auction": 1, "bidder": bidder, "price": prices[bidder], "channel": "", "url": "",
                    "date_time": 0, "extra": "", "rank_number": rank})
            })
        };
        assert!(accepts(&answer, ranked([0, 1, 2])));
        assert!(accepts(&answer, ranked([0, 2, 1])));
        assert!(!accepts(&answer, ranked([0, 1, 1])));
        assert!(!accepts(&answer, ranked([1, 0, 2])));
    }

    #[test]
    fn a_session_spans_a_gap_of_ten_seconds_and_the_last_may_stay_open() {
        let answer = answer(Query::Q11, &[(7, 1, 0), (7, 1, 10_000), (7, 1, 20_001)], 20_001);
        let session = |count, start, end| json!({"bidder": 7, "bid_count": count, "start_time": start, "end_time": end});
        let (closed, open) = (session(2, 0, 20_000), session(1, 20_001, 30_001));
        assert!(accepts(&answer, [closed.clone()]));
        assert!(accepts(&answer, [closed, open.clone()]));
        assert!(!accepts(&answer, [open]));
    }
}
