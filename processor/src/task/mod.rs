//! The task, which runs one partition of a sub-topology.
//!
//! A [`Task`] is a synchronous value that knows nothing of Kafka. The runtime's actors and the test driver
//! both drive it in the same way:
//!
//! - [`Task::offer`] hands it fetched records, and [`Task::advance_to`] the wall clock;
//! - [`Task::step`] processes one record, and [`Task::next_deadline`] tells when timed work is next due;
//! - [`Task::seal`] ends a *commit batch*, which is the work between two commits, and yields what must be
//!   committed.
//!
//! A *memo* is a named number that is committed in the offsets' metadata. A *call* is the work of an async
//! node for one record. A *look* is the runtime's check of how far the writers of the task's inputs have
//! got.
//!
//! A *watermark* is the event time that every input is known to have reached. An input's *head* is its next
//! record, already decoded. A *tick* is a due run of a punctuator.

mod calls;
mod input;
mod row_sample;
mod seal;
mod stored_rows;
mod time;
mod upstream;

use std::mem;
use std::sync::{Arc, Mutex};

use millbeck_core::Causes;
use millbeck_core::{
    DropReason, Drops, Error, ErrorKind, Fetched, TaskId, Timestamp, TopicPartition, catch_panic,
};
use millbeck_stores::{Stamp, TaskState};

use self::input::Input;
pub use self::input::Position;
pub use self::row_sample::RowSample;
pub use self::seal::CommitBatch;
pub use self::time::{LookWanted, TimeReport, TimeStatus, WriterProgress, with_more_memos};
pub use self::upstream::{Complete, InOrder, InputLook, PRODUCER_SLACK};
use crate::access::{Access, GlobalState, Tools};
pub use crate::floors::{Floor, KeyShare};
use crate::flow::graph::{SourcePlan, SubTopology};
use crate::flow::pipeline::{Loan, Pipeline};
use crate::flow::stopwatch::Stopwatch;
pub use crate::flow::time::OperatorClock;
pub use crate::flow::{Counts, Failure};
use crate::flow::{Env, Flow, Halted, Step};
pub use crate::memos::names::RESET_MEMO;
pub use crate::memos::{Memo, Remembered, highest, names as memo_names, spare_bytes};
pub use crate::output::TopicOutput;
use crate::placement::Sampler;
pub use crate::placement::{Partitioners, Placements, is_repeatable, unrepeatable};
use crate::plan::Id;
use crate::punctuation::Clock;
pub use crate::settings::TaskSettings;

/// One partition's worth of a sub-topology: its processors, stores and input queues.
pub struct Task {
    graph: Arc<SubTopology>,
    /// The running instance of each node, by the node's index. Empty until `init`.
    steps: Vec<Box<dyn Step>>,
    inputs: Vec<Input>,
    /// The state that all nodes share: stores, clocks, output and the current record.
    env: Env,
    /// The place through which async calls borrow the stores while they are polled.
    loan: Arc<Mutex<Loan>>,
    /// When the wait for an idle input ends.
    idle_deadline: Option<Timestamp>,
    /// The memo with the stream time up to which every tick has run. `None` unless `init` scheduled a
    /// stream-time punctuator.
    ticked: Option<Memo>,
    /// See [`identify_writers`](Self::identify_writers).
    writers: u32,
}

impl Task {
    /// A task over restored `state`, with no inputs and no processors yet.
    pub fn new(
        graph: Arc<SubTopology>,
        id: TaskId,
        settings: TaskSettings,
        state: TaskState,
        globals: GlobalState,
    ) -> Self {
        let tools = || Tools::new(globals.clone(), settings.max_record_bytes);
        let loan = Loan { state: None, tools: tools(), now: Timestamp::EPOCH };
        let env = Env {
            tools: tools(),
            pipeline: Pipeline::new(graph.clone(), loan, settings.error_policy.undoes()),
            provenance: Default::default(),
            stage: 0,
            serde_retry: None,
            task: id,
            settings,
            partitions: Vec::new(),
            origin: None,
            now: Timestamp::EPOCH,
            caught_up: false,
            stream_time: None,
            time: Default::default(),
            state,
            output: Default::default(),
            timetable: Default::default(),
            commit_requested: false,
            release_allowance: usize::MAX,
            counts: Counts::default(),
            received: vec![0; graph.nodes.len()].into(),
            stopwatch: Stopwatch::new(graph.nodes.len()),
            all_drops: Drops::default(),
            memos: Default::default(),
            failure: None,
            undo: Default::default(),
            samplers: Vec::new(),
        };
        Self {
            graph,
            steps: Vec::new(),
            inputs: Vec::new(),
            loan: env.pipeline.loan.clone(),
            env,
            idle_deadline: None,
            ticked: None,
            writers: 0,
        }
    }

    /// The task's id.
    pub fn id(&self) -> TaskId {
        self.env.task
    }

    /// Adds a partition for one of the sub-topology's sources, and gives its index among the task's inputs.
    ///
    /// `partitions` is the topic's partition count. The input is `interleaved` if several tasks write it,
    /// or write a topic upstream of it.
    pub fn add_input(
        &mut self,
        source: &SourcePlan,
        (partition, partitions): (TopicPartition, u32),
        start: Position,
        interleaved: bool,
    ) -> usize {
        let mut input = Input::new(source, start);
        input.upstream.interleaved = interleaved;
        self.inputs.push(input);
        let has_stores = !self.graph.stores.is_empty();
        let partitioners = &self.env.settings.partitioners;
        let known = partitioners.known(&partition.topic, source);
        let sampler = Sampler::new(known, &partition, partitions, has_stores, partitioners);
        self.env.samplers.push(sampler);
        self.env.partitions.push(partition);
        self.inputs.len() - 1
    }

    /// Loads the memos that were committed with an input's offset.
    pub fn load_memos(&mut self, memos: Remembered) {
        self.env.memos.load(memos);
    }

    /// Sets a hash of the topics and tasks that can write the task's inputs. Watermarks that were committed
    /// under another hash are not taken up, since a new writer may be behind them.
    pub fn identify_writers(&mut self, hash: u32) {
        self.writers = hash;
    }

    /// Adds these memos to every commit, as far as the task's own memos leave room.
    pub fn commit_also(&mut self, memos: Remembered) {
        self.env.memos.constant = memos;
    }

    /// Creates the processors and initializes them, children first.
    pub fn init(&mut self, now: Timestamp) -> Result<(), Failure> {
        self.set_wall_clock(now);
        self.resume_time()?;
        self.check_stored_rows()?;
        for node in &self.graph.nodes {
            let step = catch_panic(|| Ok(node.new_step(&self.env.settings))).map_err(|cause| {
                let error = Error::new(ErrorKind::Processing, "cannot create a processor");
                error.caused_by(cause).in_task(self.env.task).in_node(&node.name)
            })?;
            self.steps.push(step);
        }
        self.run(|task| {
            for node in (0..task.steps.len()).rev() {
                let (step, mut flow) = task.enter(node);
                step.init(&mut flow)?;
            }
            task.resume_ticks();
            task.find_nodes_behind_buffers();
            task.resume_floors();
            task.deliver_changes(false)
        })?;
        self.reserve_time_memos()
    }

    /// Borrows a node's running instance, and its view of the task, in order to call it.
    #[inline]
    fn enter(&mut self, node: usize) -> (&mut dyn Step, Flow<'_>) {
        self.env.stage = self.graph.nodes[node].stage;
        Flow::enter(&self.graph, node, &mut self.steps, &mut self.env)
    }

    /// Runs `work`, and returns the task's failure if it has one. A task that has failed refuses all
    /// further work.
    #[inline]
    fn run<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Halted>,
    ) -> Result<T, Failure> {
        let done =
            if self.env.failure.is_none() { work(self).unwrap_or_default() } else { T::default() };
        self.env.forget_record();
        self.env.stage = 0;
        self.env.stopwatch.stop();
        self.env.failure.clone().map_or(Ok(done), Err)
    }

    /// Runs work that is too rare or too uneven to be sampled, and measures all of it.
    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.env.stopwatch.start();
        let done = work(self);
        self.env.stopwatch.resume(outer);
        done
    }

    /// Whether an input has no records left, and so will take an [`offer`](Self::offer).
    pub fn is_hungry(&self, input: usize) -> bool {
        self.inputs[input].is_hungry()
    }

    /// The inputs in which the task has processed every record that the broker had.
    pub fn caught_up_inputs(&self) -> impl Iterator<Item = &TopicPartition> {
        let inputs = self.env.partitions.iter().zip(&self.inputs);
        inputs.filter_map(|(partition, input)| input.is_caught_up().then_some(partition))
    }

    /// Whether a record is waiting until its serde is ready.
    pub fn awaits_serde(&self) -> bool {
        self.env.serde_retry.is_some()
    }

    /// Whether a record has been waiting for its serde for longer than a working schema registry would
    /// take.
    pub fn is_stalled(&self) -> bool {
        const PATIENCE: std::time::Duration = std::time::Duration::from_secs(5);
        let mut waits = self.inputs.iter().filter_map(|input| input.pending_since);
        waits.any(|since| self.env.now.since(since) >= PATIENCE)
    }

    /// Makes the next step retry the record that is waiting for its serde.
    pub fn retry_serde(&mut self) {
        self.env.serde_retry = None;
    }

    /// How many inputs have no records left.
    #[inline]
    pub fn hungry_inputs(&self) -> usize {
        self.inputs.iter().filter(|input| input.is_hungry()).count()
    }

    /// Hands the next fetched records to an input, which must be [hungry](Self::is_hungry).
    pub fn offer(&mut self, input: usize, fetched: Fetched) {
        self.inputs[input].offer(fetched);
    }

    /// Does one piece of work, and returns whether there was any.
    ///
    /// Results of async calls come first, then an unfinished punctuator, and then a watermark that has
    /// moved. After those, the task processes the record with the lowest timestamp, unless it must wait for
    /// an input. With no record to take, it deletes some keys whose TTL has expired.
    #[inline]
    pub fn step(&mut self) -> Result<bool, Failure> {
        self.run(|task| {
            task.env.stopwatch.start_if_sampled();
            if task.has_calls() {
                let released = task.release_one()?;
                if released || !task.has_room() {
                    return Ok(released);
                }
            }
            if let Some(call) = task.env.timetable.take_repeat() {
                return task.repeat(call).map(|()| true);
            }
            if task.is_time_due() {
                return task.carry_watermarks().map(|()| true);
            }
            if task.awaits_serde() {
                return Ok(false);
            }
            for (index, input) in task.inputs.iter_mut().enumerate() {
                if input.needs_head() {
                    let (_, mut flow) =
                        Flow::enter(&task.graph, input.source, &mut task.steps, &mut task.env);
                    if !input.load_head(&mut flow, index)? {
                        return Ok(true);
                    }
                }
            }
            // Loading a record can move an input past transaction markers, and so to the offset from which
            // a look's watermark applies.
            let Some(index) = task.choose_input() else {
                task.env.stopwatch.rest();
                return Ok(task.is_time_due() || task.sweep()?);
            };
            if !task.admit(index) || (task.has_timers() && task.queue_timers_before(index)) {
                return Ok(true);
            }
            task.process_head(index)?;
            task.punctuate(Clock::Stream)?;
            Ok(true)
        })
    }

    /// Sends the head of the input `index` through the topology.
    #[inline]
    fn process_head(&mut self, index: usize) -> Result<(), Halted> {
        let source = self.inputs[index].source;
        let Some(timestamp) = self.inputs[index].take_head(&mut self.env, index) else {
            return Ok(());
        };
        let stands = self.as_one_record(source, |task| {
            task.env.note_input(timestamp);
            let (_, mut flow) = Flow::enter(&task.graph, source, &mut task.steps, &mut task.env);
            task.inputs[index].emit(&mut flow)?;
            task.deliver_changes(false)
        })?;
        if stands {
            self.inputs[index].note_time(timestamp, self.env.present());
        }
        self.env.counts.processed += 1;
        self.env.received[source] += 1;
        self.env.note_buffers_changed();
        Ok(())
    }

    /// Does the work of one input record, which begins at `node`. Returns `false` if the policy skipped the
    /// record and the work was undone.
    #[inline]
    fn as_one_record(
        &mut self,
        node: usize,
        work: impl FnOnce(&mut Self) -> Result<(), Halted>,
    ) -> Result<bool, Halted> {
        if !self.env.settings.error_policy.undoes() {
            return work(self).map(|()| true);
        }
        self.env.set_savepoint();
        self.env.undo.is_in_record = true;
        let outcome = work(self);
        self.env.undo.is_in_record = false;
        let skipping = self.env.undo.skipping.take();
        self.env.end_savepoint(skipping.is_some());
        let call_writes = std::mem::take(&mut self.env.undo.call_writes);
        match skipping.and_then(|reaction| Some((reaction, self.env.failure.take()?))) {
            Some((reaction, failure)) => {
                let (_, mut flow) = self.enter(node);
                flow.pass_over(failure.error, reaction)?;
                call_writes.take_back(&mut flow)?;
                self.deliver_changes(false).map(|()| false)
            }
            None => outcome.map(|()| true),
        }
    }

    /// How many records each node has received since the task was created.
    pub fn received(&self) -> &[u64] {
        &self.env.received
    }

    /// An estimate of the nanoseconds that the task has spent in each node since it was created.
    pub fn busy_nanos(&self) -> &[u64] {
        self.env.stopwatch.nanos()
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> Counts {
        let stores = self.env.state.stores.iter_mut();
        let expired = stores.map(|store| store.take_expired_writes()).sum();
        self.env.counts.dropped.count(DropReason::Expired, expired);
        mem::take(&mut self.env.counts)
    }

    /// The task's stores.
    pub fn state(&self) -> &TaskState {
        &self.env.state
    }

    /// The task's stores, to commit or checkpoint.
    pub fn state_mut(&mut self) -> &mut TaskState {
        &mut self.env.state
    }

    pub(crate) fn access<'a>(&'a mut self, store: Id, stamp: &'a Stamp) -> Option<Access<'a>> {
        let place = self.graph.store_place(store)?;
        Some(self.env.access(&self.graph, place, stamp))
    }

    /// Closes the processors, and gives back the stores without their uncommitted writes.
    pub fn close(mut self) -> TaskState {
        let pipeline = self.env.pipeline;
        if let Err(cause) = catch_panic(|| {
            drop(pipeline);
            Ok(())
        }) {
            tracing::warn!(task = %self.env.task, "dropping a call failed: {}", Causes(&cause));
        }
        for (mut step, node) in self.steps.drain(..).zip(&self.graph.nodes) {
            if let Err(cause) = catch_panic(move || step.close()) {
                tracing::warn!(task = %self.env.task, node = ?node.name, "a processor's close failed: {}", Causes(&cause));
            }
        }
        self.env.state.stores.iter_mut().for_each(|store| store.roll_back());
        self.env.state
    }
}
