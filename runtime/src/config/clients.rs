//! Works out each librdkafka client's properties from Kafka Streams' client settings, which can carry a
//! prefix such as `consumer.` or `producer.`. Here `java` holds settings under Java's names, and `native`
//! under librdkafka's.

use millbeck_auth::FetchToken;

use super::keys::{self, PREFIXES, RAW_PREFIX, Rule};
use super::sasl::{self, Bearer};
use super::security;
use super::values::{Mistakes, Properties};
use crate::cluster::Purpose;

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

    /// The client whose settings a consumer with this purpose has, and the end of its `client.id`.
    pub fn of_consumer(purpose: Purpose) -> (Self, &'static str) {
        match purpose {
            Purpose::Input { .. } => (Self::MainConsumer, "input"),
            Purpose::Restore => (Self::RestoreConsumer, "restore"),
            Purpose::Global => (Self::GlobalConsumer, "global"),
            Purpose::Control => (Self::RestoreConsumer, "control"),
        }
    }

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

/// Each client's properties, from its [selected](Client::select) settings, and the tokens that all share.
pub(super) fn translate_all(
    java: &[Properties; Client::ALL.len()],
    tokens: Option<&FetchToken>,
    mistakes: &mut Mistakes,
) -> ([Properties; Client::ALL.len()], Bearer) {
    let translated = Client::ALL.map(|it| translate(it, &java[it as usize], tokens, mistakes));
    let login =
        |client: usize| Vec::from_iter(java[client].iter().filter(|it| it.0.starts_with("sasl.")));
    let bearer = translated.iter().map(|it| &it.1).find(|it| it.fetch.is_some()).cloned();
    if bearer.is_some() && (1..java.len()).any(|client| login(client) != login(0)) {
        mistakes.add(
            "all clients share one token, so its sasl. keys cannot have a client's prefix".into(),
        );
    }
    (translated.map(|it| it.0), bearer.unwrap_or_default())
}

/// Gives one client's settings librdkafka's names, and has librdkafka check them.
fn translate(
    client: Client,
    java: &Properties,
    tokens: Option<&FetchToken>,
    mistakes: &mut Mistakes,
) -> (Properties, Bearer) {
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
    let tls = security::translate(java, &mut native);
    let bearer = sasl::translate(java, tokens, &mut native);
    for mistake in [tls.as_ref().err(), bearer.as_ref().err()].into_iter().flatten() {
        mistakes.add(format!("{mistake:#}"));
    }
    native.extend(java.iter().filter_map(|(key, value)| {
        Some((key.strip_prefix(RAW_PREFIX)?.to_owned(), value.clone()))
    }));
    for error in native.iter().filter_map(|(key, value)| check_property(key, value).err()) {
        mistakes.add(error);
    }
    (native, bearer.unwrap_or_default())
}

/// Whether librdkafka takes this property. The error does not repeat the value, which may be a secret.
fn check_property(key: &str, value: &str) -> Result<(), String> {
    match rdkafka::ClientConfig::new().set(key, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(rdkafka::error::KafkaError::ClientConfig(_, reason, ..)) => {
            Err(format!("cannot configure the Kafka client: {key}: {reason}"))
        }
        Err(_) => Err(format!("cannot configure the Kafka client: {key} has a zero character")),
    }
}
