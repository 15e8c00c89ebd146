//! A task's queue of fetched records for each input partition.
//!
//! The *head* of an input is its next record, which is decoded early so that the task can compare
//! timestamps between inputs. An input is *hungry* when it has no records left and can take the next fetch.

use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Batch, Fetched, LogPosition, Timestamp};
use millbeck_stores::{TaskState, WARM_RECORDS};

use super::upstream::Upstream;
use crate::flow::dead_letter::Original;
use crate::flow::graph::SourcePlan;
use crate::flow::{Env, Flow, Halted, Reader};
use crate::placement::Sample;

/// How far a task has got in one input partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The first offset that is not processed.
    pub offset: i64,
    /// The highest timestamp processed from this partition, apart from those ahead of the wall clock.
    pub partition_time: Option<Timestamp>,
    /// The leader epoch of the record before `offset`, or a later one, if that is known.
    pub leader_epoch: Option<i32>,
}

impl Position {
    /// The offset with its leader epoch.
    pub fn in_log(self) -> LogPosition {
        LogPosition { offset: self.offset, leader_epoch: self.leader_epoch }
    }
}

/// One input partition's queue.
pub(crate) struct Input {
    /// The index of the source node that reads this partition.
    pub source: usize,
    /// What is known of how far the partition's writers have got.
    pub upstream: Upstream,
    reader: Box<dyn Reader>,
    /// How many bytes at the end of a key have no say in its partition.
    unhashed_tail: usize,
    fetched: Fetched,
    /// The index in `fetched` of the next record to decode.
    cursor: usize,
    /// The offset and timestamp of the record that `reader` holds.
    head: Option<(i64, Timestamp)>,
    head_bytes: usize,
    /// The hash of the head's key, if the task needs that to find the key's time before a rescale.
    head_key_hash: Option<u32>,
    /// The head as it was read, if a dead letter or an error may need it.
    original: Option<Arc<Original>>,
    /// `Some` if the head is in the sample whose keys are checked.
    sample: Option<Box<Sample>>,
    position: Position,
    /// Since when the task has been waiting for this partition, which has no lag.
    idle_since: Option<Timestamp>,
    /// Since when the next record has been waiting for a serde that is `Pending`.
    pub pending_since: Option<Timestamp>,
}

/// Whether a task must wait for this input before it takes a record from another.
pub(crate) enum Wait {
    No,
    /// The input has no lag, and `max.task.idle.ms` ends at this wall-clock time.
    Until(Timestamp),
    /// The broker may have records that are not fetched yet.
    ForFetch,
}

impl Input {
    pub fn new(source: &SourcePlan, position: Position) -> Self {
        Self {
            source: source.node,
            upstream: Upstream::default(),
            reader: (source.new_reader)(),
            unhashed_tail: source.unhashed_tail,
            fetched: Fetched::default(),
            cursor: 0,
            head: None,
            head_bytes: 0,
            head_key_hash: None,
            original: None,
            sample: None,
            position,
            idle_since: None,
            pending_since: None,
        }
    }

    #[inline]
    pub fn position(&self) -> Position {
        self.position
    }

    pub fn forget_partition_time_if(&mut self, is_wrong: impl FnOnce(Timestamp) -> bool) {
        self.position.partition_time.take_if(|time| is_wrong(*time));
    }

    #[inline]
    pub fn is_hungry(&self) -> bool {
        self.head.is_none() && self.cursor == self.fetched.records.len()
    }

    /// Whether all that the broker had has been processed.
    pub fn is_caught_up(&self) -> bool {
        self.is_hungry() && self.fetched.caught_up
    }

    /// Takes the next fetch. The input must be hungry.
    pub fn offer(&mut self, fetched: Fetched) {
        debug_assert!(self.is_hungry());
        self.position.leader_epoch = fetched.leader_epoch;
        (self.fetched, self.cursor) = (fetched, 0);
        self.pass_gap();
    }

    /// Moves past markers and aborted records, so that a finished input shows no lag.
    #[inline]
    fn pass_gap(&mut self) {
        if self.is_hungry() {
            self.position.offset = self.position.offset.max(self.fetched.next_offset);
            (self.fetched.records, self.cursor) = (Batch::default(), 0);
        }
    }

    #[inline]
    pub fn head_timestamp(&self) -> Option<Timestamp> {
        self.head.map(|(_, timestamp)| timestamp)
    }

    #[inline]
    pub fn needs_head(&self) -> bool {
        self.head.is_none() && !self.is_hungry()
    }

    /// Decodes one record, and tells whether it became the head. `index` is this input's number.
    #[inline]
    pub fn load_head(&mut self, flow: &mut Flow<'_>, index: usize) -> Result<bool, Halted> {
        let Some((raw, &offset)) = self.fetched.records.get(self.cursor) else { return Ok(false) };
        if self.cursor.is_multiple_of(WARM_RECORDS) {
            self.warm(&mut flow.env.state);
        }
        self.cursor += 1;
        // A client can deliver an offset twice.
        if offset >= self.position.offset {
            flow.env.origin = Some((index, offset));
            self.head_bytes = raw.key.map_or(0, <[u8]>::len) + raw.value.map_or(0, <[u8]>::len);
            let floors = &flow.env.tools.floors;
            self.head_key_hash = (raw.key.filter(|_| !floors.is_empty()))
                .and_then(|key| floors.hash(&key[..key.len().saturating_sub(self.unhashed_tail)]));
            let settings = &flow.env.settings;
            if settings.dead_letter_topic.is_some() || settings.errors_quote_records {
                self.original = Some(Arc::new(Original::new(flow.env.origin, &raw)));
                flow.env.provenance.original = self.original.clone();
            }
            if let Some(sample) = flow.env.sample_input(index, raw.key) {
                self.sample = Some(sample);
            }
            let timestamp = self.reader.load(flow, raw, self.position.partition_time)?;
            if timestamp.is_none() && flow.env.serde_retry.is_some() {
                self.cursor -= 1;
                self.pending_since.get_or_insert(flow.env.now);
                return Ok(false);
            }
            self.pending_since = None;
            self.head = timestamp.map(|timestamp| (offset, timestamp));
            self.sample.take_if(|_| timestamp.is_none());
            self.position.offset = offset + i64::from(self.head.is_none());
            self.idle_since = None;
        }
        self.pass_gap();
        Ok(self.head.is_some())
    }

    /// Shows the stores the next few records, so that they can prepare for the lookups that are likely to
    /// come.
    fn warm(&self, state: &mut TaskState) {
        let next = (self.cursor..).take(WARM_RECORDS);
        let next = next.map_while(|index| Some(self.fetched.records.get(index)?.0));
        state.stores.iter_mut().for_each(|store| store.warm(next.clone()));
    }

    /// Makes the head the task's current record, moves the position past it, and gives its timestamp.
    #[inline]
    pub fn take_head(&mut self, env: &mut Env, index: usize) -> Option<Timestamp> {
        let (offset, timestamp) = self.head.take()?;
        (env.origin, env.provenance.bytes) = (Some((index, offset)), self.head_bytes);
        env.tools.floors.key_hash = self.head_key_hash;
        if let Some(original) = self.original.take() {
            env.provenance.original = Some(original);
        }
        if let Some(sample) = self.sample.take() {
            env.tools.sample = Some(sample);
        }
        self.position.offset = offset + 1;
        self.pass_gap();
        Some(timestamp)
    }

    /// Sends the record that was taken downstream.
    #[inline]
    pub fn emit(&mut self, flow: &mut Flow<'_>) -> Result<(), Halted> {
        self.reader.emit(flow)
    }

    /// Advances the partition time by a record that was processed and not skipped. A timestamp later than
    /// `present` is ignored.
    #[inline]
    pub fn note_time(&mut self, timestamp: Timestamp, present: Timestamp) {
        let credible = Some(timestamp).filter(|&timestamp| timestamp <= present);
        self.position.partition_time = self.position.partition_time.max(credible);
    }

    /// Whether the task must wait for this input, while another input has a record. An empty queue does not
    /// mean an empty partition: the broker may have records that are not fetched yet.
    #[inline]
    pub fn wait(&mut self, max_idle: Duration, now: Timestamp) -> Wait {
        if self.head.is_some() {
            return Wait::No;
        }
        if !self.fetched.caught_up {
            self.idle_since = None;
            return Wait::ForFetch;
        }
        let since = self.idle_since.map_or(now, |since| since.min(now));
        self.idle_since = Some(since);
        if since + max_idle > now { Wait::Until(since + max_idle) } else { Wait::No }
    }
}
