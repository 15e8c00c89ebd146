//! Lets a simulation inspect the in-memory cluster in ways that no instance can.

use std::collections::BTreeMap;

use millbeck_core::{Batch, TopicPartition};

use super::MemoryCluster;

impl MemoryCluster {
    pub(crate) fn with_id(id: u64) -> Self {
        let cluster = Self::new();
        cluster.inspect(|broker| broker.id = Some(id));
        cluster
    }

    /// Is notified of each change in the cluster.
    pub(crate) fn changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    /// Whether no transaction is open, and every partition of `topics` ends at the group's committed offset
    /// or at its offset in `earlier`.
    pub(crate) fn is_drained(
        &self,
        group: &str,
        topics: &[&str],
        earlier: &BTreeMap<TopicPartition, i64>,
    ) -> bool {
        self.inspect(|broker| {
            let offsets = broker.group(group).offsets.clone();
            let drained = |name: &&str| {
                broker.topics.get(*name).is_some_and(|topic| {
                    (0..).zip(&topic.logs).all(|(partition, log)| {
                        let (at, end) = (TopicPartition::new(*name, partition), log.extent().end);
                        offsets.get(&at).is_some_and(|it| it.offset == end)
                            || earlier.get(&at) == Some(&end)
                    })
                })
            };
            topics.iter().all(drained) && broker.open_transactions().next().is_none()
        })
    }

    /// All that a read-committed consumer gets of a partition.
    pub(crate) fn committed_batches(&self, at: &TopicPartition) -> Vec<Batch<i64>> {
        self.inspect(|broker| broker.log(at).map(|log| log.committed()).unwrap_or_default())
    }
}
