//! Takes a task over: finds its start offsets from what the broker has committed, and restores its stores
//! to match. The steps are the same at startup, after a move between instances, and after a rollback.
//!
//! - A *memo* is a named number that a task commits in its offsets' metadata.
//! - A store's *mark* is saved with its data, and says which topic and offsets the data reflects. An
//!   *unlogged* store has no changelog, so its mark holds the task's `era` and `held_since` time instead.
//! - A partition's *extent* runs from its first offset to its high watermark. A `Tail` is the part of it
//!   that a store is restored from.

use std::collections::HashMap;
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TaskId, TopicPartition};
use millbeck_processor::task::memo_names::HELD_SINCE;
use millbeck_processor::task::{Position, RESET_MEMO, Remembered};
use millbeck_processor::topology::OffsetReset;
use millbeck_stores::{Log, Mark, TaskState};

use crate::cluster::{Cluster, CommittedOffset, Consumer, Result, offsets};
use crate::group::losses::offsets::Unplaced;
use crate::group::{GroupContext, losses};
use crate::state::restore::Restore;
use crate::state::store_time;
use crate::state::tail::Tail;
use crate::tasks::moved_stores::MovedStores;
use crate::topics::AppContext;

/// For each partition, the offset that `auto.offset.reset=latest` chose, and the committed offset at that time, if
/// any. The choice holds until something else is committed: choosing again after a rollback would skip the records
/// that have arrived meanwhile.
pub(crate) type Latest = HashMap<TopicPartition, (i64, Option<i64>)>;

#[derive(Clone, Copy)]
struct HeldSince {
    since: i64,
    is_unbroken: bool,
}

fn unlogged_marks(state: &TaskState) -> impl Iterator<Item = &Mark> {
    state.stores.iter().filter(|store| store.spec().log == Log::None).filter_map(|it| it.mark())
}

/// The memo that a task commits after its takeover, from which other instances can tell that their copies
/// of its stores without a changelog are stale. `None` if the task has no such store.
pub(crate) fn held_since_memo(state: &TaskState) -> Option<(Arc<str>, i64)> {
    unlogged_marks(state).next().map(|mark| (HELD_SINCE.into(), mark.as_of))
}

/// Passes on a `loss` that was inferred from a `committed` offset, unless that offset has moved since. If
/// this instance was frozen meanwhile, the task's next owner may have committed, and purged what it read.
async fn confirmed(
    cluster: &dyn Cluster,
    partition: &TopicPartition,
    committed: Option<i64>,
    loss: Error,
) -> Error {
    match cluster.committed_offset(partition).await {
        Ok(now) if now == committed => loss,
        Ok(_) => {
            Error::new(ErrorKind::Fenced, "another instance has committed this task's offsets")
                .on_partition(partition)
        }
        Err(error) => error,
    }
}

pub(crate) struct Takeover<'a> {
    pub task: TaskId,
    pub group: &'a GroupContext,
    pub moved_stores: &'a MovedStores,
    pub restore: Restore<'a>,
    pub changelogs: &'a dyn Consumer,
    /// The consumer of input topics. A store that uses an input as its changelog must be restored at that
    /// input's isolation level.
    pub inputs: &'a dyn Consumer,
    pub latest: &'a mut Latest,
}

/// Where a task starts in one input.
pub(crate) struct Start {
    pub source: usize,
    pub interleaved: bool,
    pub partition: TopicPartition,
    /// The partition count of the input's topic.
    pub partitions: u32,
    pub position: Position,
    pub memos: Remembered,
    /// Memos that each commit must have because stores have moved. Only the first input has any.
    pub constant_memos: Remembered,
}

impl Takeover<'_> {
    /// Restores the task's stores, and returns where to start in each input. Cancel safe: dropping the
    /// future leaves each store valid, at some offset of its changelog.
    pub async fn run(mut self) -> Result<Vec<Start>> {
        self.restore.open().await?;
        // Fetch the offsets before the changelogs' ends: the fetch waits for any transaction that is
        // still committing.
        let Restore { context, topics, .. } = self.restore;
        let inputs = topics.plan.inputs_of(self.task).map(|(_, at)| at).collect();
        let committed = context.app.cluster.committed(inputs).await?;
        let mut starts = self.find_starts(&committed).await?;
        store_time::bound(&context.app, topics, self.task, &committed, self.restore.state);
        let held = self.held_since(&starts);
        let own = Vec::from_iter(starts.iter().flat_map(|start| start.memos.clone()));
        for index in 0..self.restore.state.stores.len() {
            match self.restore.state.stores[index].spec().log.clone() {
                Log::Changelog(changelog) => {
                    let extent = losses::changelogs::checked_extent(
                        (&context.app, topics),
                        &changelog,
                        &own,
                    )
                    .await?;
                    let tail = Tail { partition: changelog, extent, limit: i64::MAX };
                    let tail = self.restore.confirm(index, 0, tail).await?;
                    self.restore.store(index, self.changelogs, &[tail]).await?;
                }
                Log::Source(source) => {
                    // A task can lack its partition of a topic that need not be co-partitioned.
                    if let Some(start) = starts.iter().find(|start| start.partition == source) {
                        let limit = start.position.offset;
                        let extent = context.app.cluster.extent_reaching(&source, limit).await?;
                        let tail = Tail { partition: source, extent, limit };
                        self.restore.store(index, self.inputs, &[tail]).await?;
                    }
                }
                Log::None | Log::Global(_) => self.keep_unlogged(index, &starts, held).await?,
            }
        }
        // Again, because only now do the stores have the rows up to their committed times.
        store_time::bound(&context.app, topics, self.task, &committed, self.restore.state);
        if let Some(first) = starts.first_mut() {
            let moved =
                self.moved_stores.memos_for((&context.app, topics), self.task, &own).await?;
            first.memos.extend(moved.inherited);
            first.constant_memos = moved.constant;
        }
        let _ = context.globals_loaded.subscribe().wait_for(|loaded| *loaded).await;
        Ok(starts)
    }

    /// Picks each input's start: its committed offset if that is in range, or else by the reset policy.
    async fn find_starts(&mut self, committed: &[Option<CommittedOffset>]) -> Result<Vec<Start>> {
        let topics = self.restore.topics;
        let AppContext { cluster, config, topology, .. } = &*self.group.app;
        let mut starts = Vec::new();
        for ((topic, partition), committed) in topics.plan.inputs_of(self.task).zip(committed) {
            let memos = committed.as_ref().map(offsets::memos).unwrap_or_default();
            let committed = committed.as_ref().map(offsets::decode);
            let mut position = committed.unwrap_or_default();
            let (extent, truncation) = cluster.extent_since(&partition, position.in_log()).await?;
            let in_range = |offset: &i64| (extent.start..=extent.end).contains(offset);
            let committed = committed.map(|it| it.offset);
            let chosen =
                self.latest.get(&partition).filter(|(_, then)| *then == committed).map(|it| it.0);
            if committed.is_some() && truncation.is_none() && in_range(&position.offset) {
                self.latest.remove(&partition);
            } else if let Some(offset) = chosen.filter(in_range) {
                (position.offset, position.leader_epoch) = (offset, None);
            } else {
                let sources = &topology.sub_topologies()[self.task.sub_topology as usize].sources;
                // The user's offset reset policy does not apply to repartition topics.
                let policy = sources[topic.source].offset_reset.or(config.offset_reset);
                let policy = policy.filter(|_| !topic.repartition);
                let unplaced =
                    Unplaced { partition: &partition, extent, committed, truncation, policy };
                position.leader_epoch = None;
                position.offset = match unplaced.start(self.group, topics) {
                    Ok(offset) => offset,
                    Err(loss) => {
                        return Err(confirmed(&**cluster, &partition, committed, loss).await);
                    }
                };
                if policy == Some(OffsetReset::Latest) {
                    self.latest.insert(partition.clone(), (position.offset, committed));
                }
            }
            starts.push(Start {
                source: topic.source,
                interleaved: topic.interleaved,
                partition,
                partitions: topic.partitions,
                position,
                memos,
                constant_memos: Remembered::new(),
            });
        }
        Ok(starts)
    }

    /// A number that changes when the application is reset. It is the memo that the reset tool leaves in
    /// the offsets of the user's input topics. For a task that reads only repartition topics, it is the
    /// id of one of those, since the tool deletes them.
    fn era(&self, starts: &[Start]) -> Option<u128> {
        let topics = self.restore.topics;
        let inputs = &topics.plan.inputs[self.task.sub_topology as usize];
        if inputs.iter().all(|input| input.repartition) {
            let topic = inputs.iter().map(|input| &input.name).min()?;
            // If the broker has no topic ids, the only sign of a new topic is that the task has committed
            // no memos for it.
            let is_new = starts.iter().all(|start| start.memos.is_empty());
            return (topics.info(topic)?.has_id() || is_new).then(|| topics.log_id(topic));
        }
        let memos = starts.iter().flat_map(|start| &start.memos);
        let resets = memos.filter(|(name, _)| **name == *RESET_MEMO);
        resets.map(|(_, time)| time.unsigned_abs().into()).max()
    }

    /// Since when the task has run here without a break, according to its stores without a changelog. If
    /// the task has run elsewhere meanwhile, the result is a new time, later than the committed one.
    fn held_since(&self, starts: &[Start]) -> HeldSince {
        let memos = starts.iter().flat_map(|start| &start.memos);
        let committed = memos.filter(|it| *it.0 == *HELD_SINCE).map(|it| it.1).max();
        let saved = unlogged_marks(self.restore.state).map(|mark| mark.as_of);
        let own = saved.filter(|&since| Some(since) >= committed).min();
        let now = self.restore.context.app.now().as_millis();
        let since = own.unwrap_or(committed.map_or(now, |it| now.max(it.saturating_add(1))));
        HeldSince { since, is_unbroken: own.is_some() }
    }

    /// Checks the data of a store without a changelog, and updates the store's mark. The store is emptied
    /// if its data is from before a reset, or lacks what the task has done on another instance. A changed
    /// layout or partition count is an error, because the store cannot be rebuilt.
    async fn keep_unlogged(
        &mut self,
        index: usize,
        starts: &[Start],
        held: HeldSince,
    ) -> Result<()> {
        let saved = self.restore.state.stores[index].mark().map(|mark| (mark.log_id, mark.as_of));
        let log_id = self.era(starts).or(saved.map(|it| it.0)).unwrap_or(0);
        let is_void = saved.is_some_and(|(saved_id, since)| {
            saved_id != log_id || !held.is_unbroken || since < held.since
        });
        if is_void {
            self.restore.checkpoints.finish(self.restore.state).await?;
            let store = &mut self.restore.state.stores[index];
            tracing::warn!(
                "emptying the store {:?}: its input was reset, or its task has run elsewhere",
                store.spec().name
            );
            store.wipe();
        }
        let store = &self.restore.state.stores[index];
        let (name, layout) = (&store.spec().name, store.spec().layout.to_string());
        let misfit = store.mark().filter(|_| !is_void).and_then(|mark| {
            if mark.layout == layout {
                return self.restore.respread(index, mark);
            }
            let message =
                format!("the store {name:?} was saved as {:?}, and is now {layout:?}", mark.layout);
            Some(Error::new(ErrorKind::Storage, message))
        });
        if let Some(error) = misfit {
            return Err(
                error.advise("Rename the store, or delete the state directory, to start it empty")
            );
        }
        let (partitions, as_of) = (self.restore.spread().unwrap_or(0), held.since);
        let mark = Mark { layout, log_id, partitions, as_of, ..Mark::default() };
        let store = &mut self.restore.state.stores[index];
        store.set_mark(mark);
        if store.has_time_ahead() {
            store.forget_time();
        }
        Ok(())
    }
}
