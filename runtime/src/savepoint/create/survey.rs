//! Finds out what an application consists of, and checks that a finished copy of it is whole.
//!
//! Each instance keeps a *report* of its topology in the application's control topic. Each task commits *memos*,
//! named numbers in its offsets' metadata, among which are the ids of the topics that it writes and the ends of its
//! changelogs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Error, ErrorKind, TaskId, TopicPartition};
use millbeck_processor::topology::{changelog_topic, repartition_topic};

use crate::cluster::Result;
use crate::config::control_topic;
use crate::group::losses::offsets::ReadBefore;
use crate::group::{Report, check_not_restoring, losses, read_reports};
use crate::savepoint::client::Client;
use crate::savepoint::manifest::{FORMAT_VERSION, Manifest, Role, Topic};

/// The settings that name brokers, and so do not apply to a new topic.
const THROTTLED: &str = "replication.throttled.replicas";
const WAY_ON: &str = "Starting the application tells how to go on";

/// The report of the topology that runs, or else of the last one that ran.
async fn current_report(client: &Client) -> Result<Arc<Report>> {
    let (cluster, id) = (&*client.cluster, client.id());
    check_not_restoring(cluster, &client.config).await?;
    let members = cluster.group().await?.members;
    let mut reports = read_reports(cluster, &client.config, id).await?;
    if members.iter().any(|member| !reports.contains_key(member)) {
        let message = format!("a member of the group {id:?} is still starting, or is not Millbeck");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    reports.retain(|member, _| members.is_empty() || members.contains(member));
    let reports = reports.into_values().collect::<Result<Vec<_>>>()?;
    let Some(latest) = reports.iter().max_by_key(|report| report.joined) else {
        return Err(client.operator.unknown().advise("Millbeck must have run it since any reset"));
    };
    let mut running = reports.iter().filter(|_| !members.is_empty());
    if running.clone().any(|report| report.transactional_id.is_none()) {
        let message =
            format!("{id:?} runs at least once, so its state can be ahead of its offsets");
        return Err(Error::new(ErrorKind::Config, message).advise("Close every instance first"));
    }
    if running.any(|report| report.topology != latest.topology) {
        let message = format!("the instances of {id:?} have different stores");
        return Err(
            Error::new(ErrorKind::Config, message).advise("Let the deployment finish first")
        );
    }
    if let Some(topic) = latest.wiring.iter().flat_map(|it| &it.loops).next() {
        let message =
            "the application reads a topic that it writes, so a restore would repeat records there";
        return Err(Error::new(ErrorKind::Topology, message)
            .on_topic(topic)
            .advise("Use a `repartition` in its place"));
    }
    Ok(latest.clone())
}

/// A manifest that describes the application's topics, and has no offsets and no parts yet.
pub(super) async fn survey(client: &Client) -> Result<Manifest> {
    let (id, report) = (client.id(), current_report(client).await?);
    let topology = &report.topology;
    let mut roles = BTreeMap::from([(control_topic(&client.config), (Role::Control, 0))]);
    for (name, sub) in topology.repartitions() {
        roles.insert(repartition_topic(id, name), (Role::Repartition, sub));
    }
    for (store, sub, _) in topology.logged_stores() {
        roles.insert(changelog_topic(id, store), (Role::Changelog, sub));
    }
    let internal = Vec::from_iter(roles.keys().cloned());
    // Only the offsets tell which topics a pattern has matched.
    let read = client.cluster.offsets_of(id).await?.into_keys().map(|at| at.topic.to_string());
    for name in BTreeSet::from_iter(read.chain(topology.named_inputs())) {
        if let Some(sub) = topology.reader_of(id, &name) {
            roles.entry(name).or_insert((Role::Input, sub as usize));
        }
    }
    let found = client.describe(roles.keys().cloned().collect()).await?;
    let mut all_settings = client.operator.cluster.own_settings(internal).await?;
    let mut topics = Vec::new();
    for (name, (role, sub_topology)) in roles {
        let Some(info) = found.get(&name) else {
            let error =
                Error::new(ErrorKind::Topic, "one of the application's topics does not exist");
            return Err(error.on_topic(&name));
        };
        let Some(mut settings) =
            all_settings.remove(&name).or((role == Role::Input).then(BTreeMap::new))
        else {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "cannot read an internal topic's settings",
            )
            .on_topic(&name)
            .advise("Grant DescribeConfigs on it"));
        };
        settings.retain(|key, _| !key.ends_with(THROTTLED));
        let (id, partitions, replicas, offsets) =
            (info.id, info.partitions, info.replicas, Vec::new());
        topics.push(Topic {
            name,
            role,
            id,
            sub_topology,
            partitions,
            replicas,
            settings,
            offsets,
        });
    }
    Ok(Manifest {
        version: FORMAT_VERSION,
        application_id: id.into(),
        created: client.config.environment.now(),
        topology: topology.clone(),
        wiring: report.wiring.clone(),
        topics,
        parts: Vec::new(),
    })
}

/// Fails if a partition that had been read before the savepoint began has no offset in it.
pub(super) fn confirm_offsets(manifest: &Manifest, read_before: &ReadBefore) -> Result<()> {
    for topic in manifest.topics.iter().filter(|it| it.is_read()) {
        let is_lost = |at: &_| read_before.get(at) == Some(&topic.id);
        if let Some(at) =
            topic.each_partition().find(|at| topic.offset(at.partition).is_none() && is_lost(at))
        {
            let message = "the group's committed offset has expired or has been deleted";
            return Err(Error::new(ErrorKind::Topic, message).on_partition(&at).advise(WAY_ON));
        }
    }
    Ok(())
}

/// Fails unless the copy has all that its offsets count on. It has reached `ends`, and has taken the time `copying`.
pub(super) async fn confirm(
    client: &Client,
    manifest: &Manifest,
    ends: &BTreeMap<TopicPartition, i64>,
    copying: Duration,
) -> Result<()> {
    let now = survey(client).await?;
    let outline = |it: &Manifest| {
        let topics = it.topics.iter().filter(|it| it.role != Role::Control);
        (it.topology.clone(), Vec::from_iter(topics.map(|it| (it.id, it.partitions))))
    };
    if outline(&now) != outline(manifest) {
        let message = "the application's topology or topics have changed during the savepoint";
        return Err(Error::new(ErrorKind::Topic, message).advise("Create it again"));
    }
    let internal = Vec::from_iter(manifest.topics.iter().filter(|it| it.has_records()));
    if internal.is_empty() {
        return Ok(());
    }
    let names = internal.iter().map(|it| it.name.clone()).collect();
    let settings = client.cluster.topic_configs(names).await?;
    let read = manifest.topics.iter().filter(|it| it.is_read());
    let tasks =
        read.flat_map(|it| (0..it.partitions).map(|partition| (it.sub_topology, partition)));
    for (sub, partition) in BTreeSet::from_iter(tasks) {
        let memos = manifest.memos_of(sub, partition);
        for topic in &internal {
            let label = losses::topics::memo_name(&topic.name);
            if memos.iter().any(|(name, id)| *name == label && *id != topic.id as i64) {
                return Err(lost("has been deleted and created again").on_topic(&topic.name));
            }
        }
    }
    for topic in internal.into_iter().filter(|it| it.role == Role::Changelog) {
        // Otherwise the copy could have a row, and have missed the tombstone that came after it.
        let setting = |key| settings.get(&topic.name).and_then(|it| it.get(key));
        let kept = setting("delete.retention.ms")
            .and_then(|it| it.parse().ok())
            .map(Duration::from_millis);
        let is_compacted = setting("cleanup.policy").is_none_or(|it| it.contains("compact"));
        if is_compacted && kept.is_some_and(|kept| kept <= copying) {
            let message =
                format!("the copy took {copying:?}, and a changelog keeps no tombstone so long");
            return Err(Error::new(ErrorKind::Topic, message)
                .on_topic(&topic.name)
                .advise("Raise its delete.retention.ms"));
        }
        for at in topic.each_partition() {
            confirm_changelog(client, manifest, topic, &at, ends[&at]).await?;
        }
    }
    Ok(())
}

/// Fails unless a changelog's partition, which has been copied up to `end`, is the one that its task's offsets
/// go with.
async fn confirm_changelog(
    client: &Client,
    manifest: &Manifest,
    topic: &Topic,
    at: &TopicPartition,
    end: i64,
) -> Result<()> {
    let memos = manifest.memos_of(topic.sub_topology, at.partition);
    let label = losses::topics::memo_name(&topic.name);
    if end > 0 && memos.iter().all(|(name, _)| *name != label) {
        let message =
            "a task has not committed since it got this changelog, or its offsets are lost";
        return Err(Error::new(ErrorKind::Topic, message)
            .in_task(TaskId::new(topic.sub_topology as u32, at.partition))
            .on_partition(at)
            .advise("Let the application run, and create the savepoint again"));
    }
    let committed = losses::changelogs::committed_end(topic.id, &memos).unwrap_or_default();
    if end < committed.offset || client.cluster.truncation(at, committed).await?.is_some() {
        return Err(lost("has been cut short").on_partition(at).at_offset(committed.offset));
    }
    Ok(())
}

pub(super) fn lost(how: &str) -> Error {
    let message =
        format!("an internal topic {how}, and the committed offsets count on what it held");
    Error::new(ErrorKind::Topic, message).advise(WAY_ON)
}
