//! What a savepoint holds, summed up for users.

use millbeck_core::{Error, Timestamp};
use serde::Serialize;

use super::manifest::{Manifest, Role};
use super::parts::LoadedPart;
use super::{Progress, Savepoint};
use crate::cluster::offsets;

/// What [`Savepoint::inspect`] has found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Contents {
    /// The partitions of the user's topics that have committed offsets.
    pub inputs: Vec<SavedInput>,
    /// The changelogs and the repartition topics.
    pub topics: Vec<SavedTopic>,
    /// The stores whose rows the savepoint does not have.
    pub unsaved: Vec<UnsavedStore>,
}

/// How far an input partition had been processed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SavedInput {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The first offset that had not been processed.
    pub offset: i64,
    /// The highest timestamp that had been.
    pub time: Option<Timestamp>,
}

/// An internal topic in a savepoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SavedTopic {
    /// The name that the topic had.
    pub topic: String,
    /// The store whose changelog it is. `None` for a repartition topic.
    pub store: Option<String>,
    /// Its partition count.
    pub partitions: u32,
    /// The changelog's records, which can be several for a key, or the repartition records under way.
    pub records: u64,
}

/// A store that has no changelog, and so is not in a savepoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct UnsavedStore {
    /// The store's name.
    pub store: String,
    /// The input from which it is filled again after a restore. With `None`, it starts empty.
    pub filled_from: Option<String>,
}

impl Manifest {
    pub(super) fn unsaved(&self) -> Vec<UnsavedStore> {
        let describe = |(store, _, topic): (&String, _, Option<&str>)| UnsavedStore {
            store: store.clone(),
            filled_from: topic.map(str::to_owned),
        };
        self.topology.unlogged_stores().map(describe).collect()
    }
}

impl Savepoint {
    /// Reads the whole savepoint, checks every file, and tells what it holds. `progress` counts files.
    ///
    /// # Errors
    /// If a file is missing, damaged or unreadable.
    pub async fn inspect(&self, progress: Progress<'_>) -> Result<Contents, Error> {
        let manifest = &*self.manifest;
        let mut counts = vec![0; manifest.topics.len()];
        for number in 0..manifest.parts.len() {
            for record in LoadedPart::load(self, number).await?.records() {
                counts[record?.0.topic] += 1;
            }
            progress(number + 1, manifest.parts.len());
        }
        let (mut inputs, mut topics) = (Vec::new(), Vec::new());
        for (topic, records) in manifest.topics.iter().zip(counts) {
            let (name, partitions) = (&topic.name, topic.partitions);
            if topic.has_records() {
                let store = manifest.store_of(topic).map(str::to_owned);
                topics.push(SavedTopic { topic: name.clone(), store, partitions, records });
            }
            for partition in (0..partitions).filter(|_| topic.role == Role::Input) {
                inputs.extend(topic.offset(partition).map(|committed| SavedInput {
                    topic: name.clone(),
                    partition,
                    offset: committed.offset,
                    time: offsets::decode(committed).partition_time,
                }));
            }
        }
        Ok(Contents { inputs, topics, unsaved: manifest.unsaved() })
    }
}
