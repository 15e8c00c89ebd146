//! Checks that the user's topics can be processed from a savepoint's offsets, with no record lost or misplaced.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use millbeck_core::{Error, ErrorKind, TopicPartition};

use super::commits::Commits;
use super::counts::Counts;
use super::routes::{KEEP_THE_COUNT, Routes};
use crate::cluster::{Purpose, Result, TopicInfo};
use crate::config::ACCEPTED_LOSSES;
use crate::savepoint::client::{Client, Stretch};
use crate::savepoint::manifest::{Manifest, Role};
use crate::tasks::rescaled::Rescaled;

/// The user's topics as they are now. Fails unless they are the very topics that the offsets were committed for.
pub(super) async fn describe(
    client: &Client,
    manifest: &Manifest,
) -> Result<BTreeMap<String, TopicInfo>> {
    let inputs = || manifest.topics.iter().filter(|it| it.role == Role::Input);
    let found = client.describe(inputs().map(|it| it.name.clone()).collect()).await?;
    match inputs().find(|it| !found.get(&it.name).is_some_and(|now| now.may_be(it.id))) {
        None => Ok(found),
        Some(topic) => Err(Error::new(
            ErrorKind::Topic,
            "an input is not the topic that the savepoint has offsets for",
        )
        .on_topic(&topic.name)
        .advise("It has been deleted since, or this is another cluster")),
    }
}

/// Fails if records from the new offsets on are gone, or would reach a task that does not have their keys' state.
pub(super) async fn check(
    client: &Client,
    manifest: &Manifest,
    counts: &Counts,
    routes: &Routes,
    commits: &Commits,
) -> Result<()> {
    for (index, topic) in manifest.topics.iter().enumerate().filter(|it| it.1.role == Role::Input) {
        let (partitions, mut unread) = (counts.of_topic(index), Vec::new());
        for partition in 0..partitions {
            let Some(position) = commits.position(index, partition) else { continue };
            let (at, position) = (TopicPartition::new(&*topic.name, partition), position.in_log());
            let (extent, truncation) = client.cluster.extent_since(&at, position).await?;
            if truncation.is_none() && (extent.start..=extent.end).contains(&position.offset) {
                unread.push((at, position, extent.end));
            } else if truncation.is_some() || extent.end < position.offset {
                let message = "an input has been cut short since, and has lost records that the savepoint includes";
                return Err(Error::new(ErrorKind::Topic, message)
                    .on_partition(&at)
                    .at_offset(position.offset));
            } else if client.config.accepted_losses.contains(&topic.name) {
                unread.push((at, extent.start.into(), extent.end));
            } else {
                let message = format!(
                    "the input's records from the saved offset up to {} have been deleted",
                    extent.start
                );
                return Err(Error::new(ErrorKind::Topic, message).on_partition(&at).at_offset(position.offset).advise(
                    format!(
                        "Use a later savepoint. To go on without them, set {ACCEPTED_LOSSES}={} here and in the application",
                        topic.name
                    ),
                ));
            }
        }
        let sub = topic.sub_topology;
        if let Some(&partitioner) =
            routes.partitioners.get(&sub).filter(|_| manifest.has_stores(sub))
        {
            check_placed(client, Rescaled(partitioner), unread, partitions).await?;
        }
    }
    Ok(())
}

/// Fails if one of the `unread` records was written by the topic's old partition count, and is not where the new one
/// puts its key.
async fn check_placed(
    client: &Client,
    rescaled: Rescaled,
    mut unread: Vec<Stretch>,
    partitions: u32,
) -> Result<()> {
    if unread.is_empty() {
        return Ok(());
    }
    // An open transaction must not hold the restore up. The tasks check every record themselves.
    let stable = client.cluster.stable_ends(unread.iter().map(|it| it.0.clone()).collect()).await?;
    unread.iter_mut().zip(stable).for_each(|(stretch, end)| stretch.2 = end);
    let mut batches = client.reader(Purpose::Input { abreast: false }).await?.read(unread.clone());
    while let Some((index, batch)) = batches.try_next().await? {
        let at = &unread[index].0;
        if let Some(offset) = rescaled.first_misplaced(&batch, (at.partition, partitions), 0) {
            let message = format!(
                "a record that the savepoint has yet to process is not where {} puts its key among {partitions} \
                 partitions, so it would miss the key's state",
                rescaled.0.name()
            );
            return Err(Error::new(ErrorKind::Topic, message)
                .on_partition(at)
                .at_offset(offset)
                .advise("Use a savepoint from after all records of the old count were processed")
                .advise(KEEP_THE_COUNT));
        }
    }
    Ok(())
}
