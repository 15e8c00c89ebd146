//! The input: people, auctions and bids, all in one topic and with no keys. Times are milliseconds since the epoch,
//! and prices are cents.

use millbeck::dsl::{Known, Stream, StreamsBuilder, Unknown};
use millbeck::serdes::{Ignore, Json};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Person {
    pub id: i64,
    pub name: String,
    pub city: String,
    pub state: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Auction {
    pub id: i64,
    pub item_name: String,
    pub description: String,
    pub initial_bid: i64,
    pub reserve: i64,
    pub date_time: i64,
    pub expires: i64,
    pub seller: i64,
    pub category: i64,
    pub extra: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bid {
    pub auction: i64,
    pub bidder: i64,
    pub price: i64,
    pub channel: String,
    pub url: String,
    pub date_time: i64,
    pub extra: String,
}

/// The columns of a bid that most results have.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShortBid<Price = i64> {
    pub auction: i64,
    pub bidder: i64,
    pub price: Price,
    pub date_time: i64,
    pub extra: String,
}

impl From<Bid> for ShortBid {
    fn from(Bid { auction, bidder, price, date_time, extra, .. }: Bid) -> Self {
        Self { auction, bidder, price, date_time, extra }
    }
}

#[derive(Clone, Serialize, Deserialize)]
enum Event {
    Person(Person),
    Auction(Auction),
    Bid(Bid),
}

/// The topic, as a stream of each kind of event.
pub struct Events(Stream<(), Event>);

impl Events {
    pub fn read(builder: &StreamsBuilder, topic: &str) -> Self {
        Self(builder.stream(topic, Ignore, Json::new()))
    }

    pub fn people(&self) -> Stream<(), Person, Known, Unknown> {
        self.0.flat_map_values(|_, it| Ok(if let Event::Person(it) = it { Some(it) } else { None }))
    }

    pub fn auctions(&self) -> Stream<(), Auction, Known, Unknown> {
        self.0
            .flat_map_values(|_, it| Ok(if let Event::Auction(it) = it { Some(it) } else { None }))
    }

    pub fn bids(&self) -> Stream<(), Bid, Known, Unknown> {
        self.0.flat_map_values(|_, it| Ok(if let Event::Bid(it) = it { Some(it) } else { None }))
    }
}
