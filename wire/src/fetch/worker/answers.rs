//! Handles a fetch response: unpacks each partition's records, and puts them into its inbox.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Answer, Worker};
use crate::cluster::{Lane, Leader};
use crate::error::{Error, Result};
use crate::fetch::inbox::FeedId;
use crate::fetch::reading::{Asked, Place, Verdict};
use crate::fetch::unpack::Unpacked;
use crate::settings::Isolation;

/// A partition as a response names it: by its topic's name or id, the other being empty, and by its number.
type Key<'a> = (&'a str, Uuid, i32);

impl Worker {
    pub(super) fn receive(&mut self, Answer { lane, request, feeds, response }: Answer) {
        let state = self.lanes.entry(lane.clone()).or_default();
        state.busy_since = None;
        if lane.1 == Lane::Watch {
            state.session.note(response.as_ref().ok());
        }
        self.take_stock();
        let now = Instant::now();
        let current = feeds.into_iter().filter_map(|feed| {
            let reading = self.readings.get_mut(&feed)?;
            let asked = reading.asked.take_if(|asked| asked.request == request)?;
            reading.last_answer = now;
            Some((feed, asked))
        });
        let asked = Vec::from_iter(current);
        match response.and_then(|it| Error::check(it.error_code).map(|()| it)) {
            Ok(response) => self.distribute(&response, asked, lane.1),
            Err(error) => {
                asked.iter().for_each(|(feed, asked)| self.note_failure(*feed, asked, &error))
            }
        }
    }

    fn note_failure(&mut self, feed: FeedId, asked: &Asked, error: &Error) {
        use ResponseError::{
            FetchSessionIdNotFound, FetchSessionTopicIdError, InvalidFetchSessionEpoch,
        };
        let Some(reading) = self.readings.get_mut(&feed) else { return };
        match error.refusal() {
            Some(FetchSessionIdNotFound | InvalidFetchSessionEpoch | FetchSessionTopicIdError) => {
                reading.routing.pause(&self.cluster, error.clone());
            }
            _ if error.is_retriable() => {
                reading.reroute(&self.cluster, error.clone(), asked, Leader::UNKNOWN)
            }
            _ => self.end_feed(feed, Err(error.clone())),
        }
    }

    fn distribute(&mut self, response: &FetchResponse, asked: Vec<(FeedId, Asked)>, lane: Lane) {
        for broker in &response.node_endpoints {
            self.cluster.metadata().note_broker(*broker.node_id, &broker.host, broker.port);
        }
        let answers = response.responses.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|it| ((topic.topic.as_str(), topic.topic_id, it.partition_index), it))
        });
        let answers = BTreeMap::<Key<'_>, _>::from_iter(answers);
        let (mut deliveries, mut failures) = (Vec::new(), Vec::new());
        self.unpacker.piece_bytes = self.budget.piece_bytes();
        for (feed, asked) in asked {
            let Some(routing) = self.readings.get_mut(&feed).map(|it| &mut it.routing) else {
                continue;
            };
            let (topic, number) =
                (routing.partition.topic.clone(), routing.partition.partition.cast_signed());
            let keys = [("", routing.topic_id, number), (&*topic, Uuid::nil(), number)];
            let Some(&answer) = keys.iter().find_map(|key| answers.get(key)) else {
                // A session leaves out the partitions with no news, and a quota leaves out all.
                if lane == Lane::Records && response.throttle_time_ms == 0 {
                    routing.pause(
                        &self.cluster,
                        Error::unreachable("a response leaves a partition out"),
                    );
                }
                continue;
            };
            match self.unpack(feed, answer, &asked) {
                Ok(Some((unpacked, caught_up))) => {
                    failures.extend(unpacked.failure.map(|error| (feed, error)));
                    deliveries.push((feed, unpacked.pieces, unpacked.position, caught_up));
                }
                Ok(None) => {}
                Err(error) => failures.push((feed, error)),
            }
        }
        if !deliveries.is_empty() {
            self.inboxes.deliver(|state| {
                for (feed, pieces, position, caught_up) in deliveries {
                    if let Some(inbox) = state.by_feed.get_mut(&feed) {
                        inbox.push(pieces, position, caught_up);
                    }
                }
            });
        }
        failures.into_iter().for_each(|(feed, error)| self.end_feed(feed, Err(error)));
    }

    /// Applies one partition's answer. Unless that is a refusal, returns its records, and whether the partition
    /// has caught up.
    fn unpack(
        &mut self,
        feed: FeedId,
        answer: &PartitionData,
        asked: &Asked,
    ) -> Result<Option<(Unpacked, bool)>> {
        let Some(reading) = self.readings.get_mut(&feed) else { return Ok(None) };
        if reading.check(&self.cluster, answer, asked)? == Verdict::AskAgain {
            return Ok(None);
        }
        let (isolation, stock) = (self.settings.isolation, reading.stock);
        let aborted =
            answer.aborted_transactions.as_ref().filter(|_| isolation == Isolation::ReadCommitted);
        let fetched =
            (answer.records.as_deref().unwrap_or_default(), aborted.cloned().unwrap_or_default());
        let room = self.budget.room(stock);
        let unpacked = self.unpacker.unpack(fetched, (reading.position, reading.forecast), room);
        self.budget.spend(stock, unpacked.bytes);
        reading.place = match reading.advance(&self.cluster, (answer, asked), &unpacked, isolation)
        {
            false => Place::Behind,
            // The reader is slower than the writers. Watching on would fill the pool that all partitions share.
            true if stock.queued > self.budget.share && unpacked.bytes > 0 => Place::Unknown,
            true => Place::CaughtUp,
        };
        Ok(Some((unpacked, reading.place == Place::CaughtUp)))
    }
}
