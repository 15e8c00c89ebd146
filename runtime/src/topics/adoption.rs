//! Compares a topology's internal topics with those on the cluster, to catch a store or a repartition topic
//! that was renamed by mistake and would leave its data behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use futures::StreamExt;
use millbeck_core::{Error, ErrorKind, TopicPartition};
use millbeck_processor::topology::Topology;
use tokio::time::timeout;

use crate::base::blocking::thread_gone;
use crate::clients;
use crate::clients::retry::persist;
use crate::cluster::{Cluster, Purpose, Result};
use crate::config::{Config, control_topic, control_topic_of};
use crate::topics::Topics;

pub(crate) const CHANGELOG: &str = "-changelog";
/// The prefixes of the store and node names that Kafka Streams generates. `is_anothers` assumes that no
/// application id contains one, and so stops looking for a longer id when it meets one in a topic's name.
const GENERATED: [&str; 3] = ["KSTREAM-", "KTABLE-", "COGROUPKSTREAM-"];

/// Which of the cluster's internal topics a topology would adopt, create or leave behind if it started now.
///
/// Each list holds full topic names, sorted. `Display` prints one line for each topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adoption {
    /// The existing changelogs that the topology's stores would be restored from.
    pub adopted: Vec<String>,
    /// The changelogs that would be created, so that their stores start empty. Until Millbeck has run for
    /// the first time, this includes a changelog that exists but has never had a record.
    pub created: Vec<String>,
    /// The application's changelogs that belong to none of the topology's stores.
    pub orphaned: Vec<String>,
    /// Changelogs that are either orphaned or another application's. For example,
    /// `orders-v2-sums-changelog` could be the store `v2-sums` of `orders`, or the store `sums` of
    /// `orders-v2`. It is listed here if the broker denies access to the group `orders-v2`, and nothing
    /// else shows that such an application exists.
    pub doubtful: Vec<String>,
    /// Repartition topics that the topology does not read, and that still hold unprocessed records.
    pub unread: Vec<String>,
    /// Whether the group has committed offsets, so that the input would not be read from its start.
    pub has_offsets: bool,
    /// The topics that the user means to leave behind, and has listed in `orphaned.topics`.
    allowed_orphans: BTreeSet<String>,
}

impl Adoption {
    /// Compares a topology with the cluster. This writes nothing to the cluster or to disk, so it is safe
    /// while Kafka Streams is still running.
    ///
    /// # Errors
    /// As at startup: if a topic is missing or does not fit the topology, or if the cluster is unreachable
    /// or denies access.
    ///
    /// # Panics
    /// Outside a tokio runtime that has its timer enabled.
    pub async fn check(topology: &Topology, config: &Config) -> std::result::Result<Self, Error> {
        let config = &Arc::new(config.clone().for_this_runtime());
        let cluster = &*clients::connect(config);
        let check = || async {
            let topics = Topics::look(cluster, topology, config, None).await?;
            let strays = strays(cluster, config, &topics).await?;
            Self::of(cluster, topology, config, &topics, strays).await
        };
        persist(config, check).await
    }

    /// Tells whether the application would be allowed to start. Topics listed in `orphaned.topics` are
    /// ignored.
    ///
    /// # Errors
    /// The error that startup would return, if a name in the topology looks wrong. There are two signs of
    /// that:
    ///
    /// - The group has offsets, one changelog is orphaned or doubtful, and another is new.
    /// - A repartition topic would be left with unread records.
    pub fn verdict(&self) -> std::result::Result<(), Error> {
        let is_unlisted = |topic: &&String| !self.allowed_orphans.contains(*topic);
        let renamed = self.has_offsets && !self.created.is_empty();
        let [orphaned, doubtful] = [&self.orphaned, &self.doubtful]
            .map(|topics| Vec::from_iter(topics.iter().filter(is_unlisted).filter(|_| renamed)));
        let unread = Vec::from_iter(self.unread.iter().filter(is_unlisted));
        let mut signs = Vec::new();
        if !orphaned.is_empty() {
            signs.push(format!("no store has the changelogs {orphaned:?}"));
        }
        if !doubtful.is_empty() {
            signs.push(format!(
                "no store has the changelogs {doubtful:?}, which may be another application's"
            ));
        }
        if !signs.is_empty() {
            signs.push(format!("{:?} would start empty, from committed offsets", self.created));
        }
        if !unread.is_empty() {
            signs.push(format!("nothing would read the records that wait in {unread:?}"));
        }
        let left = [orphaned, doubtful, unread].concat();
        let Some(first) = left.first() else { return Ok(()) };
        let message = format!("a name in the topology seems to be wrong: {}", signs.join("; "));
        let listed =
            Vec::from_iter(self.allowed_orphans.iter().chain(left.clone()).map(String::as_str));
        Err(Error::new(ErrorKind::Topology, message).on_topic(first).advise(format!(
            "Give each store and repartition topic the name that it had. If this is meant, set \
             orphaned.topics={}",
            listed.join(",")
        )))
    }

    async fn of(
        cluster: &dyn Cluster,
        topology: &Topology,
        config: &Config,
        topics: &Topics,
        strays: Vec<String>,
    ) -> Result<Self> {
        let (id, allowed_orphans) = (config.application_id(), config.orphaned_topics.clone());
        let offsets = cluster.offsets_of(id).await?;
        let mut adoption =
            Self { has_offsets: !offsets.is_empty(), allowed_orphans, ..Self::default() };
        // Millbeck has run before if its control topic, where instances coordinate, has had a record. Until
        // then an empty changelog counts as new, since an operator may have created it in advance.
        // Afterwards it counts as adopted, or a store with no writes would block every restart.
        let has_run = is_written(cluster, topics, &control_topic(config)).await?;
        let changelogs = topology.all_stores().filter_map(|store| store.changelog_topic(id));
        for name in BTreeSet::from_iter(changelogs) {
            let found = topics.info(&name).is_some();
            let adopted = found && (has_run || is_written(cluster, topics, &name).await?);
            if adopted { &mut adoption.adopted } else { &mut adoption.created }.push(name);
        }
        let mut groups = BTreeMap::new();
        for name in strays {
            if name.ends_with(CHANGELOG) {
                match is_anothers(cluster, id, &name, &mut groups).await? {
                    Some(true) => {}
                    Some(false) => adoption.orphaned.push(name),
                    None => adoption.doubtful.push(name),
                }
                continue;
            }
            let is_ours = offsets.keys().any(|at| *at.topic == name)
                || is_anothers(cluster, id, &name, &mut groups).await? == Some(false);
            if adoption.has_offsets
                && is_ours
                && has_unread(cluster, config, &name, &offsets).await?
            {
                adoption.unread.push(name);
            }
        }
        Ok(adoption)
    }
}

impl fmt::Display for Adoption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "the group has {}committed offsets",
            if self.has_offsets { "" } else { "no " }
        )?;
        let lists = [
            ("adopted", &self.adopted),
            ("created empty", &self.created),
            ("orphaned", &self.orphaned),
            ("orphaned, or another application's", &self.doubtful),
            ("left with unread records", &self.unread),
        ];
        let mut lines = lists.iter().flat_map(|(fate, all)| all.iter().map(move |it| (fate, it)));
        lines.try_for_each(|(fate, topic)| writeln!(f, "{fate}: {topic}"))
    }
}

/// Fails if `Adoption::verdict` would. Usually there is no stray topic, and the only cost is one request
/// for the topics' names.
pub(crate) async fn guard(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    topics: &Topics,
) -> Result<()> {
    let mut strays = strays(cluster, config, topics).await?;
    strays.retain(|name| !config.orphaned_topics.contains(name));
    if strays.is_empty() {
        return Ok(());
    }
    Adoption::of(cluster, topology, config, topics, strays).await?.verdict()
}

/// The topics that are named like the application's internal ones, and that the topology does not use.
async fn strays(cluster: &dyn Cluster, config: &Config, topics: &Topics) -> Result<Vec<String>> {
    let mut names = cluster.topic_names().await?;
    let internal = BTreeSet::from_iter(topics.plan.internal.iter().map(|it| &it.spec.name));
    names.retain(|name| {
        looks_internal(config.application_id(), name)
            && topics.info(name).is_none()
            && !internal.contains(name)
    });
    names.sort();
    Ok(names)
}

pub(crate) fn looks_internal(id: &str, topic: &str) -> bool {
    let own = topic.strip_prefix(id).and_then(|rest| rest.strip_prefix('-')).unwrap_or_default();
    let of_foreign_key = own.ends_with("-topic") && own.to_lowercase().contains("-subscription-");
    own.ends_with(CHANGELOG) || own.ends_with("-repartition") || of_foreign_key
}

/// Whether `topic` has ever been written to, even if its records have since been deleted.
pub(crate) async fn is_written(
    cluster: &dyn Cluster,
    topics: &Topics,
    topic: &str,
) -> Result<bool> {
    for partition in 0..topics.info(topic).map_or(0, |info| info.partitions) {
        if cluster.extent(&TopicPartition::new(topic, partition)).await?.end > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `topic` is taken to belong to another application, whose id starts with `id` and a dash, as
/// `orders-v2` does for `orders`. Such an application exists if it has committed offsets or a control topic.
/// `None` if that is unknown because the broker denies access to its group. `groups` caches the answers.
pub(crate) async fn is_anothers(
    cluster: &dyn Cluster,
    id: &str,
    topic: &str,
    groups: &mut BTreeMap<String, Option<bool>>,
) -> Result<Option<bool>> {
    let name = topic.rsplit_once('-').map_or(topic, |(stem, _)| stem);
    let dashes = name.match_indices('-').map(|(at, _)| at).filter(|&at| at >= id.len());
    let mut answer = Some(false);
    for (group, store) in dashes.map(|at| (&name[..at], &name[at + 1..])) {
        if group != id {
            if !groups.contains_key(group) {
                let exists = match cluster.offsets_of(group).await {
                    Ok(offsets) => Some(!offsets.is_empty()),
                    Err(error) if error.kind() == ErrorKind::Config => None,
                    Err(error) => return Err(error),
                };
                // A Millbeck application is recognized by its control topic, which needs no ACL on its
                // group.
                let control = cluster.describe(vec![control_topic_of(group)]).await?;
                groups.insert(group.into(), if control.is_empty() { exists } else { Some(true) });
            }
            match groups[group] {
                Some(true) => return Ok(Some(true)),
                Some(false) => {}
                None => answer = None,
            }
        }
        if GENERATED.iter().any(|start| store.starts_with(start)) {
            break;
        }
    }
    Ok(answer)
}

/// Whether `topic` has committed records at or after `offsets`. This reads the topic, because the offsets
/// past a committed one may hold only transaction markers.
pub(crate) async fn has_unread(
    cluster: &dyn Cluster,
    config: &Config,
    topic: &str,
    offsets: &BTreeMap<TopicPartition, i64>,
) -> Result<bool> {
    let found = cluster.describe(vec![topic.to_owned()]).await?;
    let consumer = cluster.consumer(Purpose::Restore, 1).await?;
    for partition in 0..found.get(topic).map_or(0, |info| info.partitions) {
        let at = TopicPartition::new(topic, partition);
        let extent = cluster.extent(&at).await?;
        let from = offsets.get(&at).copied().unwrap_or(0).max(extent.start);
        let mut feed = (from < extent.end).then(|| consumer.read(at.clone(), from.into()));
        while let Some(batches) = &mut feed {
            let fetched =
                timeout(config.request_timeout(), batches.next()).await.map_err(|_| {
                    Error::new(ErrorKind::Unavailable, "cannot read an internal topic")
                        .on_partition(&at)
                })?;
            let fetched = fetched.ok_or_else(thread_gone)??;
            if !fetched.records.is_empty() {
                return Ok(true);
            }
            feed.take_if(|_| fetched.caught_up);
        }
    }
    Ok(false)
}
