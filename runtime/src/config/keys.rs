//! Every key that a configuration may hold, and what becomes of it.

use millbeck_core::check_name;

use super::clients::Client;

/// Whom a key concerns. A client's key may stand alone or behind that client's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Application,
    AnyClient,
    Consumer,
    Producer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// Millbeck reads it, and tells the clients what they need.
    Own,
    /// librdkafka has it under the same name.
    Same,
    /// librdkafka has it under this name.
    Renamed(&'static str),
    /// Safety rests on it, so only these values will do.
    Only(&'static [&'static str]),
    /// It tunes something that Millbeck does not have, and cannot change results.
    Ignored,
    /// Ignoring it could change results. This is what to do instead.
    Refused(&'static str),
}

use Rule::{Ignored, Only, Own, Refused, Renamed, Same};
use Scope::{AnyClient, Application, Consumer, Producer};

/// Keys are separated by spaces.
const KEYS: &[(Scope, Rule, &str)] = &[
    (
        Application,
        Own,
        "application.id processing.guarantee commit.interval.ms state.dir replication.factor max.task.idle.ms \
         statestore.cache.max.bytes cache.max.bytes.buffering statestore.uncommitted.max.bytes \
         repartition.purge.interval.ms checkpoint.interval.ms checkpoint.max.replay.records \
         memory.budget.bytes topics.check.interval.ms start.timeout.ms close.timeout.ms \
         state.verify.on.open topology.optimization windowstore.changelog.additional.retention.ms \
         num.standby.replicas acceptable.recovery.lag max.warmup.replicas state.cleanup.delay.ms \
         application.server rack.aware.assignment.tags group.join.timeout.ms \
         errors.dead.letter.queue.topic.name",
    ),
    (
        Application,
        Ignored,
        "num.stream.threads poll.ms buffered.records.per.partition built.in.metrics.version \
         log.summary.interval.ms task.timeout.ms rocksdb.config.setter default.key.serde default.value.serde \
         enable.transactional.statestores ensure.explicit.internal.resource.naming \
         probing.rebalance.interval.ms",
    ),
    (
        Application,
        Refused("give each source a `TimestampExtractor`"),
        "default.timestamp.extractor",
    ),
    (
        Application,
        Refused("set an `ErrorPolicy` in code"),
        "deserialization.exception.handler default.deserialization.exception.handler processing.exception.handler \
         production.exception.handler default.production.exception.handler",
    ),
    (
        Application,
        Refused("remove it"),
        "upgrade.from dsl.store.format dsl.store.suppliers.class default.dsl.store \
         task.assignor.class processor.wrapper.class",
    ),
    (
        AnyClient,
        Same,
        "bootstrap.servers client.id client.rack client.dns.lookup connections.max.idle.ms metadata.max.age.ms \
         metadata.recovery.strategy metadata.recovery.rebootstrap.trigger.ms reconnect.backoff.ms \
         reconnect.backoff.max.ms retry.backoff.ms retry.backoff.max.ms socket.connection.setup.timeout.ms \
         enable.metrics.push security.protocol sasl.mechanism sasl.username sasl.password ssl.key.password \
         ssl.keystore.password ssl.ca.location ssl.certificate.location ssl.key.location",
    ),
    (AnyClient, Renamed("socket.timeout.ms"), "request.timeout.ms"),
    (
        AnyClient,
        Own,
        "sasl.jaas.config ssl.truststore.location ssl.truststore.type ssl.keystore.location ssl.keystore.type \
         ssl.endpoint.identification.algorithm ssl.truststore.certificates ssl.keystore.key \
         ssl.keystore.certificate.chain",
    ),
    (
        AnyClient,
        Ignored,
        "metric.reporters metrics.num.samples metrics.recording.level metrics.sample.window.ms send.buffer.bytes \
         receive.buffer.bytes default.api.timeout.ms ssl.truststore.password ssl.protocol ssl.enabled.protocols",
    ),
    (
        AnyClient,
        Refused("give OpenSSL's names to librdkafka.ssl.cipher.suites"),
        "ssl.cipher.suites",
    ),
    (
        AnyClient,
        Refused("Java classes cannot be loaded; remove it"),
        "interceptor.classes config.providers",
    ),
    (
        Consumer,
        Own,
        "auto.offset.reset isolation.level session.timeout.ms heartbeat.interval.ms group.instance.id",
    ),
    (Consumer, Same, "fetch.min.bytes fetch.max.bytes max.partition.fetch.bytes check.crcs"),
    (Consumer, Renamed("fetch.wait.max.ms"), "fetch.max.wait.ms"),
    (Consumer, Ignored, "max.poll.records max.poll.interval.ms auto.commit.interval.ms"),
    (Consumer, Only(&["false"]), "enable.auto.commit allow.auto.create.topics"),
    (Consumer, Only(&["classic"]), "group.protocol"),
    (Consumer, Refused("the group is named by application.id"), "group.id"),
    (Consumer, Refused("Millbeck assigns tasks itself"), "partition.assignment.strategy"),
    (
        Producer,
        Own,
        "transaction.timeout.ms delivery.timeout.ms max.request.size buffer.memory linger.ms",
    ),
    (Producer, Same, "batch.size compression.type retries max.in.flight.requests.per.connection"),
    (Producer, Ignored, "max.block.ms"),
    (Producer, Only(&["all", "-1"]), "acks"),
    (Producer, Only(&["true"]), "enable.idempotence"),
    (Producer, Refused("Millbeck makes one for each member of the group"), "transactional.id"),
    (Producer, Refused("give the sink a partitioner"), "partitioner.class partitioner.ignore.keys"),
];

/// Apache Kafka's own. A vendor's broker may know more.
const TOPIC_KEYS: &str = "cleanup.policy compression.type compression.gzip.level compression.lz4.level \
    compression.zstd.level delete.retention.ms file.delete.delay.ms flush.messages flush.ms index.interval.bytes \
    local.retention.bytes local.retention.ms max.compaction.lag.ms max.message.bytes message.timestamp.after.max.ms \
    message.timestamp.before.max.ms message.timestamp.type min.cleanable.dirty.ratio min.compaction.lag.ms \
    min.insync.replicas preallocate remote.storage.enable retention.bytes retention.ms segment.bytes \
    segment.index.bytes segment.jitter.ms segment.ms unclean.leader.election.enable";

/// librdkafka properties that Millbeck sets itself, with their aliases.
const RESERVED: &str = "group.id group.instance.id group.protocol group.protocol.type enable.auto.commit \
    auto.commit.enable enable.auto.offset.store isolation.level auto.offset.reset enable.partition.eof \
    session.timeout.ms heartbeat.interval.ms partition.assignment.strategy transactional.id transaction.timeout.ms \
    acks request.required.acks enable.idempotence delivery.report.only.error message.max.bytes message.timeout.ms \
    delivery.timeout.ms allow.auto.create.topics";

pub(super) const TOPIC_PREFIX: &str = "topic.";
pub(super) const TAG_PREFIX: &str = "client.tag.";
pub(super) const RAW_PREFIX: &str = "librdkafka.";

/// Each prefix with the clients that it reaches. A later one overrides an earlier one.
pub(super) const PREFIXES: [(&str, &[Client]); 6] = [
    ("", &Client::ALL),
    ("consumer.", &[Client::MainConsumer, Client::RestoreConsumer]),
    ("main.consumer.", &[Client::MainConsumer]),
    ("restore.consumer.", &[Client::RestoreConsumer]),
    ("producer.", &[Client::Producer]),
    ("admin.", &[Client::Admin]),
];

impl Scope {
    pub fn includes(self, client: Client) -> bool {
        match self {
            Application => false,
            AnyClient => true,
            Consumer => matches!(client, Client::MainConsumer | Client::RestoreConsumer),
            Producer => client == Client::Producer,
        }
    }
}

fn all_keys() -> impl Iterator<Item = (&'static str, Scope, Rule)> {
    KEYS.iter().flat_map(|&(scope, rule, keys)| keys.split(' ').map(move |key| (key, scope, rule)))
}

/// What becomes of a key that has lost its prefix.
pub(super) fn lookup(bare_key: &str) -> Option<(Scope, Rule)> {
    all_keys().find(|(key, ..)| *key == bare_key).map(|(_, scope, rule)| (scope, rule))
}

/// Every key as it may be written, with its rule.
fn spellings() -> impl Iterator<Item = (String, Rule)> {
    let prefixed = PREFIXES.iter().flat_map(|&(prefix, clients)| {
        let fits = move |scope: Scope| {
            prefix.is_empty() || clients.iter().all(|&client| scope.includes(client))
        };
        all_keys()
            .filter(move |&(_, scope, _)| fits(scope))
            .map(move |(key, _, rule)| (format!("{prefix}{key}"), rule))
    });
    prefixed.chain(TOPIC_KEYS.split(' ').map(|key| (format!("{TOPIC_PREFIX}{key}"), Own)))
}

/// Checks one setting, and gives its rule. A mistake names the key, and never a value that may be secret.
pub(super) fn check(key: &str, value: &str) -> Result<Rule, String> {
    let raw =
        PREFIXES.iter().find_map(|(prefix, _)| key.strip_prefix(prefix)?.strip_prefix(RAW_PREFIX));
    if let Some(property) = raw {
        if RESERVED.split(' ').any(|reserved| reserved == property.trim_start_matches(TOPIC_PREFIX))
        {
            return Err(format!(
                "{key} cannot be set: Millbeck sets it, from the Kafka Streams key if there is one"
            ));
        }
        return Ok(Same);
    }
    if key.starts_with(TAG_PREFIX) {
        return Ok(Own);
    }
    let lowercase = key.to_lowercase();
    let distances =
        spellings().map(|(real, rule)| (strsim::osa_distance(&lowercase, &real), real, rule));
    let exact =
        spellings().find(|(real, _)| *real == lowercase).map(|(real, rule)| (0, real, rule));
    let Some((distance, nearest, rule)) =
        exact.or_else(|| distances.min_by_key(|&(distance, ..)| distance))
    else {
        return Ok(Own);
    };
    match rule {
        _ if distance > 2 && key.starts_with(TOPIC_PREFIX) => Ok(Own),
        // A password or a line of a private key that has slipped onto a line of its own.
        _ if distance > 3 && !(key.contains('.') && check_name("key", key).is_ok()) => {
            Err("a line has no known key, and is not shown in case it is part of a secret: end the line before it with a backslash to continue that".into())
        }
        _ if nearest != key => Err(format!("{key:?} is not a known key: the nearest is {nearest}")),
        Only(values) if !values.iter().any(|only| only.eq_ignore_ascii_case(value)) => {
            Err(format!("{key} can only be {}", values.join(" or ")))
        }
        Refused(instead) => Err(format!("{key} is not supported: {instead}")),
        rule => Ok(rule),
    }
}
