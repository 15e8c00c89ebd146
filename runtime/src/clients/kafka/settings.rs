//! Builds each client's librdkafka properties in three layers: Millbeck's defaults, then the user's
//! settings, then the fixed ones that correctness depends on.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

use super::deliveries::SHORTEST_OWN_LINGER;
use super::shares::{LEAST_FETCH, Shares};
use super::unanswered::DEBUG_CONTEXT;
use super::unsent::QUEUED_OVERHEAD;
use crate::cluster::{ProducerSpec, Purpose};
use crate::config::{Client, Config};

/// The control producer's limit on record size. The broker's own limit is lower, unless it has been raised.
const CONTROL_RECORD_BYTES: usize = 8 << 20;

/// The number of batches that a broker remembers for each producer, to detect duplicates.
const MOST_IDEMPOTENT_REQUESTS: u64 = 5;
/// librdkafka's default `batch.size`.
const DEFAULT_BATCH_BYTES: u64 = 1_000_000;
const DEFAULT_RECONNECT_MS: u64 = 100;

/// The group's assignor. All members must share one, and Kafka Streams uses `stream`, so the two cannot
/// mix.
pub(super) const ASSIGNOR: &str = "cooperative-sticky";

type Pairs<'a> = &'a [(&'a str, &'a str)];

fn number(settings: &ClientConfig, key: &str) -> Option<u64> {
    settings.get(key)?.parse().ok()
}

/// Lowers a setting to `most`, for values that Java accepts and librdkafka refuses.
fn cap(settings: &mut ClientConfig, key: &str, most: u64) {
    if number(settings, key).is_some_and(|value| value > most) {
        settings.set(key, most.to_string());
    }
}

fn assemble(
    config: &Config,
    client: Client,
    role: &str,
    defaults: Pairs<'_>,
    fixed: Pairs<'_>,
) -> ClientConfig {
    let mut settings = ClientConfig::new();
    settings.set("reconnect.backoff.max.ms", "1000");
    let users =
        config.client_properties(client).iter().map(|(key, value)| (key.as_str(), value.as_str()));
    for (key, value) in defaults.iter().copied().chain(users).chain(fixed.iter().copied()) {
        settings.set(key, value);
    }
    // Java accepts a maximum backoff that is below the initial one, but librdkafka does not
    // (see `rd_kafka_conf_finalize`).
    let first_pause = number(&settings, "reconnect.backoff.ms").unwrap_or(DEFAULT_RECONNECT_MS);
    if number(&settings, "reconnect.backoff.max.ms").is_some_and(|longest| longest < first_pause) {
        settings.set("reconnect.backoff.max.ms", first_pause.to_string());
    }
    let client_id =
        format!("{}-{role}", settings.get("client.id").unwrap_or(config.application_id()));
    // A deleted changelog must stay missing, rather than come back with the broker's defaults.
    settings.set("client.id", client_id).set("allow.auto.create.topics", "false");
    settings
}

/// The settings of a consumer that never stores or commits offsets automatically.
fn manual_consumer(
    config: &Config,
    client: Client,
    role: &str,
    defaults: Pairs<'_>,
    fixed: Pairs<'_>,
) -> ClientConfig {
    let mut settings = assemble(config, client, role, defaults, fixed);
    settings.set("group.id", config.application_id()).set("group.protocol", "classic");
    settings.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
    // librdkafka requires `message.max.bytes` <= `fetch.max.bytes` (see `rd_kafka_conf_finalize`). It does
    // not limit the records that are read.
    if let Some(response) = number(&settings, "fetch.max.bytes") {
        settings
            .set("message.max.bytes", response.clamp(LEAST_FETCH as u64, 1_000_000).to_string());
    }
    settings
}

pub(super) fn admin(config: &Config) -> ClientConfig {
    assemble(config, Client::Admin, "admin", &[], &[])
}

pub(super) fn metadata(config: &Config) -> ClientConfig {
    assemble(config, Client::Admin, "metadata", &[], &[("isolation.level", "read_uncommitted")])
}

pub(super) fn offsets(config: &Config) -> ClientConfig {
    manual_consumer(
        config,
        Client::MainConsumer,
        "offsets",
        &[],
        &[("isolation.level", "read_committed")],
    )
}

/// The settings of the client whose requests advance stream time. It is read-uncommitted, so that it gets
/// high watermarks and does not wait for offsets in open transactions.
pub(super) fn looks(config: &Config) -> ClientConfig {
    let fixed = [("isolation.level", "read_uncommitted")];
    manual_consumer(config, Client::MainConsumer, "looks", &[], &fixed)
}

pub(super) fn member(config: &Config) -> ClientConfig {
    let session = config.session_timeout.as_millis().to_string();
    let heartbeat = config.heartbeat_interval.as_millis().to_string();
    let fixed = [
        ("session.timeout.ms", session.as_str()),
        ("heartbeat.interval.ms", &heartbeat),
        // The member's thread polls constantly, so this only has to exceed any session timeout.
        ("max.poll.interval.ms", "86400000"),
        ("partition.assignment.strategy", ASSIGNOR),
        ("auto.offset.reset", "latest"),
    ];
    // Refresh often: after the control topic is deleted, there is no leader until the members see it again.
    let refresh = config.topic_check_interval.as_millis().clamp(100, 3_600_000).to_string();
    let defaults = [("topic.metadata.refresh.interval.ms", refresh.as_str())];
    let mut settings = manual_consumer(config, Client::MainConsumer, "member", &defaults, &fixed);
    if let Some(instance) = &config.group_instance_id {
        settings.set("group.instance.id", instance);
    }
    settings
}

pub(super) fn consumer(config: &Config, purpose: Purpose, shares: Shares) -> ClientConfig {
    let [fetch, kilobytes, records, response] =
        [shares.fetch(), shares.queued_bytes() >> 10, shares.queued_records(), shares.response()]
            .map(|number| number.to_string());
    let defaults = [
        ("max.partition.fetch.bytes", fetch.as_str()),
        // These queue limits apply to each partition, since each has its own queue.
        ("queued.max.messages.kbytes", &kilobytes),
        ("queued.min.messages", &records),
        ("fetch.max.bytes", &response),
        ("fetch.queue.backoff.ms", "5"),
        // Keep this short: a partition that has room again waits this long behind a fetch for idle
        // partitions.
        ("fetch.wait.max.ms", "50"),
        ("fetch.error.backoff.ms", "100"),
        ("check.crcs", "true"),
    ];
    let ((client, role), committed_only) =
        (Client::of_consumer(purpose), config.reads_committed(purpose));
    let fixed = [
        ("isolation.level", if committed_only { "read_committed" } else { "read_uncommitted" }),
        ("auto.offset.reset", "error"),
        ("enable.partition.eof", "true"),
    ];
    let mut settings = manual_consumer(config, client, role, &defaults, &fixed);
    if purpose == Purpose::Control {
        settings.set("fetch.min.bytes", "1").set("fetch.wait.max.ms", "500");
    }
    settings
}

/// The producer's part of the budget, unless the user has given its queue a size.
pub(super) fn producer_allowance(config: &Config) -> Option<usize> {
    let own = config.client_properties(Client::Producer).contains_key("queue.buffering.max.kbytes");
    (!own).then(|| config.budget.producer())
}

pub(super) fn producer(config: &Config, spec: &ProducerSpec) -> ClientConfig {
    let timeout = config.producer_timeout(spec);
    let linger = if config.linger < SHORTEST_OWN_LINGER { config.linger } else { timeout / 2 };
    let linger = linger.as_millis().min(900_000).to_string();
    let mut defaults = vec![
        ("linger.ms", linger.as_str()),
        // The broker tells a transaction that directly follows another to retry (KAFKA-5477), so start the
        // backoff low.
        ("retry.backoff.ms", "2"),
        ("retry.backoff.max.ms", "1000"),
        // After bootstrapping again, librdkafka can wait for ever on a coordinator that it has dropped
        // (confluentinc/librdkafka#5511). A producer that finds no broker is replaced anyway.
        ("metadata.recovery.strategy", "none"),
    ];
    // librdkafka limits the bytes of values and the number of records separately, so split the allowance
    // between values and per-record overhead. At this split, values of 128 bytes reach both limits.
    let queue = producer_allowance(config).map(|allowance| {
        let values = (allowance / 5 * 2).max(config.task.max_record_bytes);
        [values.div_ceil(1024), allowance / 5 * 3 / QUEUED_OVERHEAD]
            .map(|limit| limit.min(i32::MAX as usize).to_string())
    });
    if let Some([kilobytes, records]) = &queue {
        defaults.push(("queue.buffering.max.kbytes", kilobytes));
        defaults.push(("queue.buffering.max.messages", records));
    }
    let max_bytes = if spec.control { CONTROL_RECORD_BYTES } else { config.task.max_record_bytes };
    let max_bytes = max_bytes.to_string();
    let (longest_request, timeout) = (timeout.as_millis() as u64, timeout.as_millis().to_string());
    let fixed = [
        ("acks", "all"),
        ("delivery.report.only.error", if spec.tracks { "false" } else { "true" }),
        ("enable.idempotence", "true"),
        ("message.max.bytes", &max_bytes),
        ("message.timeout.ms", &timeout),
    ];
    let mut settings = assemble(config, Client::Producer, "producer", &defaults, &fixed);
    cap(&mut settings, "max.in.flight.requests.per.connection", MOST_IDEMPOTENT_REQUESTS);
    // Ignore `retries=0`: the failed record would be sent again anyway, after a rollback.
    if number(&settings, "retries") == Some(0) {
        settings.remove("retries");
    }
    if let Some(most) = spec.max_batch_bytes {
        let own = number(&settings, "batch.size").unwrap_or(DEFAULT_BATCH_BYTES);
        settings.set("batch.size", own.min(most).max(1).to_string());
    }
    if spec.control {
        settings.set("queue.buffering.max.kbytes", (CONTROL_RECORD_BYTES >> 9).to_string());
    }
    if let Some(id) = &spec.transactional_id {
        cap(&mut settings, "socket.timeout.ms", longest_request);
        settings.set("transactional.id", id).set("transaction.timeout.ms", &timeout);
        let debug = settings.get("debug").into_iter().chain([DEBUG_CONTEXT]);
        let debug = Vec::from_iter(debug).join(",");
        settings.set("debug", debug).set_log_level(RDKafkaLogLevel::Debug);
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The producer's limits, in bytes of values and in records.
    fn queue(key: &str, value: usize) -> (usize, Option<usize>) {
        let config = Config::builder("app").bootstrap_servers("unused").set(key, value);
        let settings = producer(&config.build().unwrap(), &ProducerSpec::default());
        let number = |key| settings.get(key).map(|text| text.parse::<usize>().unwrap());
        (
            number("queue.buffering.max.kbytes").unwrap() << 10,
            number("queue.buffering.max.messages"),
        )
    }

    /// The Java client settings that are passed on to librdkafka, at Java's defaults and at other common
    /// values.
    const PASSED_ON: &str = "client.id=orders client.rack=north client.dns.lookup=use_all_dns_ips \
        client.dns.lookup=resolve_canonical_bootstrap_servers_only connections.max.idle.ms=540000 \
        connections.max.idle.ms=180000 metadata.max.age.ms=300000 metadata.max.age.ms=10000 \
        metadata.recovery.strategy=rebootstrap metadata.recovery.strategy=none \
        metadata.recovery.rebootstrap.trigger.ms=300000 metadata.recovery.rebootstrap.trigger.ms=60000 \
        reconnect.backoff.ms=50 reconnect.backoff.ms=2000 reconnect.backoff.max.ms=1000 reconnect.backoff.max.ms=50 \
        reconnect.backoff.max.ms=10000 retry.backoff.ms=100 retry.backoff.ms=5000 retry.backoff.max.ms=1000 \
        retry.backoff.max.ms=50 request.timeout.ms=30000 request.timeout.ms=120000 \
        socket.connection.setup.timeout.ms=10000 socket.connection.setup.timeout.ms=30000 enable.metrics.push=true \
        enable.metrics.push=false fetch.min.bytes=1 fetch.min.bytes=100000 fetch.max.bytes=52428800 \
        fetch.max.bytes=104857600 fetch.max.bytes=500000 fetch.max.wait.ms=500 fetch.max.wait.ms=100 \
        max.partition.fetch.bytes=1048576 max.partition.fetch.bytes=10485760 check.crcs=true check.crcs=false \
        batch.size=16384 batch.size=1048576 buffer.memory=33554432 buffer.memory=134217728 compression.type=none \
        compression.type=gzip compression.type=snappy compression.type=lz4 compression.type=zstd retries=2147483647 \
        retries=0 retries=3 max.in.flight.requests.per.connection=5 max.in.flight.requests.per.connection=1 \
        max.in.flight.requests.per.connection=10";

    #[test]
    fn a_java_setting_that_build_accepts_makes_every_client() {
        use rdkafka::consumer::BaseConsumer;
        use rdkafka::producer::BaseProducer;

        openssl_sys::init();
        for (key, value) in PASSED_ON.split(' ').filter_map(|it| it.split_once('=')) {
            let config = &Config::builder("app")
                .bootstrap_servers("unused")
                .set(key, value)
                .build()
                .unwrap();
            let input = Purpose::Input { abreast: false };
            let reader = consumer(config, input, Shares::new(config, input, 1));
            // With no address, they connect nowhere.
            for mut settings in [reader, member(config), metadata(config)] {
                let made = settings.remove("bootstrap.servers").create::<BaseConsumer>();
                assert_eq!(made.err(), None, "{key}={value}");
            }
            for transactional_id in [None, Some("id".into())] {
                let mut settings =
                    producer(config, &ProducerSpec { transactional_id, ..Default::default() });
                let made = settings.remove("bootstrap.servers").create::<BaseProducer>();
                assert_eq!(made.err(), None, "{key}={value}");
            }
        }
    }

    #[test]
    fn the_producers_queue_follows_the_budget_unless_it_is_given_a_size() {
        let (values, records) = queue("memory.budget.bytes", 64 << 20);
        let kilobytes = (values + records.unwrap() * QUEUED_OVERHEAD) >> 10;
        assert_eq!(kilobytes, 6 << 10);
        assert_eq!(queue("max.request.size", 50 << 20).0, 50 << 20);
        assert_eq!(queue("buffer.memory", 100 << 20), (100 << 20, None));
    }
}
