//! What the fetcher knows of one partition that it reads, and what a broker's answer changes about that.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{EpochEndOffset, PartitionData};
use millbeck_core::{LogPosition, TopicPartition};
use tokio::time::Instant;

use super::inbox::Stock;
use super::unpack::{Forecast, Unpacked};
use crate::cluster::{Cluster, Leader, Route, Routing};
use crate::error::{Error, ErrorKind, Result};
use crate::records::PREFIX_BYTES;
use crate::settings::{Address, Isolation};

/// After this long, the leader is asked again which replica to read from.
const REPLICA_LEASE: Duration = Duration::from_secs(300);
/// The largest size that a batch is guessed to have. A larger one comes once its partition is first in a request.
const LARGEST_GUESS: usize = 2 << 20;

/// Where the position is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// The partition has not been fetched yet, or not since its inbox was full.
    Unknown,
    Behind,
    CaughtUp,
}

/// A partition's part in a request that is under way.
pub(super) struct Asked {
    /// The request's number. An answer to any other is out of date.
    pub request: u64,
    pub address: Arc<Address>,
    pub leader: Leader,
    pub max_bytes: usize,
    /// The memory that the answer is expected to take from the pool that all partitions share.
    pub loan: usize,
}

/// What to do with an answer that is no reason to give up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Unpack,
    AskAgain,
}

pub(super) struct Reading {
    pub routing: Routing,
    /// The position after the last record in the partition's inbox.
    pub position: LogPosition,
    pub place: Place,
    /// How full the partition's inbox was when the worker last looked.
    pub stock: Stock,
    pub forecast: Forecast,
    pub asked: Option<Asked>,
    pub last_answer: Instant,
    /// Whether the position's epoch comes from a fetched batch, and not from the caller.
    has_fetched: bool,
    /// Whether a follower has refused the position, which only the leader can settle.
    pub needs_leader: bool,
    /// The follower to read from, and until when.
    replica: Option<(Arc<Address>, Instant)>,
}

impl Reading {
    pub fn new(cluster: &Cluster, partition: TopicPartition, position: LogPosition) -> Self {
        Self {
            routing: Routing::new(cluster, partition),
            position,
            place: Place::Unknown,
            stock: Stock::default(),
            forecast: Forecast::default(),
            asked: None,
            last_answer: Instant::now(),
            has_fetched: false,
            needs_leader: false,
            replica: None,
        }
    }

    /// The broker to fetch from, if the leader is known.
    pub fn source(&self, now: Instant) -> Option<&Arc<Address>> {
        let replica = self.replica.as_ref().filter(|(_, until)| now < *until);
        self.routing.route.as_ref().map(|route| replica.map_or(&route.address, |it| &it.0))
    }

    /// The memory that the next batch's records are expected to take.
    pub fn next_batch_memory(&self) -> usize {
        self.forecast.memory_for(self.forecast.batch_bytes)
    }

    /// The bytes to ask for, so that the records take about `memory` bytes.
    pub fn wire_bytes_for(&self, memory: usize) -> usize {
        let (bytes, batch) =
            ((memory as f64 / self.forecast.growth) as usize, self.forecast.batch_bytes);
        // The broker sends the start of a batch that does not fit, which is wasted but for its length. So ask
        // for whole batches, and for the length of the one after them.
        bytes.checked_div(batch).map_or(bytes, |batches| batches.max(1) * batch) + PREFIX_BYTES
    }

    /// The partition's entry in a request.
    pub fn entry(&self, route: &Route, max_bytes: usize) -> FetchPartition {
        FetchPartition::default()
            .with_partition(self.routing.partition.partition.cast_signed())
            .with_current_leader_epoch(route.leader.epoch)
            .with_fetch_offset(self.position.offset)
            .with_last_fetched_epoch(self.position.leader_epoch.unwrap_or(-1))
            .with_partition_max_bytes(max_bytes.try_into().unwrap_or(i32::MAX))
    }

    /// Goes back to `position`, because the records after it have been dropped from the inbox.
    pub fn rewind(&mut self, position: LogPosition) {
        (self.position, self.place, self.asked) = (position, Place::Behind, None);
    }

    /// Looks for another broker, after a request has failed.
    pub fn reroute(&mut self, cluster: &Cluster, error: Error, asked: &Asked, hint: Leader) {
        self.replica = None;
        self.routing.reroute(cluster, error, asked.leader, hint);
    }

    /// Acts on an answer that refuses the fetch, or sends the reader elsewhere.
    ///
    /// # Errors
    /// If the partition cannot be read any further.
    pub fn check(
        &mut self,
        cluster: &Cluster,
        answer: &PartitionData,
        asked: &Asked,
    ) -> Result<Verdict> {
        let is_from_leader =
            self.routing.route.as_ref().is_some_and(|it| it.address == asked.address);
        let Err(error) = Error::check(answer.error_code).and_then(|()| check_divergence(answer))
        else {
            self.needs_leader = false;
            return Ok(self.follow_redirection(cluster, *answer.preferred_read_replica, asked));
        };
        let is_out_of_range = error.refusal() == Some(ResponseError::OffsetOutOfRange);
        let is_of_position = is_out_of_range || error.kind == ErrorKind::Truncated;
        // The caller's epoch may be one in which nothing was written, or one from another cluster. A broker that
        // does not know an epoch says that the offset is out of range, or that the logs diverge after the offset.
        let may_be_of_epoch =
            is_out_of_range || answer.diverging_epoch.end_offset >= self.position.offset;
        let has_callers_epoch = !self.has_fetched && self.position.leader_epoch.is_some();
        if is_of_position && !is_from_leader {
            // A follower may only be behind.
            self.needs_leader = true;
        } else if may_be_of_epoch && has_callers_epoch {
            self.position.leader_epoch = None;
            return Ok(Verdict::AskAgain);
        } else if !error.is_retriable()
            && error.refusal() != Some(ResponseError::UnknownServerError)
        {
            return Err(error);
        }
        let hint = &answer.current_leader;
        self.reroute(
            cluster,
            error,
            asked,
            Leader { broker: *hint.leader_id, epoch: hint.leader_epoch },
        );
        Ok(Verdict::AskAgain)
    }

    /// Goes to the `replica` that a leader has named in place of giving records. -1 stands for none.
    fn follow_redirection(&mut self, cluster: &Cluster, replica: i32, asked: &Asked) -> Verdict {
        let address = cluster.metadata().address(replica);
        match address {
            _ if replica < 0 => return Verdict::Unpack,
            Some(address) if address == asked.address => return Verdict::Unpack,
            Some(address) => self.replica = Some((address, Instant::now() + REPLICA_LEASE)),
            None => self.reroute(
                cluster,
                ResponseError::ReplicaNotAvailable.into(),
                asked,
                Leader::UNKNOWN,
            ),
        }
        Verdict::AskAgain
    }

    /// Moves on past what was `unpacked` of an answer, and returns whether that reached the partition's end.
    pub fn advance(
        &mut self,
        cluster: &Cluster,
        (answer, asked): (&PartitionData, &Asked),
        unpacked: &Unpacked,
        isolation: Isolation,
    ) -> bool {
        let is_stable_only =
            isolation == Isolation::ReadCommitted && answer.last_stable_offset >= 0;
        let end = if is_stable_only { answer.last_stable_offset } else { answer.high_watermark };
        let has_moved = unpacked.position.offset > self.position.offset;
        let has_learned = unpacked.forecast != self.forecast;
        (self.position, self.forecast) = (unpacked.position, unpacked.forecast);
        self.has_fetched |= has_moved;
        let has_reached_end = self.position.offset >= end;
        if has_moved || has_reached_end {
            self.routing.note_success(cluster);
        } else if self.place == Place::Behind && !has_learned {
            // The same request would get the same answer, so ask for more, or later.
            if answer.records.as_ref().is_none_or(|records| records.is_empty())
                && asked.max_bytes < LARGEST_GUESS
            {
                // A broker sends nothing of a first batch that exceeds the limit (KIP-74).
                self.forecast.batch_bytes = (2 * asked.max_bytes).min(LARGEST_GUESS);
            } else {
                self.routing
                    .pause(cluster, Error::new(ErrorKind::GaveUp, "a fetch brought no record"));
            }
        }
        has_reached_end
    }
}

/// Fails if the broker's log does not have the record that was fetched last, under the same epoch (KIP-320).
fn check_divergence(answer: &PartitionData) -> Result<()> {
    let EpochEndOffset { epoch, end_offset, .. } = answer.diverging_epoch;
    if end_offset < 0 {
        return Ok(());
    }
    let detail = format!(
        "the log has been cut short: what was read after its epoch {epoch} or offset {end_offset} is gone"
    );
    Err(Error::new(ErrorKind::Truncated, detail))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Settings, Thread};

    /// What becomes of a position at offset 110 in epoch 5, when a broker says that its epoch 4 ends at `end`.
    fn after_divergence(
        end: i64,
        has_fetched: bool,
        broker: &str,
    ) -> (Result<Verdict>, Option<i32>, bool) {
        let cluster = Cluster::new(
            Arc::new(Thread::start("test".into(), None, || ()).unwrap()),
            Settings::new("", ""),
        );
        let position = LogPosition { offset: 110, leader_epoch: Some(5) };
        let mut reading = Reading {
            has_fetched,
            ..Reading::new(&cluster, TopicPartition::new("t", 0), position)
        };
        let (address, leader) =
            (|host: &str| Arc::new(Address { host: host.into(), port: 1 }), Leader::UNKNOWN);
        reading.routing.route =
            Some(Route { leader, address: address("leader"), topic_id: Default::default() });
        let answer = PartitionData::default()
            .with_diverging_epoch(EpochEndOffset::default().with_epoch(4).with_end_offset(end));
        let asked = Asked { request: 0, address: address(broker), leader, max_bytes: 0, loan: 0 };
        (
            reading.check(&cluster, &answer, &asked),
            reading.position.leader_epoch,
            reading.needs_leader,
        )
    }

    #[test]
    fn a_divergence_is_a_truncation_unless_only_a_follower_or_the_callers_epoch_says_so() {
        for (end, has_fetched) in [(100, true), (100, false), (120, true)] {
            assert_eq!(
                after_divergence(end, has_fetched, "leader").0.unwrap_err().kind,
                ErrorKind::Truncated
            );
        }
        assert!(matches!(
            after_divergence(120, false, "leader"),
            (Ok(Verdict::AskAgain), None, false)
        ));
        assert!(matches!(
            after_divergence(100, true, "follower"),
            (Ok(Verdict::AskAgain), Some(5), true)
        ));
    }
}
