//! q15: each day's numbers of bids, of distinct bidders and of distinct auctions, in all and in three ranks of price.
//!
//! A first table counts the bids of each bidder and of each auction. A second adds its rows up for each day.

use millbeck::dsl::Materialized;
use millbeck::serdes::{I64, Json};
use serde::{Deserialize, Serialize};

use super::events::Events;

const DAY_MILLIS: i64 = 86_400_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Role {
    Bidder,
    Auction,
}

/// A number in all, and then one for each rank.
type Counts = [i64; 4];

#[derive(Clone, Default, Serialize, Deserialize)]
struct Totals {
    bids: Counts,
    bidders: Counts,
    auctions: Counts,
}

impl Totals {
    /// Adds the bids of one bidder or auction, or with a `sign` of -1 takes them away.
    fn with(mut self, &(role, bids): &(Role, Counts), sign: i64) -> Self {
        for (rank, bids) in bids.into_iter().enumerate().filter(|&(_, bids)| bids > 0) {
            match role {
                Role::Bidder => {
                    self.bids[rank] += sign * bids;
                    self.bidders[rank] += sign;
                }
                Role::Auction => self.auctions[rank] += sign,
            }
        }
        self
    }

    fn into_row(self, day: i64) -> millbeck::Result<serde_json::Value> {
        let day = jiff::Timestamp::from_millisecond(day * DAY_MILLIS)?.strftime("%F");
        let mut row = serde_json::json!({ "day": day.to_string() });
        for (name, counts) in
            [("bids", self.bids), ("bidders", self.bidders), ("auctions", self.auctions)]
        {
            for (rank, count) in ["total", "rank1", "rank2", "rank3"].into_iter().zip(counts) {
                row[format!("{rank}_{name}")] = count.into();
            }
        }
        Ok(row)
    }
}

pub fn daily_totals(events: &Events, output: &str) {
    let count = |_: &_, &rank: &usize, mut bids: Counts| {
        bids[0] += 1;
        bids[rank] += 1;
        Ok(bids)
    };
    let bids_of_each = events
        .bids()
        .flat_map(|_, bid| {
            let day = bid.date_time / DAY_MILLIS;
            let rank = match bid.price {
                ..10_000 => 1,
                10_000..1_000_000 => 2,
                _ => 3,
            };
            Ok([((day, Role::Bidder, bid.bidder), rank), ((day, Role::Auction, bid.auction), rank)])
        })
        .with_key_serde(Json::new())
        .with_value_serde(Json::new())
        .group_by_key()
        .aggregate(Counts::default, count, Materialized::named("bids").value_serde(Json::new()));
    bids_of_each
        .group_by(|&(day, role, _), bids| Ok((day, (role, bids))), I64, Json::new())
        .aggregate(
            Totals::default,
            |_, row, totals| Ok(totals.with(row, 1)),
            |_, row, totals| Ok(totals.with(row, -1)),
            Materialized::named("totals").value_serde(Json::new()),
        )
        .updates()
        .map_values(|&day, totals| totals.into_row(day))
        .with_value_serde(Json::new())
        .to(output);
}
