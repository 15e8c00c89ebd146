//! Decides the partition of each record that a restore writes. Does no I/O.
//!
//! In a sub-topology that is *rescaled*, which gets another number of tasks, a record goes where the partitioner now
//! puts its *record key*: the key of the input records that use its row. That key must also explain the partition that
//! the record was in. If it does not, the key or the partitioner is not what it was taken for, and the restore is
//! refused.

use std::collections::BTreeMap;

use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, RawRecord, TopicPartition, catch_panic};

use super::Restore;
use super::counts::{Counts, refused};
use super::options::RecordKey;
use crate::cluster::Result;
use crate::config::Config;
use crate::group::wiring::Margins;
use crate::savepoint::manifest::{Manifest, Role, Topic};
use crate::savepoint::parts::Origin;

enum Route {
    Stay,
    ByKey(ByKey),
    /// The topic can be rescaled only if it has no records.
    Refused(Error),
}

struct ByKey {
    topic: String,
    /// The store or the topic, in words.
    what: String,
    margins: Margins,
    /// How many bytes a store of windows or sessions adds to each key, or else 0.
    slot_bytes: usize,
    record_key: Option<RecordKey>,
    partitioner: Partitioner,
    /// The partition counts before and after.
    counts: (u32, u32),
}

pub(super) struct Routes {
    /// By the topic's index in the manifest.
    routes: Vec<Route>,
    /// The partitioner of each sub-topology that is rescaled.
    pub partitioners: BTreeMap<usize, Partitioner>,
}

impl Routes {
    pub fn new(
        manifest: &Manifest,
        counts: &Counts,
        options: &Restore,
        config: &Config,
    ) -> Result<Self> {
        let is_saved = |name: &&String| manifest.topology.logged_stores().any(|it| it.0 == *name);
        if let Some(name) = options.record_keys.keys().find(|name| !is_saved(name)) {
            return Err(refused(format!("the savepoint has no store {name:?}")));
        }
        let mut filled =
            manifest.topology.unlogged_stores().filter_map(|it| Some((it.0, it.1, it.2?)));
        if let Some((store, _, topic)) = filled.find(|it| counts.rescaled.contains_key(&it.1)) {
            let message = format!(
                "the store {store:?} is filled from its input, whose old records cannot move"
            );
            return Err(refused(message).on_topic(topic).advise(KEEP_THE_COUNT));
        }
        let mut partitioners = BTreeMap::new();
        for &sub in counts.rescaled.keys() {
            let Some(partitioner) = manifest.partitioner(sub, config) else {
                let inputs = Vec::from_iter(manifest.inputs_of(sub).map(|it| &it.name));
                let message = format!("{inputs:?} have a custom partitioner, or different ones");
                return Err(refused(message).advise(KEEP_THE_COUNT));
            };
            partitioners.insert(sub, partitioner);
        }
        let mut routes = Vec::new();
        for topic in &manifest.topics {
            let sub = topic.sub_topology;
            let rescaled = counts.rescaled.get(&sub).filter(|_| topic.has_records());
            routes.push(match rescaled {
                None => Route::Stay,
                Some(&counts) => ByKey::new(manifest, topic, options, partitioners[&sub], counts)
                    .map_or_else(Route::Refused, Route::ByKey),
            });
        }
        Ok(Self { routes, partitioners })
    }

    pub fn partition(&self, origin: Origin, record: &RawRecord<'_>) -> Result<u32> {
        match &self.routes[origin.topic] {
            Route::Stay => Ok(origin.partition),
            Route::ByKey(route) => route.partition(origin, record),
            Route::Refused(error) => Err(error.clone()),
        }
    }

    /// The start of a window or the end of a session, by which the row expires. `None` for any other record, and unless
    /// its store is rescaled.
    pub fn slot_time(&self, origin: Origin, record: &RawRecord<'_>) -> Option<i64> {
        let Route::ByKey(route) = &self.routes[origin.topic] else { return None };
        let key = record.key?;
        let slot = &key[key.len().checked_sub(route.slot_bytes)?..];
        Some(i64::from_be_bytes(*slot.first_chunk()?))
    }
}

pub(super) const KEEP_THE_COUNT: &str = "To keep the old count for it, put `repartition(Repartition::named(..).partitions(OLD))` before the store";

impl ByKey {
    fn new(
        manifest: &Manifest,
        topic: &Topic,
        options: &Restore,
        partitioner: Partitioner,
        counts: (u32, u32),
    ) -> Result<Self> {
        let (what, slot_bytes, (margins, record_key)) = match manifest.repartition(topic) {
            Some(repartition) => ("a repartition topic".into(), 0, (repartition.key, None)),
            None => {
                let store = manifest.store_of(topic).filter(|_| topic.role == Role::Changelog);
                let store = store.unwrap_or_default();
                let slot_bytes = slot_bytes(manifest, store)?;
                let key = key_of_store(manifest, store, slot_bytes, options)?;
                (format!("the store {store:?}"), slot_bytes, key)
            }
        };
        let topic = topic.name.clone();
        Ok(Self { topic, what, margins, slot_bytes, record_key, partitioner, counts })
    }

    fn partition(&self, origin: Origin, record: &RawRecord<'_>) -> Result<u32> {
        let ((before, after), (head, tail)) = (self.counts, self.margins);
        // Any task can take a record that has no key.
        let Some(key) = record.key else { return Ok(origin.partition % after) };
        let refuse = |problem: &str| {
            refused(format!("a key of {} {problem}", self.what))
                .on_partition(&TopicPartition::new(&*self.topic, origin.partition))
                .at_offset(origin.offset)
        };
        let key =
            key.get(head..key.len().saturating_sub(tail)).ok_or_else(|| refuse("is too short"))?;
        let hash = match &self.record_key {
            None => self.partitioner.hash(key),
            Some(record_key) => catch_panic(|| Ok(self.partitioner.hash(&record_key(key)?)))
                .map_err(|cause| refuse("has no record key").caused_by(cause))?,
        };
        if hash % before != origin.partition {
            let problem = format!(
                "is not where {} puts it among {before} partitions",
                self.partitioner.name()
            );
            return Err(refuse(&problem).advise(
                "If the input has another partitioner, set `partitioners`. If the store's keys are not the \
                 records' keys, give `Restore::record_key`",
            ));
        }
        Ok(hash % after)
    }
}

/// What `docs/formats.md` says that a store adds to each key in its changelog. Fails for a store that cannot move.
fn slot_bytes(manifest: &Manifest, store: &str) -> Result<usize> {
    let kind = manifest.topology.logged_stores().find(|it| it.0 == store).map(|it| it.2.as_str());
    match kind.unwrap_or_default() {
        "key-value" | "timers" => Ok(0),
        "window" | "window duplicates" => Ok(size_of::<i64>() + size_of::<u32>()),
        "session" => Ok(2 * size_of::<i64>()),
        other => {
            let message =
                format!("the store {store:?} is {other}, and such a store's rows cannot be moved");
            Err(refused(message).advise(KEEP_THE_COUNT))
        }
    }
}

/// Which bytes of a store's changelog keys give the record key, and through which function of the user's. Each key ends
/// with `times` bytes that the store has added.
fn key_of_store(
    manifest: &Manifest,
    store: &str,
    times: usize,
    options: &Restore,
) -> Result<(Margins, Option<RecordKey>)> {
    match (options.record_keys.get(store), manifest.wiring()?.record_keys.get(store)) {
        (Some(Some(record_key)), _) => Ok(((0, times), Some(record_key.clone()))),
        (_, Some(&(head, tail))) => Ok(((head, tail.saturating_add(times)), None)),
        (Some(None), None) => Ok(((0, times), None)),
        (None, None) => Err(refused(format!("nothing tells which task the rows of the store {store:?} go to"))
            .advise(format!(
                "If its keys are the records' keys, give --keyed-by-record {store}. Otherwise restore through the \
                 library, with `Restore::record_key`"
            ))),
    }
}
