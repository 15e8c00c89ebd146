//! Checks the keys of a task's input, once a savepoint has moved its state to another partition count.
//!
//! A producer uses the old count until it refreshes its metadata. Its records then reach a task that no longer
//! has their keys' state, and would start a second total there. So the restore leaves a *memo*, a named number in
//! the offsets' metadata, and a task that has it stops before such a record.

use std::sync::Arc;

use futures::StreamExt;
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind, Fetched, TopicPartition};
use millbeck_processor::topology::SubTopology;

use crate::cluster::{Feed, Result};
use crate::tasks::takeover::Start;

/// The memo's name. Its number is the partitioner's index in `Partitioner::ALL`.
pub(crate) const RESCALED_MEMO: &str = "millbeck.rescaled";

/// The partitioner by which a task's state has been placed.
#[derive(Clone, Copy)]
pub(crate) struct Rescaled(pub Partitioner);

impl Rescaled {
    /// `None` if the task has no state, or that has never been moved.
    pub(super) fn of(sub: &SubTopology, starts: &[Start]) -> Option<Self> {
        let mut memos = starts.iter().flat_map(|start| &start.memos);
        let &(_, index) = memos.find(|it| *it.0 == *RESCALED_MEMO && !sub.stores.is_empty())?;
        Partitioner::ALL.get(usize::try_from(index).ok()?).copied().map(Self)
    }

    pub fn memo(self) -> (Arc<str>, i64) {
        let index = Partitioner::ALL.iter().take_while(|&&it| it != self.0).count();
        (RESCALED_MEMO.into(), index as i64)
    }

    /// The offset of the first record whose key belongs in another of a topic's `partitions`.
    pub fn first_misplaced(
        self,
        fetched: &Fetched,
        partition: u32,
        partitions: u32,
    ) -> Option<i64> {
        let is_misplaced = |key| self.0.partition(key, partitions) != partition;
        fetched.records.iter().find(|(it, _)| it.key.is_some_and(is_misplaced)).map(|it| *it.1)
    }

    /// Makes the feed of the partition `at` fail in place of a batch that has a misplaced record.
    pub(super) fn check(self, feed: Feed, at: TopicPartition, partitions: u32) -> Feed {
        let check = move |fetched: Result<Fetched>| {
            let fetched = fetched?;
            let Some(offset) = self.first_misplaced(&fetched, at.partition, partitions) else {
                return Ok(fetched);
            };
            let message = format!(
                "a record is not where {} puts its key among {partitions} partitions, which is where a savepoint \
                 has moved the key's state",
                self.0.name()
            );
            Err(Error::new(ErrorKind::Topic, message).on_partition(&at).at_offset(offset).advise(
                format!(
                    "Its producer may still use the old count. To process it rightly, put \
                 `repartition(Repartition::named(..).partitions({partitions}))` before the store"
                ),
            ))
        };
        feed.map(check).boxed()
    }
}
