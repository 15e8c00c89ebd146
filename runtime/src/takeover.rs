//! Brings a task to where the broker says that it stands: after a start, a move or a rollback alike.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use millbeck_core::{Error, ErrorKind, TaskId, Timestamp, TopicPartition};
use millbeck_processor::task::Position;
use millbeck_processor::topology::OffsetReset;
use millbeck_stores::{Blob, Mark, TaskState};
use tokio::time::timeout;

use crate::blocking::thread_gone;
use crate::checkpoint::{Budget, Checkpoints};
use crate::cluster::{Consumer, Result};
use crate::instance::Instance;
use crate::offsets;
use crate::topics::Topics;

/// A restore that gets nothing for this long gives up, so that the topics are looked at again.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Where `latest` started in each partition that has no commit yet. Asking again after a rollback
/// would pass over the records that have come meanwhile.
pub(crate) type Latest = HashMap<TopicPartition, i64>;

pub(crate) struct Takeover<'a> {
    pub instance: &'a Instance,
    pub topics: &'a Topics,
    pub task: TaskId,
    pub budget: Budget,
    pub consumer: Arc<dyn Consumer>,
    pub state: &'a mut TaskState,
    pub checkpoints: &'a mut Checkpoints,
    pub latest: &'a mut Latest,
}

/// Where a task starts in one input.
pub(crate) struct Start {
    pub source: usize,
    pub partition: TopicPartition,
    pub position: Position,
}

impl Takeover<'_> {
    /// Dropping this future leaves the stores valid, each at some point of its changelog.
    pub async fn run(mut self) -> Result<Vec<Start>> {
        self.checkpoints.open(self.state, self.budget).await?;
        self.checkpoints.finish(self.state).await?;
        // Offsets first: that waits out any transaction that is still committing.
        let starts = self.find_starts().await?;
        let mut tails = Vec::new();
        for store in 0..self.state.stores.len() {
            tails.extend(self.find_tail(store).await?.map(|tail| (store, tail)));
        }
        for (store, (changelog, end)) in tails {
            self.replay(store, changelog, end).await?;
        }
        Ok(starts)
    }

    async fn find_starts(&mut self) -> Result<Vec<Start>> {
        let Instance { cluster, config, topology, .. } = self.instance;
        let inputs: Vec<_> = self.topics.layout.inputs_of(self.task).collect();
        let committed =
            cluster.committed(inputs.iter().map(|(_, at)| at.clone()).collect()).await?;
        let mut starts = Vec::new();
        for ((topic, partition), committed) in inputs.into_iter().zip(committed) {
            let extent = cluster.extent(&partition).await?;
            let committed = committed.as_ref().map(offsets::decode);
            let mut position = committed.unwrap_or_default();
            let in_range = |offset: &i64| (extent.start..=extent.end).contains(offset);
            if committed.is_some() && in_range(&position.offset) {
                self.latest.remove(&partition);
            } else if let Some(offset) = self.latest.get(&partition).copied().filter(in_range) {
                position.offset = offset;
            } else {
                let sources = &topology.sub_topologies()[self.task.sub_topology as usize].sources;
                let reset = sources[topic.source].offset_reset.unwrap_or(config.offset_reset);
                position.offset =
                    reset_offset(self.instance, reset, &partition, committed, extent)?;
                if reset == OffsetReset::Latest {
                    self.latest.insert(partition.clone(), position.offset);
                }
            }
            starts.push(Start { source: topic.source, partition, position });
        }
        Ok(starts)
    }

    /// Empties a store that does not fit its changelog, and gives the end up to which it must be
    /// replayed. No checkpoint may be under way.
    async fn find_tail(&mut self, index: usize) -> Result<Option<(TopicPartition, Mark)>> {
        let store = &mut self.state.stores[index];
        let (name, now) = (store.spec().name.clone(), Timestamp::now());
        let partitions = self.topics.layout.task_count(self.task.sub_topology as usize);
        let Some(changelog) = store.spec().changelog.clone() else {
            if let Some(mark) = store.mark().filter(|mark| mark.partitions != partitions) {
                let inputs = crate::layout::list(
                    &self.topics.layout.inputs[self.task.sub_topology as usize],
                );
                let message = format!(
                    "the store {name:?} was filled from {} partitions, and now {inputs}",
                    mark.partitions
                );
                return Err(Error::new(ErrorKind::Topic, message)
                    .advise("Delete the state directory to start it empty"));
            }
            store.set_mark(Mark { log_id: 0, partitions, position: 0, as_of: now });
            return Ok(None);
        };

        let extent = self.instance.cluster.extent(&changelog).await?;
        let log_id = self.topics.info(&changelog.topic).map_or(0, |info| info.id);
        let retention = self.topics.tombstone_retention(&changelog.topic);
        let unfit = store.mark().and_then(|mark| match mark {
            Mark { log_id: other, .. } if other != log_id => {
                Some("its changelog is not the topic that it was built from")
            }
            Mark { position, .. } if position == extent.end => None,
            Mark { position, .. } if !extent.contains(&position) => {
                Some("its position lies outside its changelog")
            }
            Mark { as_of, .. } => (now.since(as_of) >= retention)
                .then_some("it is so old that it may have missed tombstones"),
        });
        if let Some(reason) = unfit {
            tracing::warn!("rebuilding the store {name:?} from {:?}: {reason}", changelog.topic);
            self.instance.count(|stats| stats.rebuilt_stores += 1);
        }
        if unfit.is_some() || store.mark().is_none() {
            store.wipe();
            // A value that is still in the log now keeps its tombstone for a whole retention.
            store.set_mark(Mark { log_id, partitions, position: extent.start, as_of: now });
        }
        Ok(Some((changelog, Mark { log_id, partitions, position: extent.end, as_of: now })))
    }

    /// Reads committed records up to `end`, which waits for any transaction that is open before it.
    async fn replay(&mut self, index: usize, changelog: TopicPartition, end: Mark) -> Result<()> {
        let mut mark = self.state.stores[index].mark().unwrap_or(end);
        let (first, mut replayed) = (mark.position, 0);
        let mut feed = None;
        while mark.position < end.position {
            let feed = feed.get_or_insert_with(|| self.consumer.read(changelog.clone(), first));
            let Ok(fetched) = timeout(STALL_TIMEOUT, feed.next()).await else {
                let message = format!(
                    "a restore has not moved for {STALL_TIMEOUT:?}, short of offset {}",
                    end.position
                );
                let error = Error::new(ErrorKind::Unavailable, message)
                    .on_partition(&changelog)
                    .at_offset(mark.position);
                return Err(error.advise(
                    "The broker is down, or a transaction there is open until its timeout",
                ));
            };
            let fetched = fetched.ok_or_else(thread_gone)??;
            let store = &mut self.state.stores[index];
            for (record, _) in
                fetched.records.iter().filter(|&(_, &offset)| offset >= mark.position)
            {
                // As in Java, a record with no key belongs to no key.
                record.key.inspect(|key| store.apply(key, record.value.map(Blob::from_slice)));
            }
            mark.position = mark.position.max(fetched.next_offset);
            store.set_mark(mark);
            replayed += fetched.records.len();
            self.instance.count(|stats| stats.restored += fetched.records.len() as u64);

            if self.budget.is_spent(self.state) {
                self.checkpoints.finish(self.state).await?;
            }
            self.checkpoints.start_if_due(self.state, self.budget);
            tokio::task::yield_now().await;
        }
        let store = &mut self.state.stores[index];
        store.set_mark(Mark { position: mark.position, ..end });
        tracing::info!(
            store = &*store.spec().name,
            from = first,
            to = mark.position,
            replayed,
            "restored"
        );
        Ok(())
    }
}

/// Where to start with no committed offset, or with one that is out of range.
fn reset_offset(
    instance: &Instance,
    reset: OffsetReset,
    partition: &TopicPartition,
    committed: Option<Position>,
    extent: Range<i64>,
) -> Result<i64> {
    let problem = match committed {
        Some(Position { offset, .. }) => {
            let message = format!(
                "the committed offset is outside the partition, which runs from {} to {}",
                extent.start, extent.end
            );
            Error::new(ErrorKind::Topic, message).on_partition(partition).at_offset(offset)
        }
        None => {
            Error::new(ErrorKind::Topic, "there is no committed offset").on_partition(partition)
        }
    };
    let offset =
        match reset {
            OffsetReset::Earliest => extent.start,
            OffsetReset::Latest => extent.end,
            _ => return Err(problem.advise(
                "Commit an offset for the group, or set auto.offset.reset to earliest or latest",
            )),
        };
    if committed.is_some() {
        tracing::error!(
            "{problem}. Going on from {offset}: records may have been missed, or be processed again"
        );
        instance.count(|stats| stats.offset_resets += 1);
    }
    Ok(offset)
}
