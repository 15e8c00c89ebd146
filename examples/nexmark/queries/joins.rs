//! The queries that join auctions to their sellers or their bids.

use std::cmp::{Reverse, max_by_key};
use std::time::Duration;

use millbeck::dsl::{Data, JoinWindows, Materialized, Stream, Unknown};
use millbeck::serdes::{I64, Json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::events::{Auction, Bid, Events, Person, ShortBid};

const CATEGORY: i64 = 10;

/// The queries set no limit on the time between two partners.
fn any_time() -> JoinWindows {
    JoinWindows::within(Duration::from_secs(10 * 365 * 86_400))
}

/// Supplies the serdes that a join needs.
fn by_id<V: Data + Serialize + DeserializeOwned>(
    stream: Stream<i64, V, Unknown, Unknown>,
) -> Stream<i64, V> {
    stream.with_key_serde(I64).with_value_serde(Json::new())
}

#[derive(Clone, Serialize, Deserialize)]
struct Seller {
    name: String,
    city: String,
    state: String,
    /// The auction's.
    id: i64,
}

/// q3
pub fn local_sellers(events: &Events, output: &str) {
    let auctions = events.auctions().filter(|_, auction| Ok(auction.category == CATEGORY));
    let people = events.people().filter(|_, it| Ok(["or", "id", "ca"].contains(&&*it.state)));
    let auctions = by_id(auctions.map(|_, auction| Ok((auction.seller, auction.id))));
    let people = by_id(people.map(|_, person| Ok((person.id, person))));
    let sellers = auctions.join(&people, any_time(), "sellers", |_, &id, person| {
        let Person { name, city, state, .. } = person.clone();
        Ok(Seller { name, city, state, id })
    });
    sellers.with_value_serde(Json::new()).to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct Average {
    category: i64,
    average: i64,
}

/// q4
pub fn average_winning_prices(events: &Events, output: &str) {
    let auctions =
        events.auctions().map(|_, it| Ok((it.id, (it.category, it.date_time, it.expires))));
    let bids = events.bids().map(|_, bid| Ok((bid.auction, (bid.price, bid.date_time))));
    let winning = by_id(auctions)
        .join(&by_id(bids), any_time(), "bids", |_, &(category, opens, expires), &(price, time)| {
            Ok((opens..=expires).contains(&time).then_some((category, price)))
        })
        .flat_map_values(|_, in_time| Ok(in_time))
        .with_value_serde(Json::new())
        .group_by_key()
        .reduce(|best, next| Ok(best.max(next)), "winning");
    winning
        .group_by(|_, category_and_price| Ok(category_and_price), I64, I64)
        .aggregate(
            || (0, 0),
            |_, price, (sum, count)| Ok((sum + price, count + 1)),
            |_, price, (sum, count)| Ok((sum - price, count - 1)),
            Materialized::named("sums").value_serde(Json::<(i64, i64)>::new()),
        )
        .updates()
        .map_values(|&category, (sum, count)| Ok(Average { category, average: sum / count }))
        .with_value_serde(Json::new())
        .to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct Winner {
    #[serde(flatten)]
    item: Auction,
    auction: i64,
    bidder: i64,
    price: i64,
    bid_date_time: i64,
    bid_extra: String,
}

impl From<(Auction, ShortBid)> for Winner {
    fn from(
        (item, ShortBid { auction, bidder, price, date_time, extra }): (Auction, ShortBid),
    ) -> Self {
        Self { item, auction, bidder, price, bid_date_time: date_time, bid_extra: extra }
    }
}

/// q9
pub fn winning_bids(events: &Events, output: &str) {
    let auctions = by_id(events.auctions().map(|_, auction| Ok((auction.id, auction))));
    let bids = by_id(events.bids().map(|_, bid| Ok((bid.auction, ShortBid::from(bid)))));
    let rank = |(_, bid): &(Auction, ShortBid)| (bid.price, Reverse(bid.date_time));
    auctions
        .join(&bids, any_time(), "bids", |_, auction, bid| {
            let is_in_time = (auction.date_time..=auction.expires).contains(&bid.date_time);
            Ok(is_in_time.then(|| (auction.clone(), bid.clone())))
        })
        .flat_map_values(|_, in_time| Ok(in_time))
        .with_value_serde(Json::new())
        .group_by_key()
        .reduce(move |best, next| Ok(max_by_key(best, next, rank)), "winning")
        .updates()
        .map_values(|_, winner| Ok(Winner::from(winner)))
        .with_value_serde(Json::new())
        .to(output);
}

#[derive(Clone, Serialize, Deserialize)]
struct BidWithAuction {
    #[serde(flatten)]
    bid: Bid,
    item_name: String,
    description: String,
    initial_bid: i64,
    reserve: i64,
    auction_date_time: i64,
    expires: i64,
    seller: i64,
    category: i64,
    auction_extra: String,
}

/// q20
pub fn bids_with_auctions(events: &Events, output: &str) {
    let auctions = events.auctions().filter(|_, auction| Ok(auction.category == CATEGORY));
    let auctions = by_id(auctions.map(|_, auction| Ok((auction.id, auction))));
    let bids = by_id(events.bids().map(|_, bid| Ok((bid.auction, bid))));
    let joined = bids.join(&auctions, any_time(), "auctions", |_, bid, auction| {
        Ok(BidWithAuction {
            bid: bid.clone(),
            item_name: auction.item_name.clone(),
            description: auction.description.clone(),
            initial_bid: auction.initial_bid,
            reserve: auction.reserve,
            auction_date_time: auction.date_time,
            expires: auction.expires,
            seller: auction.seller,
            category: auction.category,
            auction_extra: auction.extra.clone(),
        })
    });
    joined.with_value_serde(Json::new()).to(output);
}
