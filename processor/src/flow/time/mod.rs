//! A task's clocks of event time, and how records move them.
//!
//! Everything that acts on time reads an [`EventClock`]: the highest timestamp that has reached it, but no
//! later than its node's *watermark*. That is the event time that every input is known to have reached. A
//! task's time is *held* while a watermark limits it.
//!
//! Between records, `task::time` works the watermarks out from *looks*: the runtime's checks, at the
//! broker, of how far the writers of the task's inputs have got. That module also defines the other words
//! used here.
//!
//! A *timed sink* writes a repartition topic whose reader depends on time. A *sighting* notes the task's
//! input offsets and the highest timestamp seen by then. A *memo* is a named number in the committed offsets'
//! metadata.

pub(crate) mod clock;
pub(crate) mod committed;
pub(crate) mod marks;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millbeck_core::{CLOCK_TOLERANCE, Timestamp};
use millbeck_stores::{Layout, Now};

use self::clock::EventClock;
use self::marks::{NodeTime, Sighting};
use super::{Env, Flow};
use crate::memos::Memo;

/// An operator's handle to its own time: see `Context::clock`.
#[derive(Clone, Copy, Debug, Default)]
pub struct OperatorClock(pub(crate) usize);

/// A clock that belongs to a node, and is committed under a name.
pub(crate) struct NodeClock {
    pub node: usize,
    pub name: Arc<str>,
    /// The memo in which the clock's time is committed.
    pub memo: Memo,
    pub clock: EventClock,
}

/// A task's clocks and watermarks.
#[derive(Default)]
pub(crate) struct TaskTime {
    /// Whether records can reach the task out of their sources' order, so that it follows looks.
    pub follows_looks: bool,
    /// Whether a watermark limits the task's time at present. Otherwise every watermark is `MAX`.
    pub held: bool,
    /// Whether the group has an instance of a version without watermarks: see `task::time::old_version`.
    pub is_beside_old_version: bool,
    /// How many times the watermarks have been withdrawn. A watermark that was queued behind async calls
    /// under a lower count is out of date, and is ignored.
    pub times_held: u64,
    /// Whether a processor of the user's has changed a timestamp, so that the inputs' watermarks
    /// cannot be compared with the timestamps behind that processor.
    pub retimed: bool,
    /// Whether the watermarks have to be carried downstream again.
    pub due: bool,
    /// Whether a watermark is waiting for a record cache to be emptied.
    pub behind_cache: bool,
    /// Whether the next record waits for a look.
    pub blocked: bool,
    /// Whether a record has come, even if that has given the task no time yet.
    pub has_records: bool,
    /// The task's stream time.
    pub stream: EventClock,
    /// The nodes' clocks. Those of the timed sinks come first, in the order of `Timing::feeds`.
    pub clocks: Vec<NodeClock>,
    /// How many records each timed sink has ever written.
    pub written: Vec<i64>,
    /// Each node's watermark, by the node's index.
    pub nodes: Vec<NodeTime>,
    /// The nodes that close windows or fire timers, and get results from a buffer or a record cache of this task.
    pub behind_buffers: Vec<usize>,
    /// The sightings that were noted at looks, oldest first. One is dropped once every input is known to be
    /// past a later one.
    pub sightings: VecDeque<Sighting>,
}

/// The parts of a [`TaskTime`] that a record can change, saved so that a skipped record can be undone.
#[derive(Default)]
pub(crate) struct SavedTime {
    has_records: bool,
    clocks: Vec<EventClock>,
    written: Vec<i64>,
    seen_by_nodes: Vec<Timestamp>,
}

impl TaskTime {
    pub fn save(&self, saved: &mut SavedTime) {
        saved.has_records = self.has_records;
        saved.clocks.clear();
        saved.clocks.extend(self.all_clocks().cloned());
        saved.written.clone_from(&self.written);
        saved.seen_by_nodes.clear();
        let nodes = if self.follows_looks { &self.nodes[..] } else { &[] };
        saved.seen_by_nodes.extend(nodes.iter().map(|node| node.seen));
    }

    pub fn go_back_to(&mut self, saved: &SavedTime) {
        let clocks = self.clocks.iter_mut().map(|it| &mut it.clock).chain([&mut self.stream]);
        clocks.zip(&saved.clocks).for_each(|(clock, saved)| clock.clone_from(saved));
        self.nodes.iter_mut().zip(&saved.seen_by_nodes).for_each(|(node, &seen)| node.seen = seen);
        self.written.clone_from(&saved.written);
        self.has_records = saved.has_records;
    }

    pub fn all_clocks(&self) -> impl Iterator<Item = &EventClock> {
        self.clocks.iter().map(|it| &it.clock).chain([&self.stream])
    }

    pub fn has_idle_clock(&self) -> bool {
        self.all_clocks().any(EventClock::goes_on_when_idle)
    }
}

impl Env {
    /// The latest timestamp that may move time: normally the wall clock.
    #[inline]
    pub fn present(&self) -> Timestamp {
        match (self.settings.trusts_future_timestamps, self.time.is_beside_old_version) {
            (true, _) => Timestamp::MAX,
            (false, true) => self.now + CLOCK_TOLERANCE,
            (false, false) => self.now,
        }
    }

    /// The stream time of the current work. For a record, that is no earlier than its key had reached before a
    /// rescale.
    #[inline]
    fn current_stream_time(&self) -> Option<Timestamp> {
        match self.tools.floors.stream_time() {
            None => self.stream_time,
            floor => self.stream_time.max(floor),
        }
    }

    #[inline]
    pub fn clocks(&self) -> Now {
        Now { stream: self.current_stream_time(), seen: self.time.stream.seen(), wall: self.now }
    }

    /// Stream time as processors see it. After the first record it is never `None`: it is the Unix epoch until
    /// it is known.
    pub fn told_stream_time(&self) -> Option<Timestamp> {
        self.current_stream_time().or(self.time.has_records.then_some(Timestamp::EPOCH))
    }

    /// Shows the stream-time clock the timestamp of the input record that is about to go downstream.
    #[inline]
    pub fn note_input(&mut self, timestamp: Timestamp) {
        let (present, time) = (self.present(), &mut self.time);
        let watermark = if time.held { Timestamp::MIN } else { Timestamp::MAX };
        time.stream.observe(timestamp, watermark, present, self.now);
        (self.stream_time, time.has_records) = (time.stream.time(), true);
    }
}

impl Flow<'_> {
    /// Notes the timestamp of a record that has reached the running node, if a user's processor may have
    /// changed it.
    #[inline]
    pub fn note_arrival(&mut self, timestamp: Timestamp) {
        let timing = &self.plan().timing;
        if self.env.time.follows_looks && timing.behind_user && timing.needs_watermark {
            let changed = timing.checks_timestamps && timestamp != self.env.provenance.timestamp;
            self.env.note_arrival_behind_user(self.node, timestamp, changed);
        }
    }

    /// Makes a row that the record cache of `store` releases the record at hand, so that it meets the time that its key
    /// had reached before a rescale.
    #[inline]
    pub fn note_cached_key(&mut self, store: usize, row_key: &[u8]) {
        let (plan, floors) = (&self.graph.stores[store], &mut self.env.tools.floors);
        if !floors.is_empty() {
            let slot_key = plan.layout.retention().map(|_| Layout::user_key(row_key));
            let placed = plan.placed_part(slot_key.as_deref().unwrap_or(row_key));
            floors.key_hash = placed.and_then(|placed| floors.hash(placed));
        }
    }

    /// Counts a record that the running sink has written, and advances the sink's clock, if it is a timed
    /// sink.
    #[inline]
    pub fn note_output(&mut self, timestamp: Timestamp) {
        if let Some(feed) = self.plan().timing.feed {
            self.env.time.written[feed] += 1;
            self.observe(OperatorClock(feed), timestamp);
        }
    }

    /// Gives the running node a clock.
    pub fn add_clock(&mut self, name: &str, idle: Option<Duration>) -> Result<OperatorClock> {
        let idle = idle.or(self.env.settings.idle_advance);
        self.env.add_clock(self.node, name, idle)
    }

    /// Shows a clock a record's timestamp. The clock advances no further than its node's watermark.
    #[inline]
    pub fn observe(&mut self, OperatorClock(index): OperatorClock, timestamp: Timestamp) {
        let (present, now, time) = (self.env.present(), self.env.now, &mut self.env.time);
        let NodeClock { node, clock, .. } = &mut time.clocks[index];
        clock.observe(timestamp, time.nodes[*node].watermark, present, now);
    }

    #[inline]
    pub fn clock(&self, OperatorClock(index): OperatorClock) -> &EventClock {
        &self.env.time.clocks[index].clock
    }
}
