//! Decides how many partitions each topic of a savepoint has after a restore. Does no I/O.
//!
//! A sub-topology has as many tasks as its largest input has partitions, and so have its changelogs. It is
//! *rescaled* if that number changes while it has stores or reads a repartition topic.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::{Error, ErrorKind};

use super::Restore;
use crate::cluster::{Result, TopicInfo};
use crate::group::wiring::Wiring;
use crate::savepoint::manifest::{MAX_PARTITIONS, Manifest, Role, Topic};

pub(super) struct Counts {
    /// The partitions that each topic's records or keys are spread over, by its index in the manifest.
    topics: Vec<u32>,
    /// The partitions that each of the user's topics has now, by the same index.
    inputs: BTreeMap<usize, u32>,
    /// For each sub-topology that is rescaled, its number of tasks before and after.
    pub rescaled: BTreeMap<usize, (u32, u32)>,
}

pub(super) fn refused(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}

impl Manifest {
    pub(super) fn wiring(&self) -> Result<&Wiring> {
        self.wiring.as_ref().ok_or_else(|| {
            refused("the savepoint does not tell how its keys are partitioned".into())
                .advise("Run the application with this version of Millbeck, and create another")
        })
    }

    pub(super) fn has_stores(&self, sub_topology: usize) -> bool {
        !self.topology.is_stateless(sub_topology as u32)
    }

    /// How many tasks a sub-topology had. An input's own count does not tell, since it may have grown after the
    /// application's last commit.
    fn task_count(&self, sub_topology: usize) -> u32 {
        let own = self.topics.iter().filter(|it| it.sub_topology == sub_topology);
        let internal = own.filter(|it| it.has_records()).map(|it| it.partitions);
        let committed = |it: &Topic| Some(it.offsets.iter().rposition(Option::is_some)? as u32 + 1);
        let inputs = || self.inputs_of(sub_topology);
        let used = internal.chain(inputs().filter_map(committed)).max();
        used.or(inputs().map(|it| it.partitions).max()).unwrap_or(0)
    }
}

impl Counts {
    /// `found` has the user's topics as they are now.
    pub fn new(
        manifest: &Manifest,
        found: &BTreeMap<String, TopicInfo>,
        options: &Restore,
    ) -> Result<Self> {
        let (wanted, mut topics, mut inputs) = (options.partitions, Vec::new(), BTreeMap::new());
        if let Some(wanted) = wanted.filter(|&wanted| wanted > MAX_PARTITIONS) {
            return Err(refused(format!("{wanted} partitions are too many"))
                .advise(format!("Give at most {MAX_PARTITIONS}")));
        }
        let mut unknown = options.resized.clone();
        for topic in &manifest.topics {
            let (tasks, mut count) = (manifest.task_count(topic.sub_topology), topic.partitions);
            if topic.role == Role::Input {
                let now = found.get(&topic.name).map_or(count, |it| it.partitions);
                inputs.insert(topics.len(), now);
                count = if Some(now) == wanted { now } else { count.min(tasks) };
                if count != now && manifest.has_stores(topic.sub_topology) && wanted != Some(tasks)
                {
                    let message =
                        format!("the input of a store has gone from {count} to {now} partitions");
                    return Err(refused(message).on_topic(&topic.name).advise(format!(
                        "Give --partitions {now} to move the state, or --partitions {tasks} for a topology \
                         that repartitions to that count"
                    )));
                }
            } else if is_resized(manifest, topic, &mut unknown) {
                count = wanted
                    .ok_or_else(|| refused("a repartition to resize needs --partitions".into()))?;
            }
            topics.push(count);
        }
        if let Some(name) = unknown.first() {
            return Err(refused(format!("the savepoint has no repartition {name:?}")));
        }
        let mut counts = Self { topics, inputs, rescaled: BTreeMap::new() };
        let Some(wanted) = wanted else { return Ok(counts) };
        let mut read = manifest.topics.iter().zip(&counts.topics).filter(|it| it.0.is_read());
        if wanted == 0 || !read.any(|(_, &count)| count == wanted) {
            return Err(refused(format!("no input has {wanted} partitions"))
                .advise("Add the partitions first, or name a repartition with --resize"));
        }
        manifest.wiring()?;
        let subs = BTreeSet::from_iter(manifest.topics.iter().map(|it| it.sub_topology));
        // Each round carries the counts at least one sub-topology further downstream.
        for &sub in subs.iter().cycle().take(subs.len() * subs.len()) {
            counts.follow(manifest, sub, options);
        }
        subs.into_iter().try_for_each(|sub| counts.note_rescaled(manifest, sub))?;
        Ok(counts)
    }

    /// The number of partitions that a topic has after the restore.
    pub fn of_topic(&self, index: usize) -> u32 {
        self.inputs.get(&index).copied().unwrap_or(self.topics[index])
    }

    /// The inputs of a sub-topology, each with its index in the manifest.
    fn inputs(manifest: &Manifest, sub: usize) -> impl Iterator<Item = (usize, &Topic)> {
        manifest
            .topics
            .iter()
            .enumerate()
            .filter(move |it| it.1.is_read() && it.1.sub_topology == sub)
    }

    fn tasks(&self, manifest: &Manifest, sub: usize) -> u32 {
        Self::inputs(manifest, sub).map(|(index, _)| self.topics[index]).max().unwrap_or(0)
    }

    /// Sets the count of a sub-topology's repartition topics that the topology leaves open. They follow the other
    /// inputs of its stores if there are any, and else their writers.
    fn follow(&mut self, manifest: &Manifest, sub: usize, options: &Restore) {
        let is_open = |topic: &Topic| {
            manifest.repartition(topic).is_some_and(|it| !it.is_fixed)
                && !is_resized(manifest, topic, &mut options.resized.clone())
        };
        let (open, given): (Vec<_>, Vec<_>) =
            Self::inputs(manifest, sub).partition(|it| is_open(it.1));
        let has_stores = manifest.has_stores(sub);
        let beside = given.iter().map(|it| self.topics[it.0]).max().filter(|_| has_stores);
        for &(index, topic) in &open {
            let peers = open.iter().filter(|it| it.0 == index || has_stores);
            let writers =
                peers.filter_map(|it| manifest.repartition(it.1)).flat_map(|it| &it.writers);
            let upstream =
                writers.filter(|&&it| it != sub).map(|&it| self.tasks(manifest, it)).max();
            let count = beside.or(upstream).filter(|&count| Some(count) == options.partitions);
            self.topics[index] = count.unwrap_or(topic.partitions);
        }
    }

    fn note_rescaled(&mut self, manifest: &Manifest, sub: usize) -> Result<()> {
        let (before, after) = (manifest.task_count(sub), self.tasks(manifest, sub));
        let has_moved = |(index, it): (usize, &Topic)| {
            self.topics[index] != it.partitions.min(before)
                && (it.role == Role::Repartition || manifest.has_stores(sub))
        };
        if !Self::inputs(manifest, sub).any(has_moved) {
            return Ok(());
        }
        for (index, topic) in Self::inputs(manifest, sub) {
            if self.topics[index] != after || topic.partitions < before || before == after {
                let message = format!(
                    "sub-topology {sub} cannot go from {before} to {after} tasks, since its inputs do not all do so"
                );
                return Err(refused(message).on_topic(&topic.name).advise(
                    "Give them all the new count; for a repartition with a fixed one, add --resize",
                ));
            }
        }
        for (count, topic) in self.topics.iter_mut().zip(&manifest.topics) {
            if topic.role == Role::Changelog && topic.sub_topology == sub {
                *count = after;
            }
        }
        self.rescaled.insert(sub, (before, after));
        Ok(())
    }
}

/// Whether `names` has this repartition topic, under the name that the topology gives it or its topic's. That name is
/// taken out.
fn is_resized(manifest: &Manifest, topic: &Topic, names: &mut BTreeSet<String>) -> bool {
    let short = manifest.short_name(topic);
    let known = [&topic.name, short, short.strip_suffix("-repartition").unwrap_or(short)];
    topic.role == Role::Repartition && known.map(|name| names.remove(name)).contains(&true)
}
