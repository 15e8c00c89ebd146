//! Gives each task of a rescaled sub-topology its *floors*: the times that its keys had reached in their old tasks,
//! wherever those are later than the time at which it starts. By them, a record that would have been late stays late,
//! and a row that had expired stays expired. Does no I/O.
//!
//! A task's *sources* are the old tasks whose keys it can take. Times and floors are *memos*, the named numbers in a
//! task's offsets' metadata.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::Timestamp;
use millbeck_processor::task::memo_names::{Kind, STREAM_TIME, short_name};
use millbeck_processor::task::{Floor, KeyShare, Remembered, highest, spare_bytes};

use super::Restore;
use super::census::Census;
use super::counts::refused;
use super::merge::{self, CHOOSE_A_MULTIPLE};
use super::routes::KEEP_THE_COUNT;
use crate::cluster::Result;
use crate::savepoint::manifest::{Manifest, Topic};

/// The room that floors must leave for the memos which a running task adds: some of its own, and for each internal
/// topic that it writes, the topic's id, its end, and the highest timestamp that its operator has seen.
const RESERVED_BYTES: usize = 300;
const RESERVED_BYTES_PER_TOPIC: usize = 70;

/// A task after the restore.
pub(super) struct NewTask<'a> {
    pub manifest: &'a Manifest,
    pub sub: usize,
    pub keys: KeyShare,
    /// How many tasks its sub-topology had.
    pub old_count: u32,
    /// The memos that it starts with, apart from its floors.
    pub memos: &'a Remembered,
}

/// One clock's times.
struct Times {
    /// The name of the memo in which the clock is committed.
    clock: String,
    /// The time at which the new task's clock is sure to start.
    start: Option<i64>,
    /// The time in each source.
    old: Vec<Option<i64>>,
}

impl NewTask<'_> {
    /// The memos of the task's floors. Fails if the task could not go by them.
    pub fn floors(&self, census: &Census, options: &Restore) -> Result<Remembered> {
        let sources = merge::sources(self.keys.partition, (self.old_count, self.keys.partitions));
        let old_memos =
            Vec::from_iter(sources.iter().map(|&old| self.manifest.memos_of(self.sub, old)));
        let mut floors = Vec::from_iter(old_memos.iter().flatten().filter_map(Floor::parse));
        // Those are from earlier rescales. They name their keys by hash, and so hold wherever the keys go.
        floors.retain(|floor| overlap(floor.keys, self.keys));
        for times in self.times(&sources, &old_memos, census) {
            floors.extend(times.floors(&sources, self.old_count, self.keys));
        }
        let mut memos = Vec::from_iter(floors.iter().map(Floor::memo));
        memos.sort();
        let memos = Vec::from_iter(BTreeMap::from_iter(memos));
        if !memos.is_empty() && sources.len() > 1 {
            self.check_keys(options)?;
        }
        self.check_room(&memos).map(|()| memos)
    }

    /// The times of the stream, of each operator, and of each store of windows or sessions.
    fn times(&self, sources: &[u32], old_memos: &[Remembered], census: &Census) -> Vec<Times> {
        let (manifest, sub, mut all) = (self.manifest, self.sub, Vec::new());
        let committed = |name: &str| Vec::from_iter(old_memos.iter().map(|it| highest(it, name)));
        if !manifest.wiring.as_ref().is_some_and(|it| it.timeless.contains(&sub)) {
            let seen = |sources: &[u32]| merge::highest_seen(manifest, sub, sources);
            let old = committed(STREAM_TIME).into_iter().zip(sources);
            all.push(Times {
                clock: STREAM_TIME.into(),
                start: highest(self.memos, STREAM_TIME).or(seen(sources)),
                old: old.map(|(time, &old)| time.or(seen(&[old]))).collect(),
            });
        }
        let names = BTreeSet::from_iter(old_memos.iter().flatten().map(|it| &*it.0));
        for name in names.into_iter().filter(|name| merge::is_operators_time(name, manifest, sub)) {
            let (start, old) = (highest(self.memos, name), committed(name));
            all.push(Times { clock: name.into(), start, old });
        }
        for (index, topic) in
            manifest.topics.iter().enumerate().filter(|it| it.1.sub_topology == sub)
        {
            let Some(store) = manifest.store_of(topic) else { continue };
            // A store's time is that of its latest row, unless a memo says that it was held back. So the new store's
            // depends on which rows it gets.
            let clock = short_name(Kind::StoreTime, store);
            let old = committed(&clock).into_iter().zip(sources).map(|(held, &old)| {
                Some(held.unwrap_or(i64::MAX).min(*census.latest_slots.get(&(index, old))?))
            });
            all.push(Times { start: None, old: old.collect(), clock });
        }
        all
    }

    /// Fails if an operator would take a key for another old task's. An operator goes by its store's keys, so it does if
    /// only the user's function tells their tasks.
    fn check_keys(&self, options: &Restore) -> Result<()> {
        let declared = &self.manifest.wiring()?.record_keys;
        let has_function = |store| options.record_keys.get(store).is_some_and(Option::is_some);
        let mut stores = self.manifest.topology.stores().filter(|it| it.1 == self.sub);
        let Some((store, ..)) = stores.find(|it| declared.contains_key(it.0) && has_function(it.0))
        else {
            return Ok(());
        };
        Err(refused(format!(
            "the old tasks are at different times, and the keys of the store {store:?} do not tell by themselves \
             which task they were in"
        ))
        .advise("If they are the records' keys, leave `Restore::record_key` out")
        .advise(CHOOSE_A_MULTIPLE)
        .advise(KEEP_THE_COUNT))
    }

    fn check_room(&self, floors: &Remembered) -> Result<()> {
        let is_written = |topic: &&Topic| self.manifest.is_written_by(topic, self.sub);
        let topics = self.manifest.topics.iter().filter(is_written).count();
        let reserved = RESERVED_BYTES + RESERVED_BYTES_PER_TOPIC * topics;
        if floors.is_empty() || spare_bytes(self.memos.iter().chain(floors)) >= reserved {
            return Ok(());
        }
        let stores = self.manifest.topology.stores().filter(|it| it.1 == self.sub);
        Err(refused(format!(
            "a task would take keys from too many old ones to remember their times for the stores {:?}",
            Vec::from_iter(stores.map(|it| it.0))
        ))
        .advise("Choose a partition count that has a larger divisor in common with the old one, or is a multiple of it")
        .advise(KEEP_THE_COUNT))
    }
}

impl Times {
    /// One floor for all the task's `keys` if every source is ahead of the start, and one for each source beyond that.
    fn floors(&self, sources: &[u32], old_count: u32, keys: KeyShare) -> Vec<Floor> {
        let start = self.start.max(Some(i64::MIN));
        let floor = |keys, time| Floor::new(&self.clock, keys, Timestamp::from_millis(time));
        let common = self.old.iter().copied().min().flatten().filter(|&it| Some(it) > start);
        let own = sources.iter().zip(&self.old).filter(|it| *it.1 > start.max(common));
        let own = own.filter_map(|(&partition, &time)| {
            Some(floor(KeyShare { partition, partitions: old_count, ..keys }, time?))
        });
        common.map(|time| floor(keys, time)).into_iter().chain(own).collect()
    }
}

/// Whether any key can be among both.
fn overlap(one: KeyShare, other: KeyShare) -> bool {
    let divisor = merge::common_divisor(one.partitions, other.partitions);
    one.partitioner == other.partitioner && one.partition % divisor == other.partition % divisor
}

#[cfg(test)]
mod tests {
    use millbeck_core::partitioner::Partitioner;
    use millbeck_processor::task::Position;
    use serde_json::json;

    use super::*;
    use crate::cluster::offsets;

    /// The first task's floors, if each old task is a second ahead of the one before it.
    fn floors_of(
        (old_count, partitions): (u32, u32),
        timeless: &[usize],
    ) -> Result<Vec<(u32, i64)>> {
        let committed = (0..old_count).map(|old| {
            let partition_time = Some(Timestamp::from_millis(1000 * i64::from(old)));
            offsets::encode(Position { partition_time, ..Position::default() }, &Vec::new())
        });
        let manifest = json!({
            "version": 1, "application_id": "a", "created": 0, "parts": [],
            "topology": [{ "sources": ["in"], "stores": { "totals": "key-value" } }],
            "wiring": {
                "repartitions": {}, "record_keys": {}, "partitioners": {}, "loops": [], "timeless": timeless,
            },
            "topics": [{
                "name": "in", "role": "input", "id": "0", "sub_topology": 0, "partitions": old_count,
                "replicas": 1, "settings": {}, "offsets": Vec::from_iter(committed),
            }],
        });
        let manifest = &serde_json::from_str(&manifest.to_string()).unwrap();
        let keys = KeyShare { partitioner: Partitioner::Murmur2, partition: 0, partitions };
        let task = NewTask { manifest, sub: 0, keys, old_count, memos: &Vec::new() };
        let census = Census { records: Vec::new(), latest_slots: BTreeMap::new() };
        let floors = task.floors(&census, &Restore::new())?;
        Ok(floors.iter().map(|it| (Floor::parse(it).unwrap().keys.partition, it.1)).collect())
    }

    #[test]
    fn only_faster_sources_leave_floors_and_too_many_are_refused() {
        assert_eq!(floors_of((6, 8), &[]).unwrap(), [(2, 2000), (4, 4000)]);
        assert_eq!(floors_of((6, 12), &[]).unwrap(), []);
        let refusal = floors_of((200, 201), &[]).unwrap_err().to_string();
        assert!(
            refusal.contains("[\"totals\"]") && refusal.contains("larger divisor"),
            "{refusal}"
        );
        assert_eq!(floors_of((200, 201), &[0]).unwrap(), []);
    }
}
