//! Makes the offsets that a restore commits. Does no I/O.
//!
//! An offset's metadata has its task's *memos*, which are named numbers. Those about time are kept. Those that
//! describe the old internal topics are made anew, since the restored topics have other ids and offsets. That keeps
//! the checks for lost topics working from the first start on.

use std::collections::BTreeMap;
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TaskId, Timestamp, TopicPartition};
use millbeck_processor::task::memo_names::{CARRIED, Scope};
use millbeck_processor::task::{KeyShare, Position, RESET_MEMO, Remembered, with_more_memos};

use super::census::Census;
use super::counts::Counts;
use super::floors::NewTask;
use super::routes::Routes;
use super::{Restore, merge};
use crate::cluster::{CommittedOffset, Result, offsets};
use crate::group::losses::changelogs;
use crate::group::losses::topics::{self, ID_MEMO};
use crate::savepoint::manifest::{Manifest, Role};
use crate::tasks::database::memos_after_restore;
use crate::tasks::moved_stores::moves_memo;
use crate::tasks::rescaled::Rescaled;

/// The position and the memos for each partition that is read, by its topic's index in the manifest and its number.
/// The memos still name the topics as they were.
pub(super) struct Commits(BTreeMap<(usize, u32), (Position, Remembered)>);

/// The topics after a restore. Each list is in the order of the manifest's topics.
pub(super) struct NewTopics<'a> {
    pub names: &'a [String],
    pub ids: &'a [u128],
    /// Each partition's end offset.
    pub ends: &'a [Vec<i64>],
}

impl Commits {
    /// `is_clone` says that the savepoint is restored under another application id than its own.
    pub fn new(
        manifest: &Manifest,
        (counts, routes, census): (&Counts, &Routes, &Census),
        options: &Restore,
        is_clone: bool,
    ) -> Result<Self> {
        let records = &census.records;
        let mut commits = BTreeMap::new();
        for (index, topic) in manifest.topics.iter().enumerate().filter(|it| it.1.is_read()) {
            let sub = topic.sub_topology;
            let rescaled = counts.rescaled.get(&sub).copied();
            let of_sink = memos_after_restore(topic.id, &topic.offsets, is_clone);
            let rescaled = rescaled.filter(|_| of_sink.is_none());
            if let Some(counts) = rescaled.filter(|_| records[index].iter().any(|&count| count > 0))
            {
                merge::check_under_way(manifest, topic, counts)?;
            }
            let used = topic.offsets.iter().rposition(Option::is_some);
            for partition in 0..counts.of_topic(index) {
                let saved = topic.offset(partition);
                // `auto.offset.reset=latest` must not skip what has been written to a new partition.
                let is_new = partition >= topic.partitions
                    || options.partitions.and(used).is_some_and(|last| partition as usize > last);
                if saved.is_none() && !is_new && rescaled.is_none() && topic.role == Role::Input {
                    continue;
                }
                let mut position = saved.map(offsets::decode).unwrap_or_default();
                let mut memos =
                    of_sink.clone().or_else(|| saved.map(offsets::memos)).unwrap_or_default();
                if topic.role == Role::Repartition {
                    (position.offset, position.leader_epoch) = (0, None);
                }
                if let Some(counts) = rescaled {
                    let sources = merge::sources(partition, counts);
                    position.partition_time = merge::partition_time(topic, &sources);
                    memos = merge::memos(manifest, sub, &sources, options)?;
                    let (partitioner, (old_count, partitions)) =
                        (routes.partitioners[&sub], counts);
                    memos.push(Rescaled(partitioner).memo());
                    let keys = KeyShare { partitioner, partition, partitions };
                    let task = NewTask { manifest, sub, keys, old_count, memos: &memos };
                    memos.extend(task.floors(census, options)?);
                }
                memos.retain(|(name, _)| Scope::of(name) > Scope::Run);
                commits.insert((index, partition), (position, memos));
            }
        }
        // Names and ids take the same room whatever they are, so this finds now what would not fit later.
        let (commits, names) =
            (Self(commits), Vec::from_iter(manifest.topics.iter().map(|it| it.name.clone())));
        let topics = NewTopics { names: &names, ids: &vec![0; names.len()], ends: records };
        commits.encode(manifest, &topics, Timestamp::EPOCH)?;
        Ok(commits)
    }

    pub fn position(&self, topic: usize, partition: u32) -> Option<Position> {
        self.0.get(&(topic, partition)).map(|it| it.0)
    }

    /// The offsets to commit. They tell of a reset at the time `now`, by which the instances know that their stores
    /// without a changelog are out of date.
    pub fn encode(
        &self,
        manifest: &Manifest,
        new: &NewTopics<'_>,
        now: Timestamp,
    ) -> Result<Vec<(TopicPartition, CommittedOffset)>> {
        let internal = || manifest.topics.iter().enumerate().filter(|it| it.1.has_records());
        let label = |index: usize| (topics::memo_name(&new.names[index]), new.ids[index] as i64);
        // For each memo that names a topic: its new name, and its new number unless that stays.
        let mut renamed = BTreeMap::<Arc<str>, (Arc<str>, Option<i64>)>::new();
        for (index, topic) in internal() {
            let (name, id) = label(index);
            renamed.insert(topics::memo_name(&topic.name), (name, Some(id)));
            renamed.insert(moves_memo(&topic.name), (moves_memo(&new.names[index]), None));
        }
        let rename = |(name, number): &(Arc<str>, i64)| {
            let (prefix, own) =
                name.split_at(if name.starts_with(CARRIED) { CARRIED.len() } else { 0 });
            match renamed.get(own) {
                Some((name, new)) => {
                    Some((format!("{prefix}{name}").into(), new.unwrap_or(*number)))
                }
                None => (!own.starts_with(ID_MEMO)).then(|| (name.clone(), *number)),
            }
        };
        let mut encoded = Vec::new();
        for (&(index, partition), (position, saved)) in &self.0 {
            let sub = manifest.topics[index].sub_topology;
            let mut memos = vec![(RESET_MEMO.into(), now.as_millis())];
            memos.extend(saved.iter().filter_map(rename));
            let mut ends = Remembered::new();
            for (index, topic) in internal().filter(|it| manifest.is_written_by(it.1, sub)) {
                memos.extend(Some(label(index)).filter(|label| !memos.contains(label)));
                let end = new.ends[index].get(partition as usize).filter(|&&end| end > 0);
                let end = end.filter(|_| topic.role == Role::Changelog);
                ends.extend(end.map(|&end| (changelogs::memo_name(new.ids[index]).into(), end)));
            }
            let (needed, memos) = (memos.len(), with_more_memos(&memos, ends));
            if memos.len() < needed {
                return Err(Error::new(
                    ErrorKind::Topology,
                    "a task's memos would not fit in its offsets",
                )
                .in_task(TaskId::new(sub as u32, partition))
                .advise("Shorten the names of its memos, and create another savepoint"));
            }
            encoded.push((
                TopicPartition::new(&*new.names[index], partition),
                offsets::encode(*position, &memos),
            ));
        }
        Ok(encoded)
    }
}
