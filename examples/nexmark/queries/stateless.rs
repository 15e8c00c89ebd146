//! The queries that look at one bid at a time.

use millbeck::serdes::Json;
use serde::{Deserialize, Serialize};

use super::events::{Bid, Events, ShortBid};

/// q0
pub fn all_bids(events: &Events, output: &str) {
    let bids = events.bids().map_values(|_, bid| Ok(ShortBid::from(bid)));
    bids.with_value_serde(Json::new()).to(output);
}

/// q1
pub fn bids_in_euros(events: &Events, output: &str) {
    let bids =
        events.bids().map_values(|_, Bid { auction, bidder, price, date_time, extra, .. }| {
            Ok(ShortBid { auction, bidder, price: (price * 908) as f64 / 1000.0, date_time, extra })
        });
    bids.with_value_serde(Json::new()).to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct Price {
    auction: i64,
    price: i64,
}

/// q2
pub fn selected_bids(events: &Events, output: &str) {
    events
        .bids()
        .filter(|_, bid| Ok(bid.auction % 123 == 0))
        .map_values(|_, Bid { auction, price, .. }| Ok(Price { auction, price }))
        .with_value_serde(Json::new())
        .to(output);
}
