//! The actor that loads an instance's global stores and keeps them up to date. Unlike the tasks' actors,
//! it is not restarted when a fault rolls the tasks back.
//!
//! A store's *mark* records the offset that it has reached in each partition of its topic. A partition's
//! *extent* runs from its first offset to its high watermark, and a `Tail` is a partition with its extent.

use std::convert::Infallible;
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, LogPosition, TopicPartition};
use millbeck_stores::TaskState;

use crate::clients::retry::Restarts;
use crate::cluster::{Consumer, Purpose, Result};
use crate::state::StateContext;
use crate::state::checkpoint::Checkpoints;
use crate::state::follow::Follower;
use crate::state::replay::{Cursor, Stores};
use crate::state::restore::Restore;
use crate::state::tail::Tail;
use crate::topics::Topics;

pub(crate) struct Globals {
    context: Arc<StateContext>,
    topics: Arc<Topics>,
    /// The stores while they are being restored. They then move to `StateContext::globals`.
    loading: Option<TaskState>,
    checkpoints: Checkpoints,
    /// What stopped the actor, and with it the application.
    fault: Option<Error>,
}

/// The partitions of each global store's topic.
fn partitions(context: &StateContext) -> Vec<Vec<TopicPartition>> {
    let of_topic = |(topic, count): &(String, u32)| {
        (0..*count).map(|partition| TopicPartition::new(&**topic, partition)).collect()
    };
    context.app.topic_plan().globals.iter().map(of_topic).collect()
}

/// The current offset range of every partition of the global topics, each with its store's index.
pub(crate) async fn tails(context: &StateContext) -> Result<Vec<(usize, Tail)>> {
    let mut tails = Vec::new();
    for (store, partitions) in partitions(context).into_iter().enumerate() {
        for partition in partitions {
            tails.push((store, Tail::whole(context, partition).await?));
        }
    }
    Ok(tails)
}

/// How many offsets of `tails` the stores have yet to read. Until the stores are loaded, all of them
/// count.
pub(crate) fn lag_behind(context: &StateContext, tails: &[(usize, Tail)]) -> u64 {
    let lack = |(store, tail): &(usize, Tail)| {
        tail.lag(position(context, *store, &tail.partition).unwrap_or_default().offset)
    };
    tails.iter().map(lack).sum()
}

/// A store's position in one partition. `None` if the store is not loaded, or the partition is new to
/// it.
fn position(
    context: &StateContext,
    store: usize,
    partition: &TopicPartition,
) -> Option<LogPosition> {
    let globals = context.globals.read();
    globals.stores.get(store)?.mark()?.position(partition.partition as usize)
}

impl Globals {
    pub fn new(context: Arc<StateContext>) -> Self {
        let stores = context.app.topology.global_stores().iter();
        let state = TaskState::new(stores.map(|store| store.spec(&context.app.config.task, 0)));
        let checkpoints = Checkpoints::new(context.clone(), None);
        let topics = context.app.topics.borrow().clone();
        Self { context, topics, loading: Some(state), checkpoints, fault: None }
    }

    /// Runs until the application closes. A fatal error here closes the application.
    pub async fn run(mut self) -> Self {
        let context = self.context.clone();
        let _closer = context.app.shutdown.begin_on_drop();
        tokio::select! {
            () = context.app.shutdown.begun() => {}
            fault = self.work() => self.fault = Some(fault),
        }
        self
    }

    /// Saves the stores, and returns the error that stopped the actor, if any. Call this only once no
    /// task reads the stores any more.
    pub async fn close(self) -> Result<()> {
        let shared = || std::mem::take(&mut *self.context.globals.write());
        let saved = self.checkpoints.close(self.loading.unwrap_or_else(shared)).await;
        self.fault.map_or(saved, Err)
    }

    async fn work(&mut self) -> Error {
        if self.context.app.topology.global_stores().is_empty() {
            self.context.globals_loaded.send_replace(true);
            return std::future::pending().await;
        }
        let mut restarts = Restarts::default();
        loop {
            let Err(error) = self.load_and_follow().await;
            let config = &self.context.app.config;
            if let Err(fatal) = restarts.pause_after(error, "the global stores", config).await {
                return fatal;
            }
        }
    }

    async fn load_and_follow(&mut self) -> Result<Infallible> {
        let context = self.context.clone();
        loop {
            let mut topics = context.app.topics.subscribe();
            let (known, partitions) = (context.app.topic_plan(), partitions(&context));
            let count = partitions.iter().map(Vec::len).sum();
            let consumer = context.app.cluster.consumer(Purpose::Global, count).await?;
            self.load(&*consumer, &partitions).await?;
            tokio::select! {
                outcome = self.follow(&*consumer, &partitions) => return outcome,
                _ = topics.wait_for(|now| now.plan.globals != known.globals) => {}
            }
        }
    }

    async fn load(&mut self, consumer: &dyn Consumer, logs: &[Vec<TopicPartition>]) -> Result<()> {
        let Self { context, topics, loading: Some(state), checkpoints, .. } = self else {
            return Ok(());
        };
        let mut restore = Restore { context, topics, task: None, state, checkpoints };
        restore.open().await?;
        for (index, partitions) in logs.iter().enumerate() {
            let mut tails = Vec::new();
            for (place, partition) in partitions.iter().enumerate() {
                let tail = Tail::whole(context, partition.clone()).await?;
                tails.push(restore.confirm(index, place, tail).await?);
            }
            restore.store(index, consumer, &tails).await?;
        }
        *self.context.globals.write() = self.loading.take().unwrap_or_default();
        self.context.globals_loaded.send_replace(true);
        Ok(())
    }

    async fn follow(
        &mut self,
        consumer: &dyn Consumer,
        logs: &[Vec<TopicPartition>],
    ) -> Result<Infallible> {
        let mut follower = Follower::new(&self.context, None);
        for (store, partitions) in logs.iter().enumerate() {
            for (place, log) in partitions.iter().cloned().enumerate() {
                let position = resume(&self.context, store, &log).await?;
                follower.add(Cursor::new(store, place, log, position), consumer);
            }
        }
        follower.run(Stores::Shared, &mut self.checkpoints).await
    }
}

/// The position from which to follow a partition. A new partition is added to the store's mark. A position
/// that the log has lost is an error: tasks are already reading the store, so it is too late to rebuild it.
async fn resume(
    context: &StateContext,
    store: usize,
    partition: &TopicPartition,
) -> Result<LogPosition> {
    let position = position(context, store, partition);
    let extent =
        context.app.cluster.extent_reaching(partition, position.unwrap_or_default().offset).await?;
    let Some(position) = position else {
        let store = &mut context.globals.write().stores[store];
        if let Some(mut mark) = store.mark().cloned() {
            mark.positions.push(extent.start);
            mark.partitions += 1;
            store.set_mark(mark);
        }
        return Ok(extent.start.into());
    };
    let is_in_range = (extent.start..=extent.end).contains(&position.offset);
    if is_in_range && context.app.cluster.truncation(partition, position).await?.is_none() {
        return Ok(position);
    }
    let error = Error::new(ErrorKind::Topic, "a global store's next record is gone from its topic");
    Err(error
        .on_partition(partition)
        .at_offset(position.offset)
        .advise("Restart, to rebuild the store"))
}
