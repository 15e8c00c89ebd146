//! A store as the topology declares it, and the checks of what a topic puts into it.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use millbeck_core::serdes::Pending;
use millbeck_core::{
    Codec, Error, ErrorKind, Headers, RawRecord, Timestamp, TopicPartition, catch_panic,
};
use millbeck_stores::{Home, Layout, Shape};

use super::Id;
use super::topics::changelog_topic;
use crate::policy::{ErrorPolicy, Reaction};

/// What a store is restored from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Nothing.
    None,
    /// A changelog, with these topic settings of its own.
    Changelog(BTreeMap<String, String>),
    /// The partition of this topic that its task reads.
    Source(String),
    /// All of this topic.
    Global(String),
}

/// A store's serdes, for code that does not know its types.
pub(crate) trait UntypedSerdes: Send + Sync {
    fn check_key(&self, key: &[u8]) -> Result<()>;
    fn check_value(&self, value: &[u8]) -> Result<()>;
    /// Whether decoding this key and encoding it again gives different bytes.
    fn rewrites_key(&self, key: &[u8]) -> Result<bool>;
    fn partition_key<'a>(&self, key: &'a [u8]) -> &'a [u8];
    /// Whether the keys' serde, and whether the values', is a `Migrations`.
    fn have_versions(&self) -> (bool, bool);
    /// Encodes a key whose type is erased. `None` if the key is null, is of another type, or does not
    /// encode.
    fn encode_any_key(&self, key: &dyn Any) -> Option<Vec<u8>>;
}

impl<K: Send + 'static, V: Send + 'static> UntypedSerdes for Codec<K, V> {
    fn check_key(&self, key: &[u8]) -> Result<()> {
        self.key.deserialize(key).map(drop)
    }

    fn check_value(&self, value: &[u8]) -> Result<()> {
        self.value.deserialize(value).map(drop)
    }

    fn rewrites_key(&self, key: &[u8]) -> Result<bool> {
        let (item, mut again) = (self.key.deserialize(key)?, Vec::with_capacity(key.len()));
        Ok(self.key.serialize(&item, &mut again).is_ok() && again != key)
    }

    fn partition_key<'a>(&self, key: &'a [u8]) -> &'a [u8] {
        self.key.partition_key(key)
    }

    fn have_versions(&self) -> (bool, bool) {
        (self.key.has_versions(), self.value.has_versions())
    }

    fn encode_any_key(&self, key: &dyn Any) -> Option<Vec<u8>> {
        Some(self.encode_key(key.downcast_ref()?, &mut Vec::new()).ok()??.to_vec())
    }
}

/// A store's index among a task's own stores, or among the global ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StorePlace {
    Own(usize),
    Global(usize),
}

/// Describes a window store's windows if they are not simply aligned to the epoch.
#[derive(Clone)]
pub struct WindowGrid {
    /// Gives the end of the window that has this start.
    pub end_of: Arc<dyn Fn(Timestamp) -> Timestamp + Send + Sync>,
    /// Tells this grid from others in a topology's snapshot.
    pub label: String,
}

/// A store as the topology declares it.
#[derive(Clone)]
pub struct StorePlan {
    /// The store's name.
    pub name: Arc<str>,
    /// The store's kind, and how its rows are laid out as bytes.
    pub layout: Layout,
    /// What the store is restored from.
    pub backing: Backing,
    /// Whether the topics that feed the store must have equal partition counts.
    pub copartitioned: bool,
    /// Whether the store is a global or read-only one, into which a topic's records are copied unchanged.
    /// No source of the user's filters those records first.
    pub read_only: bool,
    /// Whether the store's keys are known to be those of the records that reach it, as in the DSL.
    pub has_record_keys: bool,
    /// How many bytes come before the record's key in each of the store's keys, if they are known to end with it.
    pub(crate) record_key_start: Option<usize>,
    /// Whether the task always commits the store's time: see `StoreBuilder::committing_time`.
    pub(crate) commits_time: bool,
    pub(crate) grid: Option<WindowGrid>,
    /// Whether more than one topic can feed the store.
    pub(crate) has_several_inputs: bool,
    pub(crate) id: Id,
    /// The type of the store's handle, and that type's name for error messages.
    pub(crate) kind: (TypeId, &'static str),
    /// Where the rows are kept: in memory, in the task's file, or in a user's backend.
    pub(crate) home: Home,
    /// Whether the store asks for a record cache.
    pub(crate) cached: bool,
    /// Whether the record cache is off under at-least-once.
    pub(crate) caches_only_exactly_once: bool,
    /// Whether, under at-least-once, the changelog is written after those of the task's other stores.
    pub(crate) logged_last: bool,
    pub(crate) log_headers: Headers,
    /// Whether a serde writes nothing but null, so that every put would fail or delete.
    pub(crate) always_null: bool,
    /// The store's `Codec<K, V>`, for code that knows the types. `serdes` is the same value, for code that
    /// does not.
    pub(crate) codec: Arc<dyn Any + Send + Sync>,
    pub(crate) serdes: Arc<dyn UntypedSerdes>,
}

impl StorePlan {
    /// The changelog's name, if there is one.
    pub fn changelog_topic(&self, application_id: &str) -> Option<String> {
        let logged = matches!(self.backing, Backing::Changelog(_));
        logged.then(|| changelog_topic(application_id, &self.name))
    }

    /// The user's topic that fills the store, if one does.
    pub fn followed_topic(&self) -> Option<&str> {
        match &self.backing {
            Backing::Source(topic) | Backing::Global(topic) => Some(topic),
            Backing::None | Backing::Changelog(_) => None,
        }
    }

    /// How many bytes of each key come before and after the part that decides the key's task. `None` if only the
    /// user's code knows that part.
    pub fn record_key_margins(&self) -> Option<(usize, usize)> {
        Some((self.record_key_start?, unhashed_tail(|key| self.serdes.partition_key(key))))
    }

    /// The part of a key that decides its task. `None` if only the user's code knows that part.
    pub(crate) fn placed_part<'a>(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        self.serdes.partition_key(key).get(self.record_key_start?..)
    }

    /// The store's serdes, if these are its types.
    pub fn codec<K: 'static, V: 'static>(&self) -> Option<&Codec<K, V>> {
        self.codec.downcast_ref()
    }

    /// Fails unless a value of the store's changelog, or of the topic that fills the store, decodes.
    pub(crate) fn check_value(&self, value: &[u8]) -> Result<()> {
        if self.layout.timestamped {
            return self.serdes.check_value(&[&0_i64.to_be_bytes(), value].concat());
        }
        self.serdes.check_value(value)
    }

    /// Whether to copy a record into the store, from the topic that fills it. A record that does not decode
    /// goes to the error policy. It stays in its topic, so no dead letter is sent.
    ///
    /// # Errors
    /// If the record does not decode and the policy does not skip it, if a serde is not ready yet, or if
    /// the key serde would write other bytes for the key.
    pub fn admits(
        &self,
        record: &RawRecord<'_>,
        (partition, offset): (&TopicPartition, i64),
        policy: &ErrorPolicy,
    ) -> Result<bool, Error> {
        let Some((key, value)) = record.key.zip(record.value) else { return Ok(true) };
        let checked = catch_panic(|| {
            self.serdes.check_key(key).context("the key")?;
            self.check_value(value).context("the value")
        });
        let Err(cause) = checked else {
            let is_found = self.check_found_by(key).map(|()| true);
            return is_found.map_err(|error| error.on_partition(partition).at_offset(offset));
        };
        let is_pending = Pending::is_behind(&cause);
        let kind = if is_pending { ErrorKind::Unavailable } else { ErrorKind::Decode };
        let error =
            Error::new(kind, format!("a record for the store {:?} does not decode", self.name));
        let error = error.caused_by(cause).on_partition(partition).at_offset(offset);
        if is_pending {
            return Err(error);
        }
        if !matches!(policy.decide(&error), Reaction::Skip | Reaction::DeadLetter) {
            return Err(
                error.advise("Fix the serde, or set an error policy that skips such records")
            );
        }
        tracing::warn!("skipped: {error}");
        Ok(false)
    }

    /// Fails if no lookup could find a row with this key, because the serde writes other bytes for that
    /// key.
    pub(crate) fn check_found_by(&self, key: &[u8]) -> Result<(), Error> {
        match catch_panic(|| self.serdes.rewrites_key(key)) {
            Ok(true) => {
                let message = format!(
                    "a key of the store {:?} has other bytes than its serde writes, so no lookup would find it",
                    self.name
                );
                Err(Error::new(ErrorKind::Topology, message).advise(
                    "Use the key serde that wrote it, with a registry the same schema's id (`Subject::id`), or `Bytes`",
                ))
            }
            Err(cause) if Pending::is_behind(&cause) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("cannot check the keys of the store {:?}", self.name),
            )
            .caused_by(cause)),
            // A key that does not decode is reported when it is read.
            _ => Ok(()),
        }
    }

    /// The type of the store's handle, for an error message.
    pub(crate) fn kind_name(&self) -> String {
        without_paths(self.kind.1)
    }

    pub(crate) fn is_global(&self) -> bool {
        matches!(self.backing, Backing::Global(_))
    }

    /// What is wrong with the store's own settings, as words to follow its name in a message.
    pub(crate) fn mistake(&self) -> Option<&'static str> {
        if self.always_null {
            return Some(
                "could hold nothing, as a serde writes only nulls: use `Unit`, not `Ignore`",
            );
        }
        let (keys_have_versions, values_have_versions) = self.serdes.have_versions();
        if keys_have_versions {
            return Some(
                "finds rows by their keys' bytes, so only its values can have `Migrations`",
            );
        }
        if values_have_versions && self.followed_topic().is_some() {
            return Some(
                "is filled from a topic, whose records have no versions: give it a serde without `Migrations`",
            );
        }
        if self.layout.ttl.is_some() && self.followed_topic().is_some() {
            return Some("is filled from a topic, and so cannot delete keys for a TTL");
        }
        match (&self.backing, self.layout.shape) {
            (Backing::None | Backing::Changelog(_), _)
            | (_, Shape::KeyValue)
            | (Backing::Source(_), Shape::Versioned { .. }) => {}
            // A global store has one time for all partitions, which would expire the records of whichever
            // partition is read last.
            (Backing::Global(_), _) => return Some("is global, and so must be a key-value store"),
            _ => return Some("is filled from a topic, and so must be key-value or versioned"),
        }
        self.layout.mistake()
    }
}

/// How many bytes a serde's `partition_key` leaves off the end of a key, as it does a window's times.
pub(crate) fn unhashed_tail(partition_key: impl Fn(&[u8]) -> &[u8]) -> usize {
    const PROBE: [u8; 64] = [0; 64];
    PROBE.len() - partition_key(&PROBE).len()
}

/// A type's name without module paths: `a::B<c::D>` becomes `B<D>`.
pub(crate) fn without_paths(type_name: &str) -> String {
    let names = type_name.split_inclusive(|it: char| !it.is_alphanumeric() && !"_:".contains(it));
    names.filter_map(|name| name.rsplit("::").next()).collect()
}
