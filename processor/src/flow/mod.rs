//! Passes a record through a task's nodes, depth first, and handles the failure of a node.
//!
//! A [`Step`] is one node of a running task. [`Env`] is the state that all the steps share, and a [`Flow`]
//! is one step's access to that state and to the steps downstream.
//!
//! These types and the child modules refer to each other by nature. A step is handed a flow, the flow reads
//! the graph, and the graph creates the steps. `Env` holds the work that waits behind async calls, and that
//! work is handed a flow when its turn comes.
//!
//! A *port* is one output of a node. A *call* is an async node's work for one record, except that the type
//! `Call` is one run of a punctuator. A node's *stage* counts the async nodes upstream of it.
//!
//! | Module | Its job |
//! |---|---|
//! | [`graph`] | The compiled sub-topology: nodes, edges and stores |
//! | [`pipeline`] | Async calls in flight, and what waits behind them |
//! | [`time`] | The clocks that records move |
//! | [`undo`] | Savepoints, to which a skipped record's work is rolled back |
//! | [`dead_letter`] | Writes a failed record to the dead-letter topic |
//! | [`failure`] | Puts a node's error to the error policy |
//! | [`sampling`] | Notes the records whose keys are checked |
//! | [`stopwatch`] | Estimates the time spent in each node |
//! | `trace` | Passes a record's trace context on |

pub(crate) mod dead_letter;
mod failure;
pub(crate) mod graph;
pub(crate) mod pipeline;
mod sampling;
pub(crate) mod stopwatch;
pub(crate) mod time;
#[cfg(feature = "opentelemetry")]
pub(crate) mod trace;
pub(crate) mod undo;

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use futures::future::BoxFuture;
use millbeck_core::{Drops, RawRecord, TaskId, Timestamp, TopicPartition};
use millbeck_stores::{Stamp, TaskState};

use self::dead_letter::Original;
pub use self::failure::Failure;
use self::graph::{NodePlan, SubTopology};
use self::pipeline::{Delivery, Entry, Job, Pipeline, Scene};
use self::stopwatch::Stopwatch;
use self::time::TaskTime;
use self::undo::Undo;
use crate::access::{Access, Tools};
use crate::memos::Memos;
use crate::output::Output;
use crate::placement::Sampler;
use crate::plan::{Id, StorePlace};
use crate::punctuation::{Call, Timetable};
use crate::settings::TaskSettings;

/// The task has failed, and [`Env::failure`] says why.
pub(crate) struct Halted;

/// A place from which a record is taken once.
///
/// The `Cell` keeps `Option` from putting its tag into one of the record's fields. The record would then be
/// copied in uneven parts, and the CPU stalls on each copy that reads what another has just written differently.
pub(crate) type Holder<T> = Option<Cell<T>>;

/// A record whose type is erased for the trip from one node to the next.
pub(crate) struct Parcel<'a>(&'a mut dyn Any);

impl Parcel<'_> {
    /// The record where it lies. `T` must be the type that the parent forwarded.
    #[inline(always)]
    pub fn peek<T: 'static>(&mut self) -> &T {
        self.0.downcast_mut::<Holder<T>>().and_then(Option::as_mut).expect(TYPES_AGREE).get_mut()
    }

    /// Takes the record out. `T` must be the type that the parent forwarded.
    #[inline(always)]
    pub fn open<T: 'static>(self) -> T {
        self.0.downcast_mut::<Holder<T>>().and_then(Option::take).expect(TYPES_AGREE).into_inner()
    }
}

const TYPES_AGREE: &str = "the builder's types allow an edge only between nodes that agree";

/// One node of a running task. A sink needs only `accept`, and a source nothing.
pub(crate) trait Step: Send {
    fn init(&mut self, _flow: &mut Flow<'_>) -> Result<(), Halted> {
        Ok(())
    }

    /// Processes one record from a parent.
    fn accept(&mut self, _flow: &mut Flow<'_>, _parcel: Parcel<'_>) -> Result<(), Halted> {
        Ok(())
    }

    fn punctuate(&mut self, _flow: &mut Flow<'_>, _call: Call) -> Result<(), Halted> {
        Ok(())
    }

    /// Runs the node's `on_change` callbacks; those of cached stores only when `committing`.
    fn deliver_changes(&mut self, _flow: &mut Flow<'_>, _committing: bool) -> Result<(), Halted> {
        Ok(())
    }

    /// Whether the node's record caches have changes that it has yet to forward.
    fn is_caching(&self, _state: &TaskState) -> bool {
        false
    }

    /// Whether the node has a buffer or a record cache, from which results come later than their records.
    fn holds_results(&self, _state: &TaskState) -> bool {
        false
    }

    /// The earliest timestamp of the results that wait in the node's buffer.
    fn earliest_held(&mut self, _flow: &mut Flow<'_>) -> Result<Option<Timestamp>, Halted> {
        Ok(None)
    }

    fn close(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

/// A source node's typed work for one partition: it holds that partition's next record, decoded.
pub(crate) trait Reader: Send {
    /// Decodes a record and gives its timestamp. `None` if the record is skipped or dropped, or if its
    /// serde is not ready, in which case `Env::serde_retry` is set.
    fn load(
        &mut self,
        flow: &mut Flow<'_>,
        raw: RawRecord<'_>,
        partition_time: Option<Timestamp>,
    ) -> Result<Option<Timestamp>, Halted>;

    /// Sends the loaded record downstream.
    fn emit(&mut self, flow: &mut Flow<'_>) -> Result<(), Halted>;
}

/// What a task has done since it was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Input records sent downstream.
    pub processed: u64,
    /// Errors that the policy has skipped, and records that were skipped for having no valid timestamp.
    pub skipped: u64,
    /// Records that went to the dead-letter topic.
    pub dead_letters: u64,
    /// Records and writes that were dropped on purpose.
    pub dropped: Drops,
}

/// What the task remembers about an input record while the record is processed.
#[derive(Clone, Default)]
pub(crate) struct Provenance {
    /// The size of the record's key and value.
    pub bytes: usize,
    /// The timestamp with which a user's processor was last called. Its children compare their records with
    /// this, to detect a changed timestamp.
    pub timestamp: Timestamp,
    /// The record's bytes, kept only if a dead letter or an error message may need them.
    pub original: Option<Arc<Original>>,
    /// The span in which the record is processed, if it is part of a trace.
    pub span: Option<tracing::Span>,
}

/// What all the nodes of a task share.
pub(crate) struct Env {
    pub task: TaskId,
    pub settings: TaskSettings,
    /// The partition behind each of the task's inputs.
    pub partitions: Vec<TopicPartition>,
    /// The index of the input, and the offset, of the record being processed.
    pub origin: Option<(usize, i64)>,
    pub provenance: Provenance,
    /// The stage that the current work has reached: see `topology::stages`.
    pub stage: usize,
    pub pipeline: Pipeline,
    /// When to try again a record whose serde is not ready.
    pub serde_retry: Option<Timestamp>,
    /// The wall clock, as the task was last told it.
    pub now: Timestamp,
    /// Whether the task had processed all its input when `now` was set.
    pub caught_up: bool,
    /// The stream time of the current work. For an async call's result, this is the stream time at which
    /// the call's record came.
    pub stream_time: Option<Timestamp>,
    /// The task's event-time clocks and watermarks.
    pub time: TaskTime,
    /// The task's own stores.
    pub state: TaskState,
    /// What open stores need besides: the global stores, encoding buffers, and a place for a storage error.
    pub tools: Tools,
    pub output: Output,
    /// The punctuators, and when each is due.
    pub timetable: Timetable,
    pub commit_requested: bool,
    /// How many more changes the record caches may release in this slice: see `Task::release_caches`.
    pub release_allowance: usize,
    pub counts: Counts,
    /// How many records each node has received.
    pub received: Box<[u64]>,
    pub stopwatch: Stopwatch,
    /// The drops since the task began. Unlike `counts` this is never reset, so that drops can be logged
    /// ever more rarely.
    pub all_drops: Drops,
    /// The named numbers that are committed in the metadata of the task's offsets.
    pub memos: Memos,
    pub failure: Option<Failure>,
    pub undo: Undo,
    /// For each input, the sampler that picks the records whose keys are checked.
    pub samplers: Vec<Sampler>,
}

impl Env {
    /// Clears what is known of the current input record, so that later work is not attributed to it.
    #[inline]
    pub fn forget_record(&mut self) {
        (self.origin, self.provenance.bytes, self.tools.floors.key_hash) = (None, 0, None);
        if self.tools.sample.is_some() {
            self.tools.sample = None;
        }
        if self.provenance.original.is_some() || self.provenance.span.is_some() {
            self.provenance = Provenance::default();
        }
    }

    /// The input record that led to the current work, if its bytes were kept.
    pub fn original(&self) -> Option<&Original> {
        let is_it = |it: &&Original| it.origin.is_none() || it.origin == self.blamed();
        self.provenance.original.as_deref().filter(is_it)
    }

    /// The input and the offset that an error is to name.
    fn blamed(&self) -> Option<(usize, i64)> {
        self.origin.filter(|_| !self.undo.is_blameless)
    }

    /// The current input record and stream time, saved for work that waits behind async calls.
    pub fn scene(&self) -> Scene {
        Scene {
            origin: self.origin,
            stream_time: self.stream_time,
            key_hash: self.tools.floors.key_hash,
            provenance: self.provenance.clone(),
        }
    }

    /// Opens the store at `place`. Writes to it get `stamp`.
    #[inline]
    pub fn access<'a>(
        &'a mut self,
        graph: &'a SubTopology,
        place: StorePlace,
        stamp: &'a Stamp,
    ) -> Access<'a> {
        let now = self.clocks();
        Access::new(graph.store(place), place, &mut self.state, &self.tools, now, stamp)
    }
}

/// The running node's view of its task. Parents come before children in `graph`, so everything
/// that it can forward to is in `downstream`.
pub(crate) struct Flow<'a> {
    pub graph: &'a SubTopology,
    pub node: usize,
    pub downstream: &'a mut [Box<dyn Step>],
    pub env: &'a mut Env,
}

impl<'a> Flow<'a> {
    /// Borrows the step of `node`, and a flow over the steps after it. `steps` may be any tail of the
    /// task's steps that includes `node`.
    #[inline(always)]
    pub fn enter(
        graph: &'a SubTopology,
        node: usize,
        steps: &'a mut [Box<dyn Step>],
        env: &'a mut Env,
    ) -> (&'a mut dyn Step, Self) {
        env.stopwatch.switch_to(node);
        let index = node - (graph.nodes.len() - steps.len());
        let (upstream, downstream) = steps.split_at_mut(index + 1);
        (&mut *upstream[index], Self { graph, node, downstream, env })
    }

    #[inline]
    pub fn reborrow(&mut self) -> Flow<'_> {
        Flow { graph: self.graph, node: self.node, downstream: self.downstream, env: self.env }
    }

    /// The running node's fixed description.
    #[inline]
    pub fn plan(&self) -> &'a NodePlan {
        &self.graph.nodes[self.node]
    }

    /// What a store write at `timestamp` inherits from the current input record, without headers.
    #[inline]
    pub fn stamp(&self, timestamp: Timestamp) -> Stamp {
        Stamp { timestamp, origin: self.env.origin, ..Stamp::default() }
    }

    /// Passes a record to each child of `port`. The last child gets the original, so a straight chain
    /// clones nothing.
    #[inline(always)]
    pub fn forward<T: Send + 'static>(&mut self, port: usize, record: T) -> Result<(), Halted> {
        self.forward_from(port, &mut Some(Cell::new(record)))
    }

    /// As `forward`, for a record that need not be moved until a child takes it. It may be left in `holder`.
    #[inline(always)]
    pub fn forward_from<T: Send + 'static>(
        &mut self,
        port: usize,
        holder: &mut Holder<T>,
    ) -> Result<(), Halted> {
        self.check()?;
        let port = &self.plan().ports[port];
        let Some((&last, others)) = port.children.split_last() else { return Ok(()) };
        for &child in others {
            self.hand(child, &mut holder.as_mut().map(|it| Cell::new(port.copy(it.get_mut()))))?;
        }
        self.hand(last, holder)
    }

    /// Delivers a record to one child.
    #[inline(always)]
    fn hand<T: Send + 'static>(
        &mut self,
        child: usize,
        holder: &mut Holder<T>,
    ) -> Result<(), Halted> {
        self.env.received[child] += 1;
        if self.graph.nodes[child].stage > self.env.stage {
            let mut holder = holder.take();
            return self.hand_over_stages(
                child,
                Box::new(move |step, flow| step.accept(flow, Parcel(&mut holder))),
            );
        }
        let (step, mut flow) = Flow::enter(self.graph, child, self.downstream, self.env);
        let accepted = step.accept(&mut flow, Parcel(holder));
        self.env.stopwatch.switch_to(self.node);
        accepted
    }

    /// Delivers a record to a child in a later stage. The record has bypassed async nodes, so it is queued
    /// if any of their calls are still pending.
    #[cold]
    fn hand_over_stages(&mut self, child: usize, delivery: Delivery) -> Result<(), Halted> {
        let (from, stage) = (self.env.stage, self.graph.nodes[child].stage);
        if let Some(queue) = self.env.pipeline.obstacle(from, stage) {
            let entry =
                Entry { node: child, stage, scene: self.env.scene(), job: Job::Record(delivery) };
            self.env.pipeline.push(queue, entry);
            return Ok(());
        }
        self.env.stage = stage;
        let (step, mut flow) = Flow::enter(self.graph, child, self.downstream, self.env);
        let delivered = delivery(step, &mut flow);
        self.env.stage = from;
        self.env.stopwatch.switch_to(self.node);
        delivered
    }

    /// Queues an async call of the running node. Calls with the same `key` hash run one after another.
    pub fn start_call(&mut self, key: Option<u64>, future: BoxFuture<'static, Delivery>) {
        let (stage, job) =
            (self.plan().exit_stage(), Job::Call { key, future: Some(future), result: None });
        self.env
            .pipeline
            .push(stage, Entry { node: self.node, stage, scene: self.env.scene(), job });
    }

    /// Opens a store for the running node. `None` if the store is not attached to this node.
    #[inline]
    pub fn access<'s>(&'s mut self, store: Id, stamp: &'s Stamp) -> Option<Access<'s>> {
        let place = self.plan().store_place(store)?;
        Some(self.env.access(self.graph, place, stamp))
    }
}
