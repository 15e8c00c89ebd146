//! What the fetcher knows of one partition that it reads, and what a broker's answer changes about that.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::PartitionData;
use millbeck_core::{LogPosition, TopicPartition};
use tokio::time::Instant;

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

pub(super) struct Reading {
    pub routing: Routing,
    /// The position after the last record in the partition's inbox.
    pub position: LogPosition,
    pub place: Place,
    pub forecast: Forecast,
    pub asked: Option<Asked>,
    pub last_answer: Instant,
    /// Whether the position's epoch comes from a fetched batch, and not from the caller.
    has_fetched: bool,
    /// The follower to read from, and until when.
    replica: Option<(Arc<Address>, Instant)>,
}

impl Reading {
    pub fn new(cluster: &Cluster, partition: TopicPartition, position: LogPosition) -> Self {
        Self {
            routing: Routing::new(cluster, partition),
            position,
            place: Place::Unknown,
            forecast: Forecast::default(),
            asked: None,
            last_answer: Instant::now(),
            has_fetched: false,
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

    /// Deals with an answer that brings no records, and returns whether this is one that can.
    ///
    /// # Errors
    /// If the partition cannot be read any further.
    pub fn check(
        &mut self,
        cluster: &Cluster,
        answer: &PartitionData,
        asked: &Asked,
    ) -> Result<bool> {
        let is_from_leader =
            self.routing.route.as_ref().is_some_and(|it| it.address == asked.address);
        let common_end = answer.diverging_epoch.end_offset;
        let error = match Error::check(answer.error_code) {
            Err(error) => error,
            Ok(()) if common_end >= self.position.offset => {
                // The log has all that was read. Only the epoch is one in which nothing was written.
                self.position.leader_epoch = None;
                return Ok(false);
            }
            Ok(()) if common_end >= 0 => Error::new(
                ErrorKind::Truncated,
                format_args!("the log has been cut short at {common_end}"),
            ),
            Ok(()) => {
                return Ok(!self.follow_redirection(cluster, *answer.preferred_read_replica, asked));
            }
        };
        let is_out_of_range = error.refusal() == Some(ResponseError::OffsetOutOfRange);
        let is_of_position = is_out_of_range || error.kind == ErrorKind::Truncated;
        if is_out_of_range
            && is_from_leader
            && !self.has_fetched
            && self.position.leader_epoch.take().is_some()
        {
            // A broker says the same of an epoch that it does not know, such as one from another cluster.
            return Ok(false);
        }
        // A follower, or a leader that has been replaced meanwhile, may only be behind.
        let may_pass = error.is_retriable()
            || error.refusal() == Some(ResponseError::UnknownServerError)
            || (is_of_position && !is_from_leader);
        if !may_pass {
            return Err(error);
        }
        let hint = &answer.current_leader;
        self.reroute(
            cluster,
            error,
            asked,
            Leader { broker: *hint.leader_id, epoch: hint.leader_epoch },
        );
        Ok(false)
    }

    /// Returns whether the leader has sent the reader to another `replica`, or -1 for none.
    fn follow_redirection(&mut self, cluster: &Cluster, replica: i32, asked: &Asked) -> bool {
        let address = cluster.metadata().address(replica);
        match address {
            _ if replica < 0 => return false,
            Some(address) if address == asked.address => return false,
            Some(address) => self.replica = Some((address, Instant::now() + REPLICA_LEASE)),
            None => self.reroute(
                cluster,
                ResponseError::ReplicaNotAvailable.into(),
                asked,
                Leader::UNKNOWN,
            ),
        }
        true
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
            if answer.records.as_ref().is_none_or(|records| records.is_empty())
                && asked.max_bytes < LARGEST_GUESS
            {
                // A broker sends nothing of a first batch that exceeds the limit (KIP-74).
                self.forecast.batch_bytes = (2 * asked.max_bytes).min(LARGEST_GUESS);
            } else {
                self.routing.pause(cluster, ResponseError::OffsetNotAvailable.into());
            }
        }
        has_reached_end
    }
}
