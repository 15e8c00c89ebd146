//! Configures Millbeck's own Kafka clients. Their settings are read under librdkafka's names, into which `config`
//! has translated Java's, and by which it has checked them.

use std::collections::BTreeMap;
use std::time::Duration;

use millbeck_core::Backoff;
use millbeck_wire::records::Compression;
use millbeck_wire::{FetchSettings, Isolation, Login, ProduceSettings, ScramHash, Settings, Tls};

use crate::cluster::{ProducerSpec, Purpose};
use crate::config::{Client, Config, NO_CIPHER_BEFORE_1_3};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// One client's settings.
struct Given<'a>(&'a BTreeMap<String, String>);

impl Given<'_> {
    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).cloned()
    }

    fn is(&self, key: &str, values: &[&str]) -> bool {
        self.0
            .get(key)
            .is_some_and(|given| values.iter().any(|value| given.eq_ignore_ascii_case(value)))
    }

    fn number(&self, key: &str) -> Option<usize> {
        self.0.get(key)?.parse().ok()
    }

    fn millis(&self, key: &str) -> Option<Duration> {
        self.number(key).map(|millis| Duration::from_millis(millis as u64))
    }
}

pub(super) fn tls(config: &Config, client: Client) -> Option<Tls> {
    let given = Given(config.client_properties(client));
    given.is("security.protocol", &["ssl", "sasl_ssl"]).then(|| Tls {
        ca_location: given.text("ssl.ca.location"),
        ca_pem: given.text("ssl.ca.pem"),
        certificate_location: given.text("ssl.certificate.location"),
        certificate_pem: given.text("ssl.certificate.pem"),
        key_location: given.text("ssl.key.location"),
        key_pem: given.text("ssl.key.pem"),
        key_password: given.text("ssl.key.password"),
        keystore_location: given.text("ssl.keystore.location"),
        keystore_password: given.text("ssl.keystore.password"),
        skips_host_name: given.is("ssl.endpoint.identification.algorithm", &["none"]),
        needs_version_1_3: given.is("ssl.cipher.suites", &[NO_CIPHER_BEFORE_1_3]),
    })
}

fn login(config: &Config, given: &Given<'_>) -> Option<Login> {
    if !given.is("security.protocol", &["sasl_plaintext", "sasl_ssl"]) {
        return None;
    }
    let [username, password] =
        ["sasl.username", "sasl.password"].map(|key| given.text(key).unwrap_or_default());
    Some(match &*given.text("sasl.mechanism")? {
        "PLAIN" => Login::Plain { username, password },
        "SCRAM-SHA-256" => Login::Scram { hash: ScramHash::Sha256, username, password },
        "SCRAM-SHA-512" => Login::Scram { hash: ScramHash::Sha512, username, password },
        _ => {
            let tokens = config.tokens.clone()?;
            let extensions = tokens.extensions.clone();
            let current = move || {
                let tokens = tokens.clone();
                Box::pin(async {
                    Ok(tokio::task::spawn_blocking(move || tokens.current()).await??.value)
                }) as _
            };
            Login::OAuthBearer { tokens: std::sync::Arc::new(current), extensions }
        }
    })
}

fn common(config: &Config, client: Client, role: &str) -> Settings {
    let given = Given(config.client_properties(client));
    let client_id = given.text("client.id").unwrap_or(config.application_id().into());
    let usual = Settings::new(
        &given.text("bootstrap.servers").unwrap_or_default(),
        &format!("{client_id}-{role}"),
    );
    let positive = |key| given.millis(key).filter(|millis| !millis.is_zero());
    let first_pause = positive("retry.backoff.ms").unwrap_or(FIRST_PAUSE);
    Settings {
        bootstraps_again: !given.is("metadata.recovery.strategy", &["none"]),
        login: login(config, &given),
        request_timeout: given.millis("socket.timeout.ms").unwrap_or(usual.request_timeout),
        connect_timeout: given
            .millis("socket.connection.setup.timeout.ms")
            .unwrap_or(usual.connect_timeout),
        idle_timeout: positive("connections.max.idle.ms").unwrap_or(usual.idle_timeout),
        backoff: Backoff::new(
            first_pause,
            positive("retry.backoff.max.ms").unwrap_or(LONGEST_PAUSE),
        ),
        max_batch_bytes: config.max_fetched_batch_bytes,
        ..usual
    }
}

pub(super) fn lookup(config: &Config, client: Client, role: &str) -> Settings {
    Settings { request_timeout: config.request_timeout(), ..common(config, client, role) }
}

pub(super) fn consumer(
    config: &Config,
    purpose: Purpose,
    partitions: usize,
) -> (Settings, FetchSettings) {
    let (client, role) = Client::of_consumer(purpose);
    let (given, usual) = (
        Given(config.client_properties(client)),
        FetchSettings::new(config.budget.consumer(purpose)),
    );
    // The control topic's few records must arrive at once.
    let tuned = |key| given.number(key).filter(|_| purpose != Purpose::Control);
    let fetch = FetchSettings {
        isolation: if config.reads_committed(purpose) {
            Isolation::ReadCommitted
        } else {
            Isolation::ReadUncommitted
        },
        partitions,
        abreast: purpose == Purpose::Input { abreast: true },
        max_wait: tuned("fetch.wait.max.ms")
            .map_or(usual.max_wait, |millis| Duration::from_millis(millis as u64)),
        min_bytes: tuned("fetch.min.bytes").map_or(usual.min_bytes, |bytes| bytes as i32),
        max_response_bytes: given
            .number("fetch.max.bytes")
            .unwrap_or(usual.max_response_bytes)
            .max(1),
        max_partition_bytes: given
            .number("max.partition.fetch.bytes")
            .unwrap_or(usual.max_partition_bytes),
        rack: given.text("client.rack").unwrap_or_default(),
        checks_crcs: !given.is("check.crcs", &["false", "f", "0"]),
        metadata_max_age: given
            .millis("metadata.max.age.ms")
            .unwrap_or(usual.metadata_max_age)
            .max(LONGEST_PAUSE),
        ..usual
    };
    (common(config, client, role), fetch)
}

pub(super) fn producer(config: &Config, spec: ProducerSpec) -> (Settings, ProduceSettings) {
    let given = Given(config.client_properties(Client::Producer));
    let allowance =
        given.number("queue.buffering.max.kbytes").map(|kilobytes| kilobytes.saturating_mul(1024));
    let usual = ProduceSettings::new(allowance.unwrap_or(config.budget.producer()));
    let topics_limit = spec.max_batch_bytes.map_or(usize::MAX, |bytes| bytes as usize);
    let batch_bytes = given.number("batch.size").unwrap_or(usual.batch_bytes);
    let produce = ProduceSettings {
        timeout: config.producer_timeout(&spec),
        transactional_id: spec.transactional_id,
        linger: config.linger,
        batch_bytes: batch_bytes.min(topics_limit).min(config.task.max_record_bytes),
        request_bytes: config.task.max_record_bytes,
        requests_in_flight: given
            .number("max.in.flight.requests.per.connection")
            .unwrap_or(usual.requests_in_flight),
        compression: given
            .text("compression.type")
            .and_then(|name| Compression::named(&name))
            .unwrap_or_default(),
        ..usual
    };
    let settings = common(config, Client::Producer, "producer");
    (
        Settings { request_timeout: settings.request_timeout.min(produce.timeout), ..settings },
        produce,
    )
}
