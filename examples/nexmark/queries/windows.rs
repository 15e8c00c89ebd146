//! The queries that give a final result for each window of time.
//!
//! None needs a grace period: the input's partitions are in order, and a repartition makes no record late.

use std::time::Duration;

use millbeck::dsl::{Materialized, SessionWindows, TimeWindows};
use millbeck::serdes::{I64, Json, Unit, Utf8};
use serde::{Deserialize, Serialize};

use super::events::{Events, ShortBid};

const SIZE: Duration = Duration::from_secs(10);
const SIZE_MILLIS: i64 = SIZE.as_millis() as i64;

/// The rows of both lists that have the highest score. Within each list, the scores are equal.
fn highest<T>(mut these: Vec<T>, those: Vec<T>, score: impl Fn(&T) -> i64) -> Vec<T> {
    match these.first().map(&score).cmp(&those.first().map(&score)) {
        std::cmp::Ordering::Less => these = those,
        std::cmp::Ordering::Equal => these.extend(those),
        std::cmp::Ordering::Greater => {}
    }
    these
}

#[derive(Clone, Serialize, Deserialize)]
struct BidCount {
    auction: i64,
    num: i64,
}

/// q5
pub fn hottest_auctions(events: &Events, output: &str) {
    let counts = events
        .bids()
        .map(|_, bid| Ok((bid.auction, ())))
        .with_key_serde(I64)
        .with_value_serde(Unit)
        .group_by_key()
        .windowed_by(TimeWindows::hopping(SIZE, Duration::from_secs(2)).in_panes())
        .emit_on_close()
        .count("counts");
    counts
        .updates()
        .map(|window, num| {
            Ok((window.start.as_millis(), vec![BidCount { auction: window.key, num }]))
        })
        .with_key_serde(I64)
        .with_value_serde(Json::new())
        .group_by_key()
        // Each count is dated as its last bid, so those of one window make one session.
        .windowed_by(SessionWindows::of_gap(SIZE))
        .emit_on_close()
        .reduce(|these, those| Ok(highest(these, those, |it| it.num)), "hottest")
        .updates()
        .flat_map_values(|_, hottest| Ok(hottest))
        .with_value_serde(Json::new())
        .to(output);
}

/// q7. The suite also reports a bid in the millisecond after a window, if it equals the window's highest.
pub fn highest_bids(events: &Events, output: &str) {
    let add = |start: &i64, bid: &ShortBid, (within, mut after): (Vec<ShortBid>, Vec<ShortBid>)| {
        if bid.date_time < start + SIZE_MILLIS {
            return Ok((highest(within, vec![bid.clone()], |it| it.price), after));
        }
        if within.first().is_none_or(|it| it.price <= bid.price) {
            after.push(bid.clone());
        }
        Ok((within, after))
    };
    events
        .bids()
        .flat_map(|_, bid| {
            let (start, bid) = (bid.date_time / SIZE_MILLIS * SIZE_MILLIS, ShortBid::from(bid));
            let earlier = (bid.date_time == start).then(|| (start - SIZE_MILLIS, bid.clone()));
            Ok(earlier.into_iter().chain([(start, bid)]))
        })
        .with_key_serde(I64)
        .with_value_serde(Json::new())
        .group_by_key()
        .windowed_by(TimeWindows::hopping(SIZE + Duration::from_millis(1), SIZE))
        .emit_on_close()
        .aggregate(Default::default, add, Materialized::named("highest").value_serde(Json::new()))
        .updates()
        .filter(|window, _| Ok(window.key == window.start.as_millis()))
        .flat_map_values(|_, (within, mut after)| {
            after.retain(|bid| within.first().is_some_and(|it| it.price == bid.price));
            Ok(within.into_iter().chain(after))
        })
        .with_value_serde(Json::new())
        .to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct NewSeller {
    id: i64,
    name: String,
    start_time: i64,
}

/// q8
pub fn new_sellers(events: &Events, output: &str) {
    let names = events.people().map(|_, person| Ok((person.id, person.name)));
    let sellers = events.auctions().map(|_, auction| Ok((auction.seller, ())));
    let names = names.with_key_serde(I64).with_value_serde(Utf8).group_by_key().named("names");
    let sellers =
        sellers.with_key_serde(I64).with_value_serde(Unit).group_by_key().named("sellers");
    names
        .cogroup(|_, name, (_, sells)| Ok((Some(name.clone()), sells)))
        .cogroup(&sellers, |_, _, (name, _)| Ok((name, true)))
        .windowed_by(TimeWindows::tumbling(SIZE))
        .aggregate(|| (None, false), Materialized::named("people").value_serde(Json::new()))
        .suppress_until_window_closes("closed")
        .updates()
        .flat_map_values(|window, (name, sells)| {
            let (id, start_time) = (window.key, window.start.as_millis());
            Ok(name.filter(|_| sells).map(|name| NewSeller { id, name, start_time }))
        })
        .with_value_serde(Json::new())
        .to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct Session {
    bidder: i64,
    bid_count: i64,
    start_time: i64,
    end_time: i64,
}

/// q11
pub fn bidding_sessions(events: &Events, output: &str) {
    events
        .bids()
        .map(|_, bid| Ok((bid.bidder, ())))
        .with_key_serde(I64)
        .with_value_serde(Unit)
        .group_by_key()
        .windowed_by(SessionWindows::of_gap(SIZE))
        .emit_on_close()
        .count("sessions")
        .updates()
        .map_values(|session, bid_count| {
            let (start_time, end_time) =
                (session.start.as_millis(), (session.end + SIZE).as_millis());
            Ok(Session { bidder: session.key, bid_count, start_time, end_time })
        })
        .with_value_serde(Json::new())
        .to(output);
}
