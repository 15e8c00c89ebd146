//! Detects that a changelog or a repartition topic has been deleted.
//!
//! Each task commits the ids of the internal topics that it writes, as memos: named numbers in its offsets'
//! metadata. At startup, those ids are compared with the ones on the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use millbeck_core::partitioner::hash_key;
use millbeck_core::{Error, ErrorKind};
use millbeck_processor::task::{RESET_MEMO, Remembered};
use millbeck_processor::topology::{Destination, SubTopology, Topology, repartition_topic};
use tokio::time::sleep;

use super::{accepting, ways_back};
use crate::cluster::{Cluster, CommittedOffset, Result, SECOND_LOOK, TopicInfo, offsets};
use crate::config::Config;
use crate::group::read_reports;
use crate::topics::Topics;

/// The prefix of the name of a memo that holds a topic id. The hash of the topic's name follows it, and the
/// memo's value is the lower 64 bits of the id.
pub(crate) const ID_MEMO: &str = "~i";

pub(crate) fn memo_name(topic: &str) -> Arc<str> {
    format!("{ID_MEMO}{:08x}", hash_key(topic.as_bytes())).into()
}

fn written_by(sub: &SubTopology, config: &Config) -> Vec<String> {
    let id = config.application_id();
    let repartitions = sub.destinations.iter().filter_map(|destination| match destination {
        Destination::Repartition(name) => Some(repartition_topic(id, name)),
        _ => None,
    });
    sub.stores.iter().filter_map(|store| store.changelog_topic(id)).chain(repartitions).collect()
}

/// The memo with the id of `topic`, if that exists.
pub(crate) fn id_memo(topics: &Topics, topic: &str) -> Option<(Arc<str>, i64)> {
    Some((memo_name(topic), topics.info(topic)?.id as i64))
}

/// The topic-id memos that the sub-topology's tasks must commit.
pub(crate) fn memos(sub: &SubTopology, config: &Config, topics: &Topics) -> Remembered {
    written_by(sub, config).iter().filter_map(|topic| id_memo(topics, topic)).collect()
}

/// Stands for an unknown topic id. It matches any id, so only a missing topic counts as a loss.
const ANY_ID: i64 = 0;

fn has_id(topic: Option<TopicInfo>, committed: i64) -> bool {
    topic.is_some_and(|info| !info.has_id() || [ANY_ID, info.id as i64].contains(&committed))
}

/// The internal topics that the instances have listed in their reports in the application's control topic.
async fn reported(cluster: &dyn Cluster, config: &Config) -> Result<BTreeSet<String>> {
    let id = config.application_id();
    let reports = read_reports(cluster, config, id).await?.into_values().flatten();
    Ok(reports.flat_map(|it| Vec::from_iter(it.topology.internal_topics(id))).collect())
}

/// Whether `millbeck reset` committed this offset. It leaves only its own memo.
fn is_from_reset(committed: &CommittedOffset) -> bool {
    matches!(&offsets::memos(committed)[..], [(name, _)] if **name == *RESET_MEMO)
}

/// Fails if an internal topic has been deleted or replaced since the offsets were committed, unless the
/// user has accepted that loss.
pub(super) async fn check(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    topics: &Topics,
) -> Result<()> {
    let (layout, subs) = (&topics.plan, topology.sub_topologies());
    let written = Vec::from_iter(subs.iter().map(|sub| written_by(sub, config)));
    let tasks = layout.tasks().into_iter().map(|task| (task, &written[task.sub_topology as usize]));
    let inputs =
        tasks.flat_map(|(task, written)| layout.inputs_of(task).map(move |it| (it.1, written)));
    let (inputs, writes): (Vec<_>, Vec<_>) =
        inputs.filter(|(at, _)| topics.info(&at.topic).is_some()).unzip();
    let committed = cluster.committed_so_far(inputs).await?;
    // A task that writes no internal topic goes on committing only that memo, long after the reset.
    let of_writers = committed.iter().zip(&writes).filter(|(_, written)| !written.is_empty());
    if of_writers.filter_map(|(committed, _)| committed.as_ref()).any(is_from_reset) {
        return Ok(());
    }
    let (mut expected, mut unexplained) = (BTreeSet::new(), BTreeSet::new());
    for (committed, written) in committed.iter().zip(writes) {
        // Kafka's tools write no metadata. Such an offset may follow a reset, and says nothing of the others.
        let Some(memos) = committed
            .as_ref()
            .filter(|it| it.offset > 0 && !it.metadata.is_empty())
            .map(offsets::memos)
        else {
            continue;
        };
        for topic in written {
            match memos.iter().find(|(name, _)| *name == memo_name(topic)) {
                Some(&(_, id)) => drop(expected.insert((topic.as_str(), id))),
                None => unexplained.extend(topics.info(topic).is_none().then_some(topic.as_str())),
            }
        }
    }
    // These topics are missing and have no memo. Each is either new to the topology, or was written by an
    // older Millbeck that committed no ids. Only in the second case does a report name it.
    if !unexplained.is_empty() {
        let reported = reported(cluster, config).await?;
        unexplained.retain(|topic| reported.contains(*topic));
        expected.extend(unexplained.into_iter().map(|topic| (topic, ANY_ID)));
    }
    expected.retain(|&(topic, id)| !has_id(topics.info(topic), id));
    if expected.is_empty() {
        return Ok(());
    }
    // Look again: another instance may have created the topics, and committed, since they were described.
    sleep(SECOND_LOOK).await;
    let names = BTreeSet::from_iter(expected.iter().map(|&(topic, _)| topic.to_owned()));
    let found = cluster.describe(Vec::from_iter(names)).await?;
    // Fail, so that the start is retried. Going on from the first description would create those topics.
    if let Some((topic, _)) =
        expected.iter().find(|&&(topic, id)| has_id(found.get(topic).copied(), id))
    {
        return Err(Error::new(ErrorKind::Unavailable, "an internal topic has only just appeared")
            .on_topic(topic));
    }
    let mut lost = BTreeSet::from_iter(expected.into_iter().map(|(topic, _)| topic));
    for topic in lost.iter().filter(|topic| config.accepted_losses.contains(**topic)) {
        tracing::error!("going on without what {topic:?} held before it was deleted");
    }
    lost.retain(|topic| !config.accepted_losses.contains(*topic));
    let Some(first) = lost.first() else { return Ok(()) };
    let message = format!(
        "the internal topics {lost:?} have been deleted, and the committed offsets count on what they held"
    );
    Err(Error::new(ErrorKind::Topic, message).on_topic(first).advise(format!(
        "Nothing has been changed. {}. To go on without that, set {}",
        ways_back(config),
        accepting(config, lost.iter().copied())
    )))
}
