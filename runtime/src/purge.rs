//! Deleting the repartition records that have been processed.

use std::convert::Infallible;
use std::time::Duration;

use millbeck_core::{Error, TopicPartition};
use tokio::time::sleep;

use crate::instance::Instance;
use crate::round::Role;

/// Keeps deleting the repartition records that this instance's tasks have committed.
pub(crate) async fn purge(instance: &Instance) -> Infallible {
    let mut purged = Vec::new();
    loop {
        sleep(instance.config.purge_interval.max(Duration::from_millis(100))).await;
        let (layout, tasks) = (instance.layout(), instance.registry.live(Role::Active));
        let tasks = tasks.into_iter().filter(|&task| layout.has(task));
        let inputs = tasks.flat_map(|task| layout.inputs_of(task));
        let partitions: Vec<TopicPartition> =
            inputs.filter(|(topic, _)| topic.repartition).map(|(_, at)| at).collect();
        if partitions.is_empty() {
            continue;
        }
        let attempt = async {
            let committed = instance.cluster.committed(partitions.clone()).await?;
            let before: Vec<_> = partitions
                .iter()
                .zip(committed)
                .filter_map(|(at, done)| Some((at.clone(), done?.offset)))
                .collect();
            if before != purged {
                instance.cluster.delete_records(before.clone()).await?;
                purged = before;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = attempt.await {
            tracing::warn!("the repartition topics were not purged this time: {error}");
        }
    }
}
