//! The test driver, which runs a topology's tasks and stands in for the broker between them.

mod databases;

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use millbeck_core::partitioner::Partitioner;
use millbeck_core::{
    Batch, Drops, Error, ErrorKind, Fetched, RawRecord, Record, TaskId, Timestamp, Topic,
    TopicPartition,
};
use millbeck_stores::{Home, Stamp, StoreSpec, TaskState};

use self::databases::Unwritten;
use crate::access::{GlobalState, StoreKind};
use crate::flow::graph::Role;
use crate::flow::{Counts, Failure};
use crate::output::TopicOutput;
use crate::plan::{Destination, StorePlan, Subscription, repartition_topic};
use crate::policy::ErrorPolicy;
use crate::settings::TaskSettings;
use crate::store::Store;
use crate::task::{Position, Task};
use crate::topology::Topology;
use crate::wrapper::{CallOutcome, ProcessorCall, Wrapper};

/// The settings of a [`TestDriver`].
#[must_use]
pub struct TestDriverBuilder {
    topology: Topology,
    settings: TaskSettings,
    now: Timestamp,
    auto_commit: bool,
    partitions: u32,
}

millbeck_core::debug_by_name!(TestDriverBuilder);

impl TestDriverBuilder {
    /// Where the wall clock starts. The default is the Unix epoch.
    pub fn wall_clock(self, now: Timestamp) -> Self {
        Self { now, ..self }
    }

    /// Sets what to do about bad records. The driver restarts no task: it treats `RestartTask` as `Stop`.
    pub fn error_policy(mut self, policy: ErrorPolicy) -> Self {
        self.settings.error_policy = policy;
        self
    }

    /// Where the policy's dead letters go. [`TestDriver::read`] reads them.
    pub fn dead_letter_topic(mut self, topic: &str) -> Self {
        self.settings.dead_letter_topic = Some(topic.into());
        self
    }

    /// Puts `wrapper` around every call of a processor, as `ConfigBuilder::processor_wrapper` does.
    pub fn processor_wrapper(
        mut self,
        wrapper: impl Fn(ProcessorCall<'_>) -> CallOutcome + Send + Sync + 'static,
    ) -> Self {
        self.settings.wrapper = Some(Wrapper(Arc::new(wrapper)));
        self
    }

    /// `false` turns every record cache off, as `statestore.cache.max.bytes=0` does.
    pub fn record_cache(mut self, enabled: bool) -> Self {
        self.settings.record_cache = enabled;
        self
    }

    /// As `stream.time.idle.ms`: once no record has come for `idle`,
    /// [`advance_wall_clock`](TestDriver::advance_wall_clock) moves stream time too.
    pub fn advance_time_when_idle(mut self, idle: Duration) -> Self {
        self.settings.idle_advance = Some(idle);
        self
    }

    /// With `false`, a timestamp ahead of the driver's wall clock moves no time, as in an application.
    /// The default here is `true`, since a test's timestamps are made up.
    pub fn trust_future_timestamps(mut self, trust: bool) -> Self {
        self.settings.trusts_future_timestamps = trust;
        self
    }

    /// Commits only on [`TestDriver::commit`] or a processor's request, so that a test can see what
    /// a record cache holds back.
    pub fn manual_commits(self) -> Self {
        Self { auto_commit: false, ..self }
    }

    /// Gives every topic this number of partitions, and every sub-topology as many tasks. With more than
    /// one, a test can reveal equal keys that reach different tasks, as when a key changes with no
    /// repartition.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions, ..self }
    }

    /// Sets a topic's partitioner, as the setting `partitioners` does. [`TestDriver::pipe`] uses it too.
    pub fn partitioner(mut self, topic: &str, partitioner: Partitioner) -> Self {
        self.settings.partitioners.0.insert(topic.into(), Some(partitioner));
        self
    }

    /// Creates the driver, and creates and initializes the processors.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the number of partitions is zero, and [`ErrorKind::Processing`] if a
    /// processor's constructor panics or its `init` fails.
    pub fn build(self) -> Result<TestDriver, Error> {
        let Self { topology, mut settings, now, auto_commit, partitions } = self;
        if partitions == 0 {
            return Err(Error::new(
                ErrorKind::Config,
                "a test driver needs at least one partition",
            ));
        }
        // No more input is on its way, so there is nothing to wait for.
        (settings.max_idle, settings.has_looks) = (None, false);
        let in_memory = |stores: &[StorePlan], partition| {
            let spec = |store: &StorePlan| StoreSpec {
                home: Home::Memory,
                ..store.spec(&settings, partition)
            };
            TaskState::new(stores.iter().map(spec))
        };
        let globals = GlobalState::new(in_memory(topology.global_stores(), 0));
        let subs = topology.sub_topologies().iter().zip(0..);
        let ids = subs.flat_map(|(sub, number)| {
            (0..partitions).map(move |it| (sub, TaskId::new(number, it)))
        });
        let tasks = ids.map(|(sub, id)| {
            let state = in_memory(&sub.stores, id.partition);
            Task::new(sub.clone(), id, settings.clone(), state, globals.clone())
        });
        let mut driver = TestDriver {
            tasks: tasks.collect(),
            globals,
            unwritten: Unwritten::new(&topology),
            topology,
            topics: HashMap::new(),
            in_transit: VecDeque::new(),
            stamp: Stamp { timestamp: now, ..Stamp::default() },
            auto_commit,
            partitions,
            turn: 0,
            settings,
            counts: Counts::default(),
        };
        driver.on_every_task(|task| task.init(now))?;
        Ok(driver)
    }
}

/// Runs a topology with no broker, no threads and no disk, on a clock that the test controls.
///
/// The driver runs the same tasks as a real application, by default with one partition per topic. Each
/// method returns once its effects have gone all the way, through any repartition topic, and have been
/// committed. After an error, the task that failed stays stopped.
///
/// There are two exceptions. Async calls run only in [`finish_calls`](Self::finish_calls), and databases are
/// written only in [`write_to_databases`](Self::write_to_databases).
///
/// ```
/// use millbeck::serdes::Utf8;
/// use millbeck::{Record, TestDriver, Timestamp, Topic, Topology};
///
/// let mut builder = Topology::builder();
/// let orders = builder.source("orders", Utf8, Utf8);
/// builder.sink("archive", orders, Utf8, Utf8);
/// let mut driver = TestDriver::new(&builder.build()?)?;
///
/// let (orders, archive) = (Topic::new("orders", Utf8, Utf8), Topic::new("archive", Utf8, Utf8));
/// let order = Record::new("alice".into(), "tea".into(), Timestamp::from_millis(1_000));
/// driver.pipe(&orders, order.clone())?;
/// assert_eq!(driver.read(&archive)?, [order]);
/// assert_eq!(driver.read(&archive)?, []); // Each record is read once.
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct TestDriver {
    topology: Topology,
    tasks: Vec<Task>,
    globals: GlobalState,
    topics: HashMap<Arc<str>, TopicState>,
    /// Records on their way to a task, each with the indices of that task and of its input.
    in_transit: VecDeque<((usize, usize), Fetched)>,
    unwritten: Unwritten,
    /// The stamp for the writes that a test makes to stores. Its timestamp is the driver's wall clock.
    stamp: Stamp,
    auto_commit: bool,
    partitions: u32,
    /// A counter that spreads records with a null key over the partitions.
    turn: u32,
    settings: TaskSettings,
    counts: Counts,
}

millbeck_core::debug_by_name!(TestDriver);

/// What the driver keeps of one topic, in place of a broker.
#[derive(Default)]
struct TopicState {
    /// For each partition, the indices of the task and the input that read it. Empty if no source reads the
    /// topic.
    readers: Vec<(usize, usize)>,
    next_offsets: HashMap<u32, i64>,
    /// The output that `read` has not taken yet.
    unread: Batch<()>,
}

const APPLICATION_ID: &str = "test";

impl TestDriver {
    /// A driver with the default settings.
    ///
    /// # Errors
    /// As [`TestDriverBuilder::build`].
    pub fn new(topology: &Topology) -> Result<Self, Error> {
        Self::builder(topology).build()
    }

    /// Starts to configure a driver. Its `application.id` is `test`.
    pub fn builder(topology: &Topology) -> TestDriverBuilder {
        // A test's timestamps are made up, and need have nothing to do with its wall clock.
        let settings =
            TaskSettings { trusts_future_timestamps: true, ..TaskSettings::new(APPLICATION_ID) };
        TestDriverBuilder {
            topology: topology.clone(),
            settings,
            now: Timestamp::EPOCH,
            auto_commit: true,
            partitions: 1,
        }
    }

    /// Processes one record of an input topic, or of a global store's topic.
    ///
    /// # Errors
    /// [`ErrorKind::Produce`] if the record does not encode, and [`ErrorKind::Topic`] if the topology does
    /// not read the topic. Otherwise the error that has stopped a task, such as a processor's error that
    /// the policy does not skip.
    pub fn pipe<K: Send + 'static, V: Send + 'static>(
        &mut self,
        topic: &Topic<K, V>,
        record: Record<K, V>,
    ) -> Result<(), Error> {
        let mut buffers = Default::default();
        let raw = topic.encode(&record, &mut buffers)?;
        let hash =
            raw.key.map(|key| self.settings.partitioners.for_writing(topic.name()).hash(key));
        let partition = hash.unwrap_or_else(|| self.next_turn()) % self.partitions;
        self.pipe_raw(topic.name(), partition, raw)
    }

    /// As [`pipe`](Self::pipe), but into a chosen partition, as a producer with another partitioner could
    /// write the record.
    ///
    /// # Errors
    /// [`ErrorKind::Topic`] if there is no such partition, and otherwise as [`pipe`](Self::pipe).
    pub fn pipe_to<K: Send + 'static, V: Send + 'static>(
        &mut self,
        topic: &Topic<K, V>,
        partition: u32,
        record: Record<K, V>,
    ) -> Result<(), Error> {
        if partition >= self.partitions {
            let error = Error::new(ErrorKind::Topic, "there is no such partition");
            return Err(error.on_partition(&TopicPartition::new(topic.name(), partition)));
        }
        self.pipe_raw(topic.name(), partition, topic.encode(&record, &mut Default::default())?)
    }

    fn next_turn(&mut self) -> u32 {
        self.turn = self.turn.wrapping_add(1);
        self.turn
    }

    fn pipe_raw(&mut self, topic: &str, partition: u32, raw: RawRecord<'_>) -> Result<(), Error> {
        if !self.send(&topic.into(), partition, raw)? {
            return Err(Error::new(ErrorKind::Topic, "no source reads this topic").on_topic(topic));
        }
        self.settle()
    }

    /// Runs async calls until none is left, and processes all input that was waiting for them or for a
    /// serde. The calls' timers are tokio's, so they take no time on tokio's paused clock. To look at calls
    /// in flight, put a timeout around this.
    ///
    /// # Errors
    /// The error that has stopped a task, such as that of a failed call which the policy does not skip.
    pub async fn finish_calls(&mut self) -> Result<(), Error> {
        while self.tasks.iter().any(|task| task.has_calls() || task.awaits_serde()) {
            let retry = self.tasks.iter().any(Task::awaits_serde);
            let results = poll_fn(|cx| {
                let ready =
                    self.tasks.iter_mut().map(|task| task.poll_calls(cx)).filter(Poll::is_ready);
                if ready.count() > 0 { Poll::Ready(()) } else { Poll::Pending }
            });
            tokio::select! {
                () = results => {}
                () = tokio::time::sleep(Duration::from_millis(10)), if retry => {}
            }
            self.on_every_task(|task| {
                task.retry_serde();
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Takes the records that have been written to a topic since it was last read.
    ///
    /// # Errors
    /// [`ErrorKind::Topic`] if the topology cannot write to this topic, as a sink, a changelog or the
    /// dead-letter topic. [`ErrorKind::Decode`] if a record does not decode with the serdes of `topic`;
    /// no record is taken then.
    pub fn read<K: Send + 'static, V: Send + 'static>(
        &mut self,
        topic: &Topic<K, V>,
    ) -> Result<Vec<Record<K, V>>, Error> {
        if !self.may_write(topic.name()) {
            let error = Error::new(ErrorKind::Topic, "no sink writes to this topic");
            return Err(error.on_topic(topic.name()));
        }
        let Some(state) = self.topics.get_mut(topic.name()) else { return Ok(Vec::new()) };
        let records = state.unread.iter().map(|(raw, ())| topic.decode(raw));
        let records = records.collect::<Result<_, _>>()?;
        state.unread = Batch::default();
        Ok(records)
    }

    fn may_write(&self, topic: &str) -> bool {
        let mut nodes = self.topology.sub_topologies().iter().flat_map(|sub| &sub.nodes);
        let is_sink = nodes.any(|node| match &node.role {
            Role::Sink(Destination::Topic(name), _) => name == topic,
            Role::Sink(Destination::Repartition(name), _) => {
                repartition_topic(APPLICATION_ID, name) == topic
            }
            Role::Sink(Destination::Dynamic, _) => true,
            _ => false,
        });
        let mut changelogs =
            self.topology.all_stores().filter_map(|it| it.changelog_topic(APPLICATION_ID));
        is_sink
            || changelogs.any(|name| name == topic)
            || self.settings.dead_letter_topic.as_deref() == Some(topic)
    }

    /// Moves the wall clock on, and runs the punctuators that become due.
    ///
    /// # Errors
    /// The error that has stopped a task, such as a punctuator's error that the policy does not skip.
    pub fn advance_wall_clock(&mut self, by: Duration) -> Result<(), Error> {
        let now = self.stamp.timestamp + by;
        self.stamp.timestamp = now;
        self.on_every_task(|task| task.advance_to(now))
    }

    /// Commits, which empties the record caches.
    ///
    /// # Errors
    /// The error that has stopped a task. Processing a result that a cache releases can cause one.
    pub fn commit(&mut self) -> Result<(), Error> {
        // The results that one cache releases may fill a cache in another task. So repeat until no more
        // records move between tasks.
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for task in 0..self.tasks.len() {
                let waiting = self.in_transit.len();
                self.collect(task, true)?;
                moved |= self.in_transit.len() > waiting;
                self.settle()?;
            }
        }
        Ok(())
    }

    /// The topology that the driver runs.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Opens a store, to read it or to fill it. With several partitions, this opens the part of partition
    /// 0.
    pub fn store<S: StoreKind>(&mut self, store: &Store<S>) -> S::View<'_> {
        self.store_in(0, store)
    }

    /// Opens one partition's part of a store.
    pub fn store_in<S: StoreKind>(&mut self, partition: u32, store: &Store<S>) -> S::View<'_> {
        let mut tasks = self.tasks.iter_mut().filter(|task| task.id().partition == partition);
        S::view(tasks.find_map(|task| task.access(store.plan().id, &self.stamp)))
    }

    /// The number of records and errors skipped since the last call.
    pub fn take_skipped(&mut self) -> u64 {
        std::mem::take(&mut self.counts().skipped)
    }

    /// What has been dropped on purpose since the last call.
    pub fn take_dropped(&mut self) -> Drops {
        std::mem::take(&mut self.counts().dropped)
    }

    fn counts(&mut self) -> &mut Counts {
        for counts in self.tasks.iter_mut().map(Task::take_counts) {
            self.counts.skipped += counts.skipped;
            self.counts.dropped += counts.dropped;
        }
        &mut self.counts
    }

    /// Applies `act` to each task, and then runs all the work that follows from it.
    fn on_every_task(
        &mut self,
        act: impl Fn(&mut Task) -> Result<(), Failure>,
    ) -> Result<(), Error> {
        for task in 0..self.tasks.len() {
            act(&mut self.tasks[task]).map_err(|failure| failure.error)?;
            self.work(task)?;
        }
        self.settle()
    }

    /// Delivers the records in transit, until none is left or the next must wait for async calls or a
    /// serde.
    fn settle(&mut self) -> Result<(), Error> {
        while let Some(((index, input), fetched)) = self.in_transit.pop_front() {
            let task = &mut self.tasks[index];
            let busy = task.has_calls() && !(task.has_room() && task.is_hungry(input));
            if busy || task.awaits_serde() {
                self.in_transit.push_front(((index, input), fetched));
                return self.work(index);
            }
            if task.is_hungry(input) {
                task.offer(input, fetched);
            }
            self.work(index)?;
        }
        Ok(())
    }

    /// Runs one task until it has nothing to do, and passes its output on.
    fn work(&mut self, index: usize) -> Result<(), Error> {
        while self.tasks[index].step().map_err(|failure| failure.error)? {}
        self.collect(index, false)
    }

    /// Takes a task's output, with a commit if one is due.
    fn collect(&mut self, index: usize, commit: bool) -> Result<(), Error> {
        let task = &mut self.tasks[index];
        let due = commit || self.auto_commit || task.commit_requested();
        let batch = if due { task.seal().map_err(|failure| failure.error)? } else { None };
        let output: Vec<TopicOutput> = if let Some(batch) = batch {
            task.state_mut().stores.iter_mut().for_each(|store| store.commit());
            for (changelog, logged) in batch.changelogs {
                let unread = &mut self.topics.entry(changelog.topic).or_default().unread;
                logged
                    .early
                    .iter()
                    .chain(logged.late.iter())
                    .for_each(|(raw, ())| unread.push(raw, ()));
            }
            // Processing the results that a cache released may have deferred more work.
            if task.is_unfinished() {
                self.route(batch.output)?;
                return self.work(index);
            }
            batch.output
        } else {
            task.take_output()
        };
        self.route(output)
    }

    /// Partitions a task's output, sends it to any reader, and keeps it for `read`.
    fn route(&mut self, output: Vec<TopicOutput>) -> Result<(), Error> {
        for output in output {
            let topic = output.topic.clone();
            for (raw, &partition) in output.partition(self.partitions, self.next_turn())?.iter() {
                self.send(&topic, partition, raw.clone())?;
                self.topics.entry(topic.clone()).or_default().unread.push(raw, ());
            }
        }
        Ok(())
    }

    /// Writes a record to the global store that holds its topic, and queues it for the source that reads
    /// the topic. Returns `false` if there is neither.
    fn send(
        &mut self,
        topic: &Arc<str>,
        partition: u32,
        raw: RawRecord<'_>,
    ) -> Result<bool, Error> {
        if !self.topics.contains_key(topic) {
            let readers = self.add_inputs(topic);
            self.topics.insert(topic.clone(), TopicState { readers, ..TopicState::default() });
        }
        let state = self.topics.entry(topic.clone()).or_default();
        let next_offset = state.next_offsets.entry(partition).or_default();
        let offset = std::mem::replace(next_offset, *next_offset + 1);
        self.unwritten.note(topic, partition, &raw, offset);
        let mut globals = self.topology.global_stores().iter().enumerate();
        let global = globals.find(|(_, store)| store.followed_topic() == Some(topic));
        if let Some((index, store)) = global {
            let place = (&TopicPartition::new(topic.clone(), partition), offset);
            if store.admits(&raw, place, &self.settings.error_policy)? {
                self.globals.write().stores[index].restore(raw.clone())?;
            } else {
                self.counts.skipped += 1;
            }
        }
        let Some(&reader) = state.readers.get(partition as usize) else {
            return Ok(global.is_some());
        };
        let mut records = Batch::default();
        records.push(raw, offset);
        self.in_transit.push_back((
            reader,
            Fetched { records, next_offset: offset + 1, leader_epoch: None, caught_up: true },
        ));
        Ok(true)
    }

    /// Gives each partition of a topic to its task, if a source reads it.
    fn add_inputs(&mut self, topic: &Arc<str>) -> Vec<(usize, usize)> {
        let subs = self.topology.sub_topologies().iter().enumerate();
        let sources = subs.flat_map(|(sub, it)| it.sources.iter().map(move |source| (sub, source)));
        // A pattern comes last, since it may match a repartition topic too.
        let reader = sources
            .filter(|(_, source)| source.reads(topic, APPLICATION_ID))
            .min_by_key(|(_, source)| matches!(source.subscription, Subscription::Pattern { .. }));
        let Some((sub, source)) = reader else { return Vec::new() };
        let add = |partition| {
            let task = sub * self.partitions as usize + partition as usize;
            let at = (TopicPartition::new(topic.clone(), partition), self.partitions);
            (task, self.tasks[task].add_input(source, at, Position::default(), false))
        };
        (0..self.partitions).map(add).collect()
    }
}

impl Drop for TestDriver {
    fn drop(&mut self) {
        self.tasks.drain(..).for_each(|task| drop(task.close()));
    }
}
