//! Decides which partitions to fetch next, and sends the requests.
//!
//! A partition that has caught up is *watched*: it is in a request that waits at the broker for new records.
//! The others are fetched as far as the `Budget` grants them memory, the hungriest first.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::{Answer, LaneId, Worker};
use crate::cluster::Lane;
use crate::fetch::budget::Grant;
use crate::fetch::inbox::FeedId;
use crate::fetch::reading::{Asked, Place, Reading};
use crate::fetch::request;
use crate::settings::Address;

/// A waiting request cannot be given another partition. Until it returns, one that has caught up since is
/// fetched this often on the other lane.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The time from a request that is not full to the next one on its lane.
const REST: Duration = Duration::from_millis(1);
/// A response that is this late may be from a broker that has vanished, so the leaders are looked up.
const OVERDUE: Duration = Duration::from_secs(2);

/// What the worker waits for, besides responses and new feeds.
pub(super) struct Waits {
    pub until: Instant,
    /// Whether a partition could be fetched if its reader, or another, made room.
    pub for_room: bool,
}

/// One partition's part in a request.
struct Part {
    feed: FeedId,
    max_bytes: usize,
    loan: usize,
}

/// A partition that could be fetched now. The hungriest sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    hunger: u64,
    held_bytes: usize,
    feed: FeedId,
    /// An index into the brokers' `Drafts`.
    broker: usize,
    lane: Lane,
    is_behind: bool,
}

/// The next request on one lane.
struct Draft {
    /// When it may be sent, or `None` while another is under way.
    earliest: Option<Instant>,
    parts: Vec<Part>,
    bytes: usize,
}

/// The next requests to one broker.
struct Drafts {
    address: Arc<Address>,
    records: Draft,
    watch: Draft,
}

impl Drafts {
    fn on(&mut self, lane: Lane) -> &mut Draft {
        if lane == Lane::Watch { &mut self.watch } else { &mut self.records }
    }
}

impl Worker {
    pub(super) fn plan(&mut self) -> Waits {
        let (now, repayments) = (Instant::now(), self.take_stock());
        let mut waits = Waits { until: now + self.settings.metadata_max_age, for_room: false };
        self.refresh_if_due(now, &mut waits);
        let (mut candidates, mut drafts) = self.candidates(now, &mut waits);
        candidates.sort_unstable();
        let response_bytes =
            self.budget.response_bytes(drafts.len()).min(self.settings.max_response_bytes);
        for Candidate { feed, broker, lane, is_behind, .. } in candidates {
            let draft = drafts[broker].on(lane);
            // Only a partition that is known to have records takes up room in the response.
            if is_behind && draft.bytes >= response_bytes {
                continue;
            }
            match self.part_for(feed, response_bytes) {
                Some(part) => {
                    draft.bytes += if is_behind { part.max_bytes } else { 0 };
                    draft.parts.push(part);
                }
                None => waits.for_room = true,
            }
        }
        for Drafts { address, records, watch } in drafts {
            let lanes = [(Lane::Records, records), (Lane::Watch, watch)];
            for (lane, draft) in lanes.into_iter().filter(|(_, draft)| !draft.parts.is_empty()) {
                self.send((address.clone(), lane), draft, response_bytes);
                waits.until = waits.until.min(now + self.settings.max_wait + OVERDUE);
            }
        }
        let needs_loan = |reading: &Reading| {
            let is_waiting = reading.place == Place::Behind && reading.asked.is_none();
            is_waiting
                && reading.stock.hunger.is_some()
                && reading.next_batch_memory() > self.budget.share
        };
        let is_starving = self.budget.is_exhausted() && self.readings.values().any(needs_loan);
        if let Some(stalled) = self.budget.stall_time(is_starving, repayments) {
            waits.until = waits.until.min(stalled);
            if stalled <= now {
                self.end_stall();
            }
        }
        waits
    }

    /// Looks the leaders up if a partition has none, a response is overdue, or the metadata is old.
    fn refresh_if_due(&mut self, now: Instant, waits: &mut Waits) {
        if self.refresh.is_running() || self.readings.is_empty() {
            return;
        }
        let unrouted = self.readings.values().filter(|reading| reading.routing.route.is_none());
        let oldest_request = self.lanes.values().filter_map(|lane| lane.busy_since).min();
        let overdue = oldest_request
            .map(|sent| (sent + self.settings.max_wait).max(self.refreshed) + OVERDUE);
        let reasons = unrouted.map(|reading| reading.routing.paused_until).chain(overdue);
        let due = reasons.fold(self.refreshed + self.settings.metadata_max_age, Instant::min);
        if due <= now {
            let topics = self.readings.values().map(|it| it.routing.partition.topic.clone());
            self.refresh.start(&self.cluster, topics.collect());
        } else {
            waits.until = waits.until.min(due);
        }
    }

    /// The partitions that could be fetched now, and empty drafts for each broker that is read from.
    fn candidates(&self, now: Instant, waits: &mut Waits) -> (Vec<Candidate>, Vec<Drafts>) {
        let (mut candidates, mut brokers) = (Vec::new(), Vec::<Drafts>::new());
        for (&feed, reading) in &self.readings {
            let Some(source) = reading.source(now) else { continue };
            let broker = brokers.iter().position(|it| it.address == *source).unwrap_or_else(|| {
                brokers.push(self.empty_drafts(source, now));
                brokers.len() - 1
            });
            // A request to a broker that has lost the partition is not waited for.
            if reading.asked.as_ref().is_some_and(|asked| asked.address == *source) {
                continue;
            }
            let Drafts { records, watch, .. } = &brokers[broker];
            let (lane, earliest) = match (reading.place, watch.earliest, records.earliest) {
                (Place::CaughtUp, Some(earliest), _) => (Lane::Watch, earliest),
                (_, _, None) => continue,
                (Place::CaughtUp, _, Some(earliest)) => {
                    (Lane::Records, earliest.max(reading.last_answer + POLL_INTERVAL))
                }
                (Place::Behind | Place::Unknown, _, Some(earliest)) => (Lane::Records, earliest),
            };
            match earliest.max(reading.routing.paused_until) {
                later if later > now => waits.until = waits.until.min(later),
                _ => candidates.push(Candidate {
                    hunger: reading.stock.hunger.unwrap_or(u64::MAX),
                    held_bytes: reading.stock.held(),
                    feed,
                    broker,
                    lane,
                    is_behind: reading.place == Place::Behind,
                }),
            }
        }
        (candidates, brokers)
    }

    fn empty_drafts(&self, address: &Arc<Address>, now: Instant) -> Drafts {
        let [records, watch] = [Lane::Records, Lane::Watch].map(|lane| {
            let state = self.lanes.get(&(address.clone(), lane));
            let is_free = state.is_none_or(|state| state.busy_since.is_none());
            let earliest = state.and_then(|state| state.rests_until).unwrap_or(now);
            Draft { earliest: is_free.then_some(earliest), parts: Vec::new(), bytes: 0 }
        });
        Drafts { address: address.clone(), records, watch }
    }

    /// What to ask for in one partition, or `None` if it has no room.
    fn part_for(&mut self, feed: FeedId, response_bytes: usize) -> Option<Part> {
        let reading = &self.readings[&feed];
        let stock = reading.stock;
        let most = response_bytes.min(self.settings.max_partition_bytes);
        let Grant { bytes, loan } = match reading.place {
            // The limit does not follow the stock, or the session would have to be told of each change.
            Place::CaughtUp => return Some(Part { feed, max_bytes: most, loan: 0 }),
            // Finding out needs no loan. What does not fit is dropped.
            Place::Unknown if stock.queued <= self.budget.share / 2 => {
                Grant { bytes: self.budget.share, loan: 0 }
            }
            Place::Unknown => return None,
            Place::Behind => self.budget.grant(stock, reading.next_batch_memory())?,
        };
        let max_bytes = reading.wire_bytes_for(bytes.min(reading.forecast.memory_for(most)));
        Some(Part { feed, max_bytes, loan })
    }

    fn send(&mut self, lane: LaneId, draft: Draft, response_bytes: usize) {
        self.requests_sent += 1;
        let (request, now) = (self.requests_sent, Instant::now());
        let (mut feeds, mut entries) = (Vec::new(), Vec::new());
        for Part { feed, max_bytes, loan } in draft.parts {
            let Some(reading) = self.readings.get_mut(&feed) else { continue };
            let Some(route) = &reading.routing.route else { continue };
            let topic = (reading.routing.partition.topic.clone(), route.topic_id);
            entries.push((topic, reading.entry(route, max_bytes)));
            let address = Arc::clone(&lane.0);
            reading.asked = Some(Asked { request, address, leader: route.leader, max_bytes, loan });
            feeds.push(feed);
        }
        let (state, versions) =
            (self.lanes.entry(lane.clone()).or_default(), request::versions_for(&entries));
        state.busy_since = Some(now);
        let mut body = if lane.1 == Lane::Watch {
            state.session.next_request(&self.settings, entries, response_bytes)
        } else {
            state.rests_until = (draft.bytes < response_bytes).then_some(now + REST);
            request::immediate(&self.settings, &entries, response_bytes)
        };
        // Given a rack, a leader would send the reader back to the follower without looking at the position.
        if feeds.iter().any(|feed| self.readings[feed].needs_leader) {
            body.rack_id = Default::default();
        }
        let response = self.cluster.link(&lane.0, lane.1).ask_in(body, versions);
        self.requests
            .push(response.map(move |response| Answer { lane, request, feeds, response }).boxed());
    }

    /// Takes back what the inboxes have borrowed, so that a hungry partition can have it.
    fn end_stall(&mut self) {
        let (share, mut has_trimmed) = (self.budget.share, false);
        for (feed, inbox) in &mut self.inboxes.lock().by_feed {
            if let Some(reading) = self.readings.get_mut(feed)
                && let Some(position) = inbox.trim(share)
            {
                reading.rewind(position);
                has_trimmed = true;
            }
        }
        self.budget.end_stall(has_trimmed);
    }
}
