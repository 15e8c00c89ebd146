//! A task: a synchronous value that is handed records and the time, and yields output and its next
//! deadline. The runtime's actors and the test driver step this same value.

mod calls;
mod dead_letter;
pub(crate) mod flow;
pub(crate) mod input;
mod memos;
pub(crate) mod output;
pub(crate) mod pipeline;
#[cfg(feature = "opentelemetry")]
pub(crate) mod trace;

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millbeck_core::{
    DropReason, Drops, Error, ErrorKind, TaskId, Timestamp, TopicPartition, catch_panic,
};
use millbeck_stores::{Logged, Now, Stamp, TaskState};

use self::flow::{Env, Flow, Halted, Step};
pub use self::input::{Fetched, Position};
use self::input::{Input, Wait};
pub use self::memos::{Memo, RESET_MEMO, Remembered};
pub use self::output::TopicOutput;
use self::pipeline::Pipeline;
use crate::asynchronous::Loan;
use crate::policy::ErrorPolicy;
use crate::processor::{MAX_CHANGE_ROUNDS, endless_changes};
use crate::punctuation::{Call, Clock};
use crate::store::{Access, GlobalState, Tools};
use crate::topology::{Id, RecordTime, SourcePlan, SubTopology};

/// The part of the configuration that shapes a task's results.
#[derive(Clone, Debug)]
pub struct TaskSettings {
    /// The prefix of internal topics.
    pub application_id: Arc<str>,
    /// How long to wait for an input that has no lag. `None` waits for no input, lagging or not.
    pub max_idle: Option<Duration>,
    /// Whether stores that ask for a record cache get one.
    pub record_cache: bool,
    /// Whether a sink may write a timestamp of 0, which only the test driver can take.
    pub writes_timestamp_zero: bool,
    /// The size limit of an output or changelog record.
    pub max_record_bytes: usize,
    /// The timestamps of a source that has no extractor of its own.
    pub record_time: RecordTime,
    /// What to do about bad records.
    pub error_policy: ErrorPolicy,
    /// Where those go that the policy wants as dead letters.
    pub dead_letter_topic: Option<String>,
}

impl TaskSettings {
    /// Kafka Streams' defaults.
    pub fn new(application_id: &str) -> Self {
        Self {
            application_id: application_id.into(),
            max_idle: Some(Duration::ZERO),
            record_cache: true,
            writes_timestamp_zero: false,
            max_record_bytes: 1 << 20,
            record_time: RecordTime::default(),
            error_policy: ErrorPolicy::default(),
            dead_letter_topic: None,
        }
    }
}

/// Why a task cannot go on. Nothing that it did since its last seal may be committed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The cause and the place.
    pub error: Error,
    /// Whether the policy wants the task restarted, rather than the application stopped.
    pub restart: bool,
}

impl Failure {
    /// A serde that is not ready for what a store holds soon will be.
    fn of_store(error: Error) -> Self {
        Self { restart: error.kind() == ErrorKind::Unavailable, error }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, restart: false }
    }
}

/// What a task has done since it was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Input records sent downstream.
    pub processed: u64,
    /// Errors skipped by policy, and records passed over for their timestamps.
    pub skipped: u64,
    /// Those of them that went to the dead-letter topic.
    pub dead_letters: u64,
    /// Records and writes passed over on purpose.
    pub dropped: Drops,
}

/// The end of an epoch: what must commit together with all output taken before it.
pub struct Epoch {
    /// The output that had not been taken.
    pub output: Vec<TopicOutput>,
    /// The records for each changelog.
    pub changelogs: Vec<(TopicPartition, Logged)>,
    /// Every input's position, moved or not.
    pub positions: Vec<(TopicPartition, Position)>,
    /// What is committed with each of them.
    pub memos: Remembered,
}

/// One partition's worth of a sub-topology: its processors, stores and input queues.
pub struct Task {
    graph: Arc<SubTopology>,
    steps: Vec<Box<dyn Step>>,
    inputs: Vec<Input>,
    env: Env,
    loan: Arc<Mutex<Loan>>,
    /// When the wait for an idle input ends.
    idle_deadline: Option<Timestamp>,
    /// The stream time up to which every tick has been dealt with, if `init` scheduled any.
    ticked: Option<Memo>,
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
            pipeline: Pipeline::new(graph.clone(), loan),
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
            state,
            output: Default::default(),
            timetable: Default::default(),
            commit_requested: false,
            release_allowance: usize::MAX,
            counts: Counts::default(),
            received: vec![0; graph.nodes.len()].into(),
            all_drops: Drops::default(),
            memos: Default::default(),
            failure: None,
        };
        Self {
            graph,
            steps: Vec::new(),
            inputs: Vec::new(),
            loan: env.pipeline.loan.clone(),
            env,
            idle_deadline: None,
            ticked: None,
        }
    }

    /// The task's id.
    pub fn id(&self) -> TaskId {
        self.env.task
    }

    /// Adds a partition for one of the sub-topology's sources, and gives its number as an input.
    pub fn add_input(
        &mut self,
        source: &SourcePlan,
        partition: TopicPartition,
        start: Position,
    ) -> usize {
        self.inputs.push(Input::new(source.node, (source.new_reader)(), start));
        self.env.partitions.push(partition);
        self.env.stream_time = self.env.stream_time.max(start.partition_time);
        self.inputs.len() - 1
    }

    /// Takes up the memos that were committed with an input's offset.
    pub fn load_memos(&mut self, memos: Remembered) {
        self.env.memos.load(memos);
    }

    /// Creates the processors and initializes them, children first.
    pub fn init(&mut self, now: Timestamp) -> Result<(), Failure> {
        self.env.now = now;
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
            task.deliver_changes(false)
        })
    }

    /// Skips the stream-time ticks that an earlier run has dealt with. If no memo is left for that,
    /// the last tick comes again, as it does in Java.
    fn resume_ticks(&mut self) {
        let Env { timetable, memos, .. } = &mut self.env;
        self.ticked =
            timetable.next_due(Clock::Stream).and_then(|_| memos.claim("millbeck.ticked").ok());
        if let Some(ticked) = self.ticked.and_then(|memo| memos.get(memo)) {
            timetable.take_due(Clock::Stream, Timestamp::from_millis(ticked));
        }
    }

    fn note_ticks(&mut self) {
        let Env { timetable, memos, stream_time, .. } = &mut self.env;
        if let (Some(memo), Some(now)) = (self.ticked, *stream_time)
            && !timetable.has_repeats()
            && timetable.next_due(Clock::Stream).is_none_or(|due| due > now)
        {
            memos.set(memo, now.as_millis());
        }
    }

    #[inline]
    fn enter(&mut self, node: usize) -> (&mut dyn Step, Flow<'_>) {
        self.env.stage = self.graph.nodes[node].stage;
        Flow::enter(&self.graph, node, &mut self.steps, &mut self.env)
    }

    /// A task that has failed refuses all further work.
    #[inline]
    fn run<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Halted>,
    ) -> Result<T, Failure> {
        let done =
            if self.env.failure.is_none() { work(self).unwrap_or_default() } else { T::default() };
        self.env.forget_record();
        self.env.stage = 0;
        self.env.failure.clone().map_or(Ok(done), Err)
    }

    /// Whether an input has run out, and will take an [`offer`](Self::offer).
    pub fn is_hungry(&self, input: usize) -> bool {
        self.inputs[input].is_hungry()
    }

    /// The inputs of which all that the broker had has been processed.
    pub fn caught_up_inputs(&self) -> impl Iterator<Item = &TopicPartition> {
        let inputs = self.env.partitions.iter().zip(&self.inputs);
        inputs.filter_map(|(partition, input)| input.is_caught_up().then_some(partition))
    }

    /// Whether a call has been put off until before the next record.
    pub fn is_unfinished(&self) -> bool {
        self.env.timetable.has_repeats()
    }

    /// Whether a record is waiting until its serde is ready.
    pub fn awaits_serde(&self) -> bool {
        self.env.serde_retry.is_some()
    }

    /// Has that record tried again at the next step.
    pub fn retry_serde(&mut self) {
        self.env.serde_retry = None;
    }

    /// How many inputs have run out.
    #[inline]
    pub fn hungry_inputs(&self) -> usize {
        self.inputs.iter().filter(|input| input.is_hungry()).count()
    }

    /// Hands a hungry input its next stretch.
    pub fn offer(&mut self, input: usize, fetched: Fetched) {
        self.inputs[input].offer(fetched);
    }

    /// Sets the wall clock, runs the punctuators that are due, and sweeps a little for expired keys.
    pub fn advance_to(&mut self, now: Timestamp) -> Result<(), Failure> {
        self.env.now = now;
        self.env.serde_retry.take_if(|due| *due <= now);
        self.env.caught_up = !self.has_calls() && self.inputs.iter().all(Input::is_caught_up);
        self.run(|task| {
            task.punctuate(Clock::Stream)?;
            task.punctuate(Clock::Wall)?;
            task.sweep().map(drop)
        })
    }

    /// Deals with one record: the one with the lowest timestamp, unless an input must be waited
    /// for. A punctuator that is not finished comes first, and with no record to take the task
    /// sweeps. Tells whether it did anything.
    #[inline]
    pub fn step(&mut self) -> Result<bool, Failure> {
        self.run(|task| {
            if task.has_calls() {
                let released = task.release_one()?;
                if released || !task.has_room() {
                    return Ok(released);
                }
            }
            if let Some(call) = task.env.timetable.take_repeat() {
                return task.repeat(call).map(|()| true);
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
            let Some(index) = task.choose_input() else { return task.sweep() };
            let input = &mut task.inputs[index];
            let (_, mut flow) =
                Flow::enter(&task.graph, input.source, &mut task.steps, &mut task.env);
            input.process_head(&mut flow, index)?;
            task.env.counts.processed += 1;
            task.env.received[input.source] += 1;
            task.deliver_changes(false)?;
            task.punctuate(Clock::Stream)?;
            Ok(true)
        })
    }

    fn repeat(&mut self, call: Call) -> Result<(), Halted> {
        self.call(call)?;
        self.env.timetable.skip_missed(call.punctuator, self.env.now);
        self.punctuate(Clock::Stream)
    }

    #[inline]
    fn choose_input(&mut self) -> Option<usize> {
        self.idle_deadline = None;
        let heads = self.inputs.iter().enumerate();
        let (_, earliest) =
            heads.filter_map(|(index, input)| Some((input.head_timestamp()?, index))).min()?;
        let waits = self.env.settings.max_idle.filter(|_| self.inputs.len() > 1);
        let Some(max_idle) = waits else { return Some(earliest) };
        let mut lagging = false;
        for input in &mut self.inputs {
            match input.wait(max_idle, self.env.now) {
                Wait::No => {}
                Wait::Until(deadline) => {
                    self.idle_deadline = self.idle_deadline.max(Some(deadline))
                }
                Wait::ForFetch => lagging = true,
            }
        }
        (!lagging && self.idle_deadline.is_none()).then_some(earliest)
    }

    #[inline]
    fn punctuate(&mut self, clock: Clock) -> Result<(), Halted> {
        let time = if clock == Clock::Stream { self.env.stream_time } else { Some(self.env.now) };
        let (Some(time), Some(due)) = (time, self.env.timetable.next_due(clock)) else {
            return Ok(());
        };
        if due <= time && !self.env.timetable.has_repeats() {
            for call in self.env.timetable.take_due(clock, time) {
                if clock == Clock::Stream && self.hold_tick(call) {
                    continue;
                }
                if self.env.timetable.has_repeats() {
                    self.env.timetable.put_off(call);
                } else {
                    self.call(call)?;
                }
            }
        }
        Ok(())
    }

    fn call(&mut self, call: Call) -> Result<(), Halted> {
        self.env.forget_record();
        let punctuate = |task: &mut Self| {
            let (step, mut flow) = task.enter(call.node);
            step.punctuate(&mut flow, call)?;
            task.deliver_changes(false)
        };
        if self.graph.nodes[call.node].exit_stage() > 0 {
            self.held_back(punctuate)
        } else {
            punctuate(self)
        }
    }

    /// One slice for each store that is due, and tells whether any was.
    fn sweep(&mut self) -> Result<bool, Halted> {
        let (now, mut swept) = (self.held_back(|task| task.env.clocks()), false);
        for store in &mut self.env.state.stores {
            swept |= store.sweep(now).map_err(|error| {
                self.env.failure = Some(error.in_task(self.env.task).into());
                Halted
            })?;
        }
        self.env.forget_record();
        self.deliver_changes(false)?;
        Ok(swept)
    }

    #[inline]
    fn deliver_changes(&mut self, committing: bool) -> Result<(), Halted> {
        let mut rounds = 0;
        while let Some(store) =
            self.env.state.stores.iter().position(|store| store.has_changes(committing))
            && !(committing && self.env.release_allowance == 0)
        {
            rounds += 1;
            self.deliver_round(committing, (rounds > MAX_CHANGE_ROUNDS).then_some(store))?;
        }
        Ok(())
    }

    fn deliver_round(&mut self, committing: bool, endless: Option<usize>) -> Result<(), Halted> {
        for node in 0..self.steps.len() {
            let (step, mut flow) = self.enter(node);
            if flow.plan().own_stores().any(|own| Some(own) == endless) {
                return Err(flow.halt(endless_changes()));
            }
            step.deliver_changes(&mut flow, committing)?;
        }
        Ok(())
    }

    /// Has the record caches release about `changes`, on the way to a seal, and tells whether they are
    /// empty. Until they are, the task must be given no input and no time.
    pub fn release_caches(&mut self, changes: usize) -> Result<bool, Failure> {
        self.run(|task| {
            // The first round goes on with what the last slice left.
            if mem::replace(&mut task.env.release_allowance, changes) == 0 {
                task.deliver_round(true, None)?;
            }
            task.deliver_changes(true)?;
            Ok(task.env.release_allowance > 0)
        })
    }

    /// When, with no new input, the task next has something to do.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let sweeps = self.env.state.stores.iter().map(|store| store.next_sweep());
        let own =
            [self.env.timetable.next_due(Clock::Wall), self.idle_deadline, self.env.serde_retry];
        sweeps.chain(own).flatten().min()
    }

    /// The task's stream time and wall clock.
    pub fn clocks(&self) -> Now {
        self.env.clocks()
    }

    /// The size of the output that has not been taken.
    #[inline]
    pub fn output_bytes(&self) -> usize {
        self.env.output.bytes()
    }

    /// The open epoch's output so far.
    pub fn take_output(&mut self) -> Vec<TopicOutput> {
        self.env.output.take()
    }

    /// Whether a processor has asked for a commit since the last seal.
    pub fn commit_requested(&self) -> bool {
        self.env.commit_requested
    }

    /// The records that each node has been handed since the task was made.
    pub fn received(&self) -> &[u64] {
        &self.env.received
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> Counts {
        let stores = self.env.state.stores.iter_mut();
        let expired = stores.map(|store| store.take_expired_writes()).sum();
        self.env.counts.dropped.count(DropReason::Expired, expired);
        mem::take(&mut self.env.counts)
    }

    /// Empties the record caches and ends the epoch; the next begins at once. The stores must be
    /// told of the commit before the next seal.
    ///
    /// `None` while there are calls, whose records the positions are past already.
    pub fn seal(&mut self) -> Result<Option<Epoch>, Failure> {
        if !self.has_calls() {
            self.release_caches(usize::MAX)?;
        }
        if self.has_calls() {
            return Ok(None);
        }
        self.env.commit_requested = false;
        self.note_ticks();
        let mut changelogs = Vec::new();
        for (store, plan) in self.env.state.stores.iter_mut().zip(&self.graph.stores) {
            let logged = Logged { after_others: plan.logged_last, ..store.seal() };
            let changelog = store.spec().changelog().filter(|_| !logged.is_empty());
            changelogs.extend(changelog.map(|changelog| (changelog.clone(), logged)));
        }
        let positions =
            self.env.partitions.iter().cloned().zip(self.inputs.iter().map(Input::position));
        let (positions, memos) = (positions.collect(), self.env.memos.remembered());
        Ok(Some(Epoch { positions, memos, output: self.env.output.take(), changelogs }))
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
            tracing::warn!(task = %self.env.task, "dropping a call failed: {cause:#}");
        }
        for (mut step, node) in self.steps.drain(..).zip(&self.graph.nodes) {
            if let Err(cause) = catch_panic(move || step.close()) {
                tracing::warn!(task = %self.env.task, node = ?node.name, "a processor's close failed: {cause:#}");
            }
        }
        self.env.state.stores.iter_mut().for_each(|store| store.roll_back());
        self.env.state
    }
}
