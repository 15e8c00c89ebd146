//! A savepoint's manifest: the committed offsets, and descriptions of the topics and of the *parts*, the files
//! with the records. It is two lines of JSON, of which the second has the checksum of the first.

use std::collections::BTreeSet;

use anyhow::{Context as _, bail, ensure};
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind, OtherFormat, Timestamp, TopicPartition, read_versioned};
use millbeck_processor::task::Remembered;
use serde::{Deserialize, Serialize};

use super::storage::Location;
use crate::cluster::{CommittedOffset, Result, TopicConfig, offsets};
use crate::config::Config;
use crate::group::TopologySignature;
use crate::group::wiring::{Repartition, Wiring};

pub(super) const FORMAT_VERSION: u32 = 1;
const NAME: &str = "manifest.jsonl";
/// Room for the offsets of some 50,000 partitions, if each has all the metadata that a broker allows.
const MAX_BYTES: u64 = 256 << 20;
/// The most partitions that all topics can have together. Planning takes memory and time for each.
pub(super) const MAX_PARTITIONS: u32 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: u32,
    pub application_id: String,
    pub created: Timestamp,
    pub topology: TopologySignature,
    pub wiring: Option<Wiring>,
    /// A record in a part names its topic by an index into this.
    pub topics: Vec<Topic>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    /// A topic of the user's that the application reads. Only its offsets are saved.
    Input,
    /// Its offsets are saved, and the records from those on.
    Repartition,
    /// All its records are saved.
    Changelog,
    /// The topic through which the instances coordinate. Only its settings are saved.
    Control,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Topic {
    /// The full name that it had.
    pub name: String,
    pub role: Role,
    /// Its topic id, or 0 if that is unknown.
    #[serde(with = "hex_id")]
    pub id: u128,
    /// The sub-topology that reads the topic or has its store.
    pub sub_topology: usize,
    pub partitions: u32,
    pub replicas: u32,
    /// Those of an internal topic's settings that are not the broker's defaults.
    pub settings: TopicConfig,
    /// For a topic that is read, each partition's committed offset.
    pub offsets: Vec<Option<CommittedOffset>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Part {
    /// The file's size.
    pub bytes: u64,
    /// Its size once it is decompressed.
    pub plain_bytes: u32,
    /// The checksum of the file.
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
struct Checksum {
    crc32: u32,
}

impl Topic {
    pub fn is_read(&self) -> bool {
        matches!(self.role, Role::Input | Role::Repartition)
    }

    pub fn has_records(&self) -> bool {
        matches!(self.role, Role::Repartition | Role::Changelog)
    }

    pub fn each_partition(&self) -> impl Iterator<Item = TopicPartition> {
        (0..self.partitions).map(|partition| TopicPartition::new(&*self.name, partition))
    }

    pub fn offset(&self, partition: u32) -> Option<&CommittedOffset> {
        self.offsets.get(partition as usize)?.as_ref()
    }
}

impl Manifest {
    /// An internal topic's name without the application's id and the dash after it.
    pub fn short_name<'a>(&self, topic: &'a Topic) -> &'a str {
        topic.name.get(self.application_id.len() + 1..).unwrap_or_default()
    }

    /// The name that the topic has for the application `id`.
    pub fn name_for(&self, id: &str, topic: &Topic) -> String {
        match topic.role {
            Role::Input => topic.name.clone(),
            _ => format!("{id}-{}", self.short_name(topic)),
        }
    }

    /// The name of the store whose changelog this is.
    pub fn store_of<'a>(&self, topic: &'a Topic) -> Option<&'a str> {
        self.short_name(topic).strip_suffix("-changelog").filter(|_| topic.role == Role::Changelog)
    }

    pub fn inputs_of(&self, sub_topology: usize) -> impl Iterator<Item = &Topic> {
        self.topics.iter().filter(move |it| it.is_read() && it.sub_topology == sub_topology)
    }

    /// What is known of a repartition topic. `None` for any other.
    pub fn repartition(&self, topic: &Topic) -> Option<&Repartition> {
        let name = Some(self.short_name(topic)).filter(|_| topic.role == Role::Repartition)?;
        self.wiring.as_ref()?.repartitions.get(name)
    }

    /// Whether `topic` is an internal topic that the tasks of this sub-topology write.
    pub fn is_written_by(&self, topic: &Topic, sub_topology: usize) -> bool {
        match self.repartition(topic) {
            Some(repartition) => repartition.writers.contains(&sub_topology),
            None => topic.role == Role::Changelog && topic.sub_topology == sub_topology,
        }
    }

    /// The partitioner of a sub-topology's inputs, unless they have a custom one or different ones. For a topic of
    /// the user's, the setting in `config` overrides the application's.
    pub fn partitioner(&self, sub_topology: usize, config: &Config) -> Option<Partitioner> {
        let wiring = self.wiring.as_ref()?;
        let names = BTreeSet::from_iter(self.inputs_of(sub_topology).map(|topic| {
            let set =
                config.task.partitioners.0.get(&topic.name).map(|it| it.map(Partitioner::name));
            let set = set.or(wiring.partitioners.get(&topic.name).map(Option::as_deref));
            match self.repartition(topic) {
                Some(repartition) => repartition.partitioner.as_deref(),
                None => set.unwrap_or(Some(Partitioner::default().name())),
            }
        }));
        Partitioner::ALL.into_iter().find(|it| names == [Some(it.name())].into())
    }

    /// The named numbers that a task has committed in its offsets' metadata. Each input has a copy of them.
    pub fn memos_of(&self, sub_topology: usize, partition: u32) -> Remembered {
        let committed = self.inputs_of(sub_topology).filter_map(|it| it.offset(partition));
        committed.flat_map(offsets::memos).collect()
    }

    pub async fn write(&self, location: &Location) -> Result<()> {
        let failed =
            |cause| Error::new(ErrorKind::Storage, "cannot encode a manifest").caused_by(cause);
        let body = serde_json::to_string(self).map_err(failed)?;
        let checksum = Checksum { crc32: crc32fast::hash(body.as_bytes()) };
        let text = format!("{body}\n{}\n", serde_json::to_string(&checksum).map_err(failed)?);
        if text.len() as u64 > MAX_BYTES {
            let message =
                format!("a manifest of {} bytes is too large to be read again", text.len());
            return Err(Error::new(ErrorKind::Storage, message));
        }
        location.put(NAME, text.into_bytes()).await
    }

    pub async fn read(location: &Location) -> Result<Self> {
        let Some(bytes) = location.get(NAME, MAX_BYTES).await? else {
            let message = format!("there is no finished savepoint at {location}: it has no {NAME}");
            return Err(Error::new(ErrorKind::Storage, message).advise(
                "Give the folder of one savepoint, as `millbeck savepoint list` shows it",
            ));
        };
        Self::parse(&bytes).map_err(|cause| match cause.downcast::<OtherFormat>() {
            Ok(other) => {
                Error::new(ErrorKind::Storage, format!("cannot read the savepoint at {location}"))
                    .caused_by(other)
                    .advise("Use the newer Millbeck that wrote it")
            }
            Err(cause) => damaged(location, NAME, cause),
        })
    }

    /// The checksum leaves out what an editor or a transfer as text may change: a byte order mark, and line ends.
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = str::from_utf8(bytes).context("it is not UTF-8")?;
        let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim_ascii);
        let [body, checksum] = Vec::from_iter(lines.filter(|it| !it.is_empty()).take(3))[..] else {
            bail!("it should have two lines, as when it was written");
        };
        let checksum: Checksum = serde_json::from_str(checksum)?;
        ensure!(crc32fast::hash(body.as_bytes()) == checksum.crc32, "its checksum is wrong");
        let manifest: Self = read_versioned(body.as_bytes(), FORMAT_VERSION)?;
        let (prefix, mut partitions) = (format!("{}-", manifest.application_id), 0_u32);
        for topic in &manifest.topics {
            partitions = partitions.saturating_add(topic.partitions);
            let offsets = if topic.is_read() { topic.partitions as usize } else { 0 };
            let is_named_well = topic.role == Role::Input || topic.name.starts_with(&prefix);
            let is_sized_well = topic.partitions > 0 && partitions <= MAX_PARTITIONS;
            let fits = is_named_well && is_sized_well && topic.offsets.len() == offsets;
            ensure!(fits, "it describes the topic {:?} wrongly", topic.name);
        }
        Ok(manifest)
    }
}

/// The error for a file of a savepoint that is not as it was written.
pub(super) fn damaged(location: &Location, file: &str, cause: anyhow::Error) -> Error {
    Error::new(ErrorKind::Storage, format!("the savepoint at {location} is damaged in {file}"))
        .caused_by(cause)
        .advise("Use another copy of it, or another savepoint")
}

/// A topic id as 32 hex digits, since most readers of JSON would round so large a number.
mod hex_id {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(id: &u128, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&format!("{id:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(D::Error::custom)
    }
}
