//! From Kafka Streams' client keys and prefixes to each librdkafka client's properties.

use super::keys::{self, PREFIXES, RAW_PREFIX, Rule};
use super::security;
use super::values::{Mistakes, Properties};
use crate::cluster::kafka::check_property;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    MainConsumer,
    RestoreConsumer,
    GlobalConsumer,
    Producer,
    Admin,
}

impl Client {
    pub(super) const ALL: [Self; 5] = [
        Self::MainConsumer,
        Self::RestoreConsumer,
        Self::GlobalConsumer,
        Self::Producer,
        Self::Admin,
    ];

    /// The settings that reach this client, without their prefixes.
    pub(super) fn select(self, all: &Properties) -> Properties {
        let prefixes = PREFIXES.iter().filter(|(_, clients)| clients.contains(&self));
        let bare = prefixes.flat_map(|(prefix, _)| {
            all.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
        });
        let concerns = |key: &str| key.starts_with(RAW_PREFIX) || keys::lookup(key, self).is_some();
        bare.filter(|(key, _)| concerns(key))
            .map(|(key, value)| (key.to_owned(), value.clone()))
            .collect()
    }
}

/// Gives one client's settings librdkafka's names, and has librdkafka check them.
pub(super) fn translate(client: Client, java: &Properties, mistakes: &mut Mistakes) -> Properties {
    let mut native = Properties::new();
    // Java takes an empty value, such as the default of `client.id`, for none.
    for (key, value) in java.iter().filter(|(_, value)| !value.is_empty()) {
        match keys::lookup(key, client) {
            Some(Rule::Same) => native.insert(key.clone(), value.clone()),
            Some(Rule::Renamed(name)) => native.insert(name.to_owned(), value.clone()),
            _ => None,
        };
    }
    if let Some(bytes) = mistakes.number(java, "buffer.memory", 1024..=i64::MAX) {
        native.insert("queue.buffering.max.kbytes".into(), (bytes / 1024).to_string());
    }
    if let Err(mistake) = security::translate(java, &mut native) {
        mistakes.add(mistake);
    }
    native.extend(java.iter().filter_map(|(key, value)| {
        Some((key.strip_prefix(RAW_PREFIX)?.to_owned(), value.clone()))
    }));
    for error in native.iter().filter_map(|(key, value)| check_property(key, value).err()) {
        mistakes.add(error.to_string());
    }
    native
}
