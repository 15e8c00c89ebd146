//! Each client's librdkafka properties: our defaults, then the user's, then what safety rests on.

use std::time::Duration;

use rdkafka::ClientConfig;

use super::deliveries::SHORTEST_OWN_LINGER;
use crate::cluster::{ProducerSpec, Purpose};
use crate::config::{Client, Config};

/// The least and the most that one partition may have fetched ahead.
const PARTITION_PREFETCH_BYTES: (usize, usize) = (64 << 10, 1 << 20);

type Pairs<'a> = &'a [(&'a str, &'a str)];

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
    let client_id =
        format!("{}-{role}", settings.get("client.id").unwrap_or(config.application_id()));
    // A deleted changelog must stay missing, rather than come back with the broker's defaults.
    settings.set("client.id", client_id).set("allow.auto.create.topics", "false");
    settings
}

/// For a consumer that stores and commits nothing by itself.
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

pub(super) fn member(config: &Config) -> ClientConfig {
    let session = config.session_timeout.as_millis().to_string();
    let heartbeat = config.heartbeat_interval.as_millis().to_string();
    let fixed = [
        ("session.timeout.ms", session.as_str()),
        ("heartbeat.interval.ms", &heartbeat),
        // Its thread polls all the time; this only has to be above any session timeout.
        ("max.poll.interval.ms", "86400000"),
        ("partition.assignment.strategy", "cooperative-sticky"),
        ("auto.offset.reset", "latest"),
    ];
    let mut settings = manual_consumer(config, Client::MainConsumer, "member", &[], &fixed);
    if let Some(instance) = &config.group_instance_id {
        settings.set("group.instance.id", instance);
    }
    settings
}

pub(super) fn consumer(config: &Config, purpose: Purpose, partitions: usize) -> ClientConfig {
    let (least, most) = PARTITION_PREFETCH_BYTES;
    let allowance = match purpose {
        Purpose::Input => config.budget.input(),
        Purpose::Restore => config.budget.restore(),
    };
    let share = (allowance / partitions.max(1)).clamp(least, most);
    // The limits on queues hold for each partition, since each has its own.
    let (bytes, kilobytes, messages) =
        (share.to_string(), (share >> 10).to_string(), (share >> 8).to_string());
    let defaults = [
        ("max.partition.fetch.bytes", bytes.as_str()),
        ("queued.max.messages.kbytes", &kilobytes),
        ("queued.min.messages", &messages),
        ("fetch.max.bytes", "16777216"),
        ("fetch.queue.backoff.ms", "5"),
        // A partition that has room again waits this long behind a fetch for idle ones.
        ("fetch.wait.max.ms", "50"),
        ("fetch.error.backoff.ms", "100"),
        ("check.crcs", "true"),
    ];
    let (client, role, committed_only) = match purpose {
        Purpose::Input => (Client::MainConsumer, "input", config.read_committed),
        Purpose::Restore => (Client::RestoreConsumer, "restore", true),
    };
    let fixed = [
        ("isolation.level", if committed_only { "read_committed" } else { "read_uncommitted" }),
        ("auto.offset.reset", "error"),
        ("enable.partition.eof", "true"),
    ];
    manual_consumer(config, client, role, &defaults, &fixed)
}

/// How long a record may take to be delivered: in a transaction, no longer than that may stay open.
pub(super) fn producer_timeout(config: &Config, spec: &ProducerSpec) -> Duration {
    if spec.transactional_id.is_some() {
        config.transaction_timeout
    } else {
        config.delivery_timeout
    }
}

pub(super) fn producer(config: &Config, spec: &ProducerSpec) -> ClientConfig {
    let timeout = producer_timeout(config, spec);
    let linger = if config.linger < SHORTEST_OWN_LINGER { config.linger } else { timeout / 2 };
    let linger = linger.as_millis().min(900_000).to_string();
    let queue_kilobytes =
        config.task.max_record_bytes.max(config.budget.producer()).div_ceil(1024).to_string();
    let defaults = [
        ("linger.ms", linger.as_str()),
        ("queue.buffering.max.kbytes", &queue_kilobytes),
        // A transaction that follows another at once is told to retry; the wait doubles from here.
        ("retry.backoff.ms", "2"),
        ("retry.backoff.max.ms", "1000"),
        // After bootstrapping again, librdkafka can wait for ever on a coordinator that it has
        // dropped. A producer that finds no broker is replaced anyway.
        ("metadata.recovery.strategy", "none"),
    ];
    let max_bytes = config.task.max_record_bytes.to_string();
    let timeout = timeout.as_millis().to_string();
    let fixed = [
        ("acks", "all"),
        ("delivery.report.only.error", if spec.tracks { "false" } else { "true" }),
        ("enable.idempotence", "true"),
        ("message.max.bytes", &max_bytes),
        ("message.timeout.ms", &timeout),
    ];
    let mut settings = assemble(config, Client::Producer, "producer", &defaults, &fixed);
    if let Some(id) = &spec.transactional_id {
        settings.set("transactional.id", id).set("transaction.timeout.ms", &timeout);
    }
    settings
}
