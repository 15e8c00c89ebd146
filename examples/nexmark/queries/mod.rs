//! The queries of the Nexmark benchmark, in the DSL. They have the numbers that its suite for Flink gives them.

mod events;
mod joins;
mod rankings;
mod stateless;
mod totals;
mod windows;

use millbeck::dsl::StreamsBuilder;

use self::events::Events;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Query {
    /// Every bid
    Q0,
    /// Every bid, in euros
    Q1,
    /// The bids on a few auctions
    Q2,
    /// Who sells in one category, in three states
    Q3,
    /// The average winning price in each category
    Q4,
    /// The auctions with the most bids in 10 s, every 2 s
    Q5,
    /// The highest bids of each 10 s
    Q7,
    /// Who has opened an auction in the 10 s in which they joined
    Q8,
    /// Each auction's winning bid
    Q9,
    /// The number of bids in each bidder's sessions
    Q11,
    /// Each day's bids, bidders and auctions, by price
    Q15,
    /// Each bidder's last bid on each auction
    Q18,
    /// Each auction's ten highest bids
    Q19,
    /// The bids in one category, each with its auction
    Q20,
}

/// Adds a query that reads events from the topic `input`, and writes rows of JSON to `output`.
pub fn define(query: Query, builder: &StreamsBuilder, input: &str, output: &str) {
    let define = match query {
        Query::Q0 => stateless::all_bids,
        Query::Q1 => stateless::bids_in_euros,
        Query::Q2 => stateless::selected_bids,
        Query::Q3 => joins::local_sellers,
        Query::Q4 => joins::average_winning_prices,
        Query::Q5 => windows::hottest_auctions,
        Query::Q7 => windows::highest_bids,
        Query::Q8 => windows::new_sellers,
        Query::Q9 => joins::winning_bids,
        Query::Q11 => windows::bidding_sessions,
        Query::Q15 => totals::daily_totals,
        Query::Q18 => rankings::last_bids,
        Query::Q19 => rankings::top_bids,
        Query::Q20 => joins::bids_with_auctions,
    };
    define(&Events::read(builder, input), output);
}
