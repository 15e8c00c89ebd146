//! Checks the keys of a task's input, once a savepoint has placed the task's state by its keys: for another partition
//! count, or as a store's first rows.
//!
//! A producer uses the old count until it refreshes its metadata, or may have another partitioner. Its records then
//! reach a task that does not have their keys' state, and would start a second total there. So the restore leaves a
//! *memo*, a named number in the offsets' metadata, and a task that has it stops before such a record.

use std::sync::Arc;

use futures::StreamExt;
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind, Fetched, TopicPartition};
use millbeck_processor::topology::{SourcePlan, SubTopology};

use crate::cluster::{Feed, Result};
use crate::tasks::takeover::Start;

/// The memo's name. Its number is the partitioner's index in `Partitioner::ALL`.
pub(crate) const RESCALED_MEMO: &str = "millbeck.rescaled";

/// The partitioner by which a task's state has been placed.
#[derive(Clone, Copy)]
pub(crate) struct Rescaled(pub Partitioner);

impl Rescaled {
    /// `None` if the task has no state, or no savepoint has placed it.
    pub(super) fn of(sub: &SubTopology, starts: &[Start]) -> Option<Self> {
        let mut memos = starts.iter().flat_map(|start| &start.memos);
        let &(_, index) = memos.find(|it| *it.0 == *RESCALED_MEMO && !sub.stores.is_empty())?;
        Partitioner::ALL.get(usize::try_from(index).ok()?).copied().map(Self)
    }

    pub fn memo(self) -> (Arc<str>, i64) {
        let index = Partitioner::ALL.iter().take_while(|&&it| it != self.0).count();
        (RESCALED_MEMO.into(), index as i64)
    }

    /// The offset of the first record whose key, without its last `tail` bytes, belongs in another of a topic's
    /// `partitions`.
    pub fn first_misplaced(
        self,
        fetched: &Fetched,
        (partition, partitions): (u32, u32),
        tail: usize,
    ) -> Option<i64> {
        let is_misplaced = |key: &[u8]| {
            self.0.partition(&key[..key.len().saturating_sub(tail)], partitions) != partition
        };
        fetched.records.iter().find(|(it, _)| it.key.is_some_and(is_misplaced)).map(|it| *it.1)
    }

    /// Makes the feed of the partition `at`, which `source` reads, fail in place of a batch that has a misplaced record.
    pub(super) fn check(
        self,
        feed: Feed,
        source: &SourcePlan,
        at: TopicPartition,
        partitions: u32,
    ) -> Feed {
        let tail = source.unhashed_tail;
        let check = move |fetched: Result<Fetched>| {
            let fetched = fetched?;
            let Some(offset) = self.first_misplaced(&fetched, (at.partition, partitions), tail)
            else {
                return Ok(fetched);
            };
            let message = format!(
                "a record is not where {} puts its key among {partitions} partitions, and a savepoint has placed \
                 the key's state by that",
                self.0.name()
            );
            Err(Error::new(ErrorKind::Topic, message).on_partition(&at).at_offset(offset).advise(format!(
                "Its producer may still use the old count, or have another partitioner. To process it rightly, \
                 put `repartition(Repartition::named(..).partitions({partitions}))` before the store"
            )))
        };
        feed.map(check).boxed()
    }
}
