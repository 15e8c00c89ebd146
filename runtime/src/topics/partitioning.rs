//! Checks against the broker that records with equal keys reach the same task. Each task also checks the
//! records that it processes.
//!
//! `Placements` here concerns which partition a key lands in, and not which instance runs a task.

use std::collections::BTreeMap;

use futures::StreamExt;
use millbeck_core::{Error, ErrorKind, TaskId, TopicPartition};
use millbeck_processor::store::StorePlan;
use millbeck_processor::task::Placements;
use millbeck_processor::topology::Topology;
use tokio::time::timeout;

use crate::cluster::{Cluster, Purpose, Result, read_range};
use crate::config::Config;
use crate::topics::plan::InputTopic;
use crate::topics::{AppContext, Topics, regrown};

/// The startup check samples at most this many partitions of a topic.
const SAMPLED_PARTITIONS: u32 = 8;
/// The most keys that are sampled from each partition.
const SAMPLED_KEYS: usize = 64;

/// Fails if an input of a stateful task in `tasks` has gained partitions. Call this after the records were
/// read and before they are committed, since some may have keys that moved to another partition.
pub(crate) async fn check_counts(app: &AppContext, tasks: &[TaskId]) -> Result<()> {
    let (layout, subs) = (app.topic_plan(), app.topology.sub_topologies());
    let stateful = tasks
        .iter()
        .map(|task| task.sub_topology as usize)
        .filter(|&sub| !subs[sub].stores.is_empty());
    // Skip repartition topics: Millbeck writes them with the planned count, whatever their real one is.
    let inputs = stateful.flat_map(|sub| &layout.inputs[sub]).filter(|input| !input.repartition);
    let expected = BTreeMap::from_iter(inputs.map(|input| (input.name.clone(), input.partitions)));
    if expected.is_empty() {
        return Ok(());
    }
    let found = app.cluster.partition_counts(expected.keys().cloned().collect()).await?;
    // A count cannot shrink, so a smaller one only means that the broker's metadata is stale.
    match found.iter().find(|&(topic, &count)| count > expected[topic]) {
        Some((topic, &count)) => Err(regrown(topic, expected[topic], count)),
        None => Ok(()),
    }
}

/// The error to report for a task's fatal `failure`. Once a store's input has grown, keys reach tasks that lack
/// their state, and a check of the keys or the user's code can fail on that before the next commit finds the cause.
pub(crate) async fn root_cause(app: &AppContext, failure: Error) -> Error {
    let tasks = Vec::from_iter(app.topic_plan().tasks());
    match timeout(app.config.request_timeout(), check_counts(app, &tasks)).await {
        Ok(Err(grown))
            if grown.kind() == ErrorKind::Topic && failure.kind() != ErrorKind::Storage =>
        {
            tracing::info!("a task failed after an input had grown: {failure}");
            grown
        }
        _ => failure,
    }
}

/// Fails if a repartition topic that is about to be created would partition keys differently from the
/// changelog or the other inputs of a store that it feeds. Nothing has been written yet, so a setting can
/// still fix it.
pub(crate) async fn check_new_repartitions(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    topics: &Topics,
) -> Result<()> {
    let partitioners = &config.task.partitioners;
    for (sub, inputs) in topology.sub_topologies().iter().zip(&topics.plan.inputs) {
        let stores = sub.stores.iter().zip(&sub.store_sources);
        for (store, sources) in stores.filter(|it| it.0.has_record_keys && it.0.copartitioned) {
            let feeds =
                |input: &&InputTopic| sources.contains(&input.source) && input.partitions > 1;
            let feeding = || inputs.iter().filter(feeds);
            for new in feeding().filter(|it| it.repartition && topics.info(&it.name).is_none()) {
                let Some(partitioner) = partitioners.known(&new.name, &sub.sources[new.source])
                else {
                    continue;
                };
                let others =
                    feeding().filter(|it| !it.repartition && !partitioners.is_custom(&it.name));
                let changelog = store.changelog_topic(config.application_id()).map(|it| (it, true));
                for (topic, is_changelog) in
                    others.map(|it| (it.name.clone(), false)).chain(changelog)
                {
                    let keys =
                        first_keys(cluster, config, topics, &topic, is_changelog.then_some(store))
                            .await?;
                    let other = ((!is_changelog).then_some(&*topic), new.partitions);
                    Placements::compare(store, (&new.name, partitioner), other, &keys)?;
                }
            }
        }
    }
    Ok(())
}

/// Samples the first keys of a topic, each with its partition. If the topic is the changelog of the store
/// `logged`, the window is stripped from each key.
async fn first_keys(
    cluster: &dyn Cluster,
    config: &Config,
    topics: &Topics,
    topic: &str,
    logged: Option<&StorePlan>,
) -> Result<Vec<(Vec<u8>, u32)>> {
    let (mut keys, mut consumer) = (Vec::new(), None);
    for partition in 0..topics.info(topic).map_or(0, |it| it.partitions).min(SAMPLED_PARTITIONS) {
        let at = TopicPartition::new(topic, partition);
        let extent = cluster.extent(&at).await?;
        if extent.is_empty() {
            continue;
        }
        let consumer = match &consumer {
            Some(consumer) => consumer,
            None => consumer.insert(cluster.consumer(Purpose::Restore, 1).await?),
        };
        let mut feed = read_range(&**consumer, &at, extent);
        let silent = |_| {
            Error::new(ErrorKind::Unavailable, "cannot read a topic's first keys").on_partition(&at)
        };
        let fetched = timeout(config.request_timeout(), feed.next()).await.map_err(silent)?;
        for (record, _) in
            fetched.transpose()?.unwrap_or_default().records.iter().take(SAMPLED_KEYS)
        {
            let key = logged.map_or(record.key, |store| store.layout.key_in_log(&record));
            keys.extend(key.map(|key| (key.to_vec(), partition)));
        }
    }
    Ok(keys)
}
