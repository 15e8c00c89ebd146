//! The queries that keep the last or the highest bids. A result replaces the one before it with the same key.

use std::cmp::max_by_key;

use millbeck::dsl::Materialized;
use millbeck::serdes::{I64, Json};
use serde::{Deserialize, Serialize};

use super::events::{Bid, Events};

/// q18
pub fn last_bids(events: &Events, output: &str) {
    events
        .bids()
        .with_value_serde(Json::new())
        .group_by(|_, bid| Ok((bid.bidder, bid.auction)), Json::new())
        .reduce(|last, next| Ok(max_by_key(last, next, |bid| bid.date_time)), "last")
        .updates()
        .to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct Ranked {
    #[serde(flatten)]
    bid: Bid,
    rank_number: u8,
}

/// q19. No bid is ever withdrawn, so ten are all that need to be kept. `Table::top` is for rows that can fall.
pub fn top_bids(events: &Events, output: &str) {
    let add = |_: &i64, bid: &Bid, mut top: Vec<Bid>| {
        top.insert(top.partition_point(|it| it.price >= bid.price), bid.clone());
        top.truncate(10);
        Ok(top)
    };
    let ranked = |(bid, rank_number)| Ranked { bid, rank_number };
    events
        .bids()
        .with_value_serde(Json::new())
        .group_by(|_, bid| Ok(bid.auction), I64)
        .aggregate(Vec::new, add, Materialized::named("top").value_serde(Json::new()))
        .updates()
        .map_values(move |_, top| Ok(Vec::from_iter(top.into_iter().zip(1..).map(ranked))))
        .with_value_serde(Json::new())
        .to(output);
}
