use std::collections::BTreeMap;

use millbeck_core::TopicPartition;
use serde::{Deserialize, Serialize};

/// How far a store has got: for some partitions, the first offset that it does not have. It can be
/// serialized, to be handed to a client and back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(BTreeMap<String, BTreeMap<u32, i64>>);

impl Position {
    /// Just past one record, such as one that a client has produced and wants to see the effect of.
    pub fn after(topic: &str, partition: u32, offset: i64) -> Self {
        Self::of([(TopicPartition::new(topic, partition), offset.saturating_add(1))])
    }

    /// Makes it the further of the two in each partition.
    pub fn merge(&mut self, other: &Self) {
        other.entries().for_each(|(at, offset)| self.advance(&at, offset));
    }

    /// Where it stands in one partition, if it covers that.
    pub fn offset(&self, topic: &str, partition: u32) -> Option<i64> {
        self.0.get(topic)?.get(&partition).copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn of(entries: impl IntoIterator<Item = (TopicPartition, i64)>) -> Self {
        let mut position = Self::default();
        entries.into_iter().for_each(|(at, offset)| position.advance(&at, offset));
        position
    }

    pub(super) fn advance(&mut self, at: &TopicPartition, offset: i64) {
        let known = self.0.entry(at.topic.to_string()).or_default().entry(at.partition);
        known.and_modify(|known| *known = offset.max(*known)).or_insert(offset);
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (TopicPartition, i64)> {
        self.0.iter().flat_map(|(topic, partitions)| {
            partitions
                .iter()
                .map(|(&partition, &offset)| (TopicPartition::new(&**topic, partition), offset))
        })
    }
}
