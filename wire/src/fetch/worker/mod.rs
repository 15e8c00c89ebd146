//! The task that fills the inboxes of a fetcher's partitions. `plan` sends its requests, and `answers` handles
//! the responses.
//!
//! It has two *lanes* to each broker, each with one request at a time. On `Lane::Watch`, a request for the
//! partitions that have caught up waits for new records. On `Lane::Records`, the others are fetched with no
//! wait. So a backlog is never held up by an idle partition beside it.

mod answers;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use kafka_protocol::messages::FetchResponse;
use tokio::time::{Instant, sleep_until};

use super::FetchSettings;
use super::budget::Budget;
use super::inbox::{FeedId, Inboxes, State};
use super::reading::Reading;
use super::request::Session;
use super::unpack::Unpacker;
use crate::cluster::{Cluster, Lane, Refresh};
use crate::error::{Error, Result};
use crate::settings::Address;

type LaneId = (Arc<Address>, Lane);

#[derive(Default)]
struct LaneState {
    /// When the request under way was sent.
    busy_since: Option<Instant>,
    /// No request is sent before this, so that the partitions that run low meanwhile share one.
    rests_until: Option<Instant>,
    session: Session,
}

/// A request's outcome.
struct Answer {
    lane: LaneId,
    request: u64,
    /// The feeds that the request was for.
    feeds: Vec<FeedId>,
    response: Result<FetchResponse>,
}

pub(super) struct Worker {
    cluster: Arc<Cluster>,
    settings: FetchSettings,
    inboxes: Arc<Inboxes>,
    readings: BTreeMap<FeedId, Reading>,
    budget: Budget,
    unpacker: Unpacker,
    lanes: BTreeMap<LaneId, LaneState>,
    requests: FuturesUnordered<BoxFuture<'static, Answer>>,
    requests_sent: u64,
    refresh: Refresh,
    refreshed: Instant,
}

impl Worker {
    pub fn new(cluster: Arc<Cluster>, settings: FetchSettings, inboxes: Arc<Inboxes>) -> Self {
        Self {
            budget: Budget::new(&settings),
            unpacker: Unpacker::new(cluster.settings.max_batch_bytes, settings.checks_crcs),
            cluster,
            settings,
            inboxes,
            readings: BTreeMap::new(),
            lanes: BTreeMap::new(),
            requests: FuturesUnordered::new(),
            requests_sent: 0,
            refresh: Refresh::default(),
            refreshed: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        let inboxes = self.inboxes.clone();
        while self.follow_feeds() {
            let waits = self.plan();
            tokio::select! {
                biased;
                () = inboxes.feeds_changed.notified() => {}
                outcome = self.refresh.finished() => self.reroute_all(outcome.err()),
                Some(answer) = self.requests.next() => self.receive(answer),
                () = inboxes.room_made.notified(), if waits.for_room => {}
                () = sleep_until(waits.until) => {}
            }
        }
    }

    /// Starts reading for the feeds that have been opened. Returns `false` once every reader has gone.
    fn follow_feeds(&mut self) -> bool {
        let mut state = self.inboxes.lock();
        let (opened, is_closed) = (std::mem::take(&mut state.opened), state.is_closed);
        drop(state);
        for (feed, partition, from) in opened {
            let earlier = self.readings.iter().find(|(_, it)| it.routing.partition == partition);
            if let Some((&earlier, _)) = earlier {
                self.end_feed(earlier, Ok(()));
            }
            self.readings.insert(feed, Reading::new(&self.cluster, partition, from));
        }
        !is_closed
    }

    /// Notes how full each inbox is, brings the budget up to date, and forgets the feeds that have been dropped.
    /// Returns the count of repayments to the budget's pool.
    fn take_stock(&mut self) -> u64 {
        let mut state = self.inboxes.lock();
        let State { by_feed, repayments, .. } = &*state;
        let (stocks, repayments) =
            (Vec::from_iter(by_feed.iter().map(|(&feed, it)| (feed, it.stock))), *repayments);
        state.share = self.budget.share;
        drop(state);
        // Both are in the order of their feeds.
        let (mut inboxes, mut promised) = (stocks.iter().peekable(), 0);
        self.readings.retain(|feed, reading| {
            while inboxes.next_if(|(other, _)| other < feed).is_some() {}
            let Some(&(_, stock)) = inboxes.next_if(|(other, _)| other == feed) else {
                return false;
            };
            reading.stock = stock;
            promised += reading.asked.as_ref().map_or(0, |asked| asked.loan);
            true
        });
        self.budget.take_stock(stocks.iter().map(|&(_, stock)| stock), promised);
        repayments
    }

    fn reroute_all(&mut self, failure: Option<Error>) {
        self.refreshed = Instant::now();
        let updates = self.readings.iter_mut().map(|(&feed, reading)| {
            (feed, reading.routing.update(&self.cluster, failure.as_ref()))
        });
        for (feed, outcome) in Vec::from_iter(updates.filter(|(_, outcome)| outcome.is_err())) {
            self.end_feed(feed, outcome);
        }
    }

    fn end_feed(&mut self, feed: FeedId, outcome: Result<()>) {
        let Some(Reading { routing, position, .. }) = self.readings.remove(&feed) else { return };
        let located =
            |error| Error { offset: Some(position.offset), ..error }.on(&routing.partition);
        self.inboxes.deliver(|state| {
            if let Some(inbox) = state.by_feed.get_mut(&feed) {
                inbox.finish(outcome.map_err(located));
            }
        });
    }
}

impl Drop for Worker {
    /// If the worker panics or its host stops, no reader is left waiting.
    fn drop(&mut self) {
        self.inboxes.close();
    }
}
