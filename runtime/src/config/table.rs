//! Every key that a configuration may hold. `tests/data/java-settings.tsv` has those of Kafka Streams
//! and its clients, none of which may be missing here.

use super::keys::Rule::{self, Class, Ignored, Only, Own, Refused, Renamed, Same};
use super::keys::Scope::{self, Admin, AnyClient, Application, Consumer, Producer};

const SERDES: &[&str] =
    &["org.apache.kafka.common.serialization.", "org.apache.kafka.streams.kstream."];
const GIVE_SERDES: &str = "give each source, sink and store its `Serde` in code";
const GIVE_TOKENS: &str = "fetch the tokens in `ConfigBuilder::oauth_tokens`";
const OPENSSL: &str = "TLS is OpenSSL's, which the librdkafka.ssl. settings reach";
const SAFETY: &str = "Millbeck's guarantees rest on that";

/// Each entry has the clients that its keys apply to, what Millbeck does with them, and the keys, separated
/// by spaces. `Own` keys are read by Millbeck, and `Same` and `Renamed` ones go to librdkafka. `Only`
/// limits the values, `Class` accepts only Java classes with the given prefixes, and `Refused` accepts only
/// an empty value. The last three carry the reason or the advice for their error.
pub(super) const KEYS: &[(Scope, Rule, &str)] = &[
    (
        Application,
        Own,
        "application.id processing.guarantee commit.interval.ms state.dir replication.factor max.task.idle.ms \
         statestore.cache.max.bytes cache.max.bytes.buffering statestore.uncommitted.max.bytes \
         repartition.purge.interval.ms checkpoint.interval.ms checkpoint.max.replay.records \
         memory.budget.bytes topics.check.interval.ms start.timeout.ms close.timeout.ms \
         state.verify.on.open topology.optimization windowstore.changelog.additional.retention.ms \
         num.standby.replicas acceptable.recovery.lag max.warmup.replicas state.cleanup.delay.ms \
         application.server rack.aware.assignment.tags group.join.timeout.ms orphaned.topics unchecked.stores \
         accept.loss.in stream.time.idle.ms trust.future.timestamps errors.log.include.messages partitioners threads.nice \
         client.path fetch.max.batch.bytes errors.dead.letter.queue.topic.name default.timestamp.extractor deserialization.exception.handler \
         default.deserialization.exception.handler processing.exception.handler \
         production.exception.handler default.production.exception.handler",
    ),
    (
        Application,
        Ignored,
        "num.stream.threads poll.ms buffered.records.per.partition built.in.metrics.version \
         log.summary.interval.ms task.timeout.ms rocksdb.config.setter default.dsl.store upgrade.from \
         enable.transactional.statestores ensure.explicit.internal.resource.naming \
         probing.rebalance.interval.ms rack.aware.assignment.strategy rack.aware.assignment.traffic_cost \
         rack.aware.assignment.non_overlap_cost allow.os.group.write.access state.cleanup.dir.max.age.ms \
         default.interactive.query.isolation.level processing.exception.handler.global.enabled \
         topology.description.push.enabled window.size.ms default.list.key.serde.type \
         default.list.value.serde.type specific.avro.reader specific.protobuf.key.type \
         specific.protobuf.value.type json.key.type json.value.type derive.type latest.compatibility.strict \
         id.compatibility.strict avro.use.logical.type.converters avro.remove.java.properties \
         max.schemas.per.subject bearer.auth.cache.expiry.buffer.seconds max.retries retries.wait.ms \
         retries.max.wait.ms http.connect.timeout.ms http.read.timeout.ms",
    ),
    (
        Application,
        Class(SERDES, GIVE_SERDES),
        "default.key.serde default.value.serde default.list.key.serde.inner \
         default.list.value.serde.inner windowed.inner.class.serde",
    ),
    (
        Application,
        Class(
            &["org.apache.kafka.streams.state.BuiltInDslStoreSuppliers$"],
            "choose each store's storage in code, as with `StoreBuilder::backend`",
        ),
        "dsl.store.suppliers.class",
    ),
    (
        Application,
        Class(
            &["org.apache.kafka.streams.processor."],
            "Millbeck places tasks itself, by num.standby.replicas and the client.tag. settings",
        ),
        "task.assignor.class",
    ),
    (
        Application,
        Class(
            &["org.apache.kafka.streams.processor.internals.NoOpProcessorWrapper"],
            "give `ConfigBuilder::processor_wrapper` a closure",
        ),
        "processor.wrapper.class",
    ),
    (
        Application,
        Class(
            &["org.apache.kafka.streams.processor.internals.DefaultKafkaClientSupplier"],
            "set the clients up with `ConfigBuilder::librdkafka`",
        ),
        "default.client.supplier",
    ),
    (
        Application,
        Only(
            &["DEFAULT"],
            "Millbeck neither reads nor writes the changelogs of dsl.store.format=HEADERS. Use a new \
             application.id, and process the input again",
        ),
        "dsl.store.format",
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
         ssl.keystore.certificate.chain ssl.protocol ssl.enabled.protocols sasl.kerberos.kinit.cmd \
         sasl.kerberos.min.time.before.relogin sasl.kerberos.service.name sasl.oauthbearer.token.endpoint.url \
         sasl.oauthbearer.client.credentials.client.id sasl.oauthbearer.client.credentials.client.secret \
         sasl.oauthbearer.scope sasl.oauthbearer.header.urlencode",
    ),
    (AnyClient, Refused(OPENSSL), "ssl.provider ssl.secure.random.implementation"),
    (
        AnyClient,
        Only(&["PKIX", "SunX509"], OPENSSL),
        "ssl.keymanager.algorithm ssl.trustmanager.algorithm",
    ),
    // Java checks a trust store's integrity with it. PEM has no such check, and any other store is refused.
    (AnyClient, Ignored, "ssl.truststore.password"),
    (
        AnyClient,
        Ignored,
        "metric.reporters metrics.num.samples metrics.recording.level metrics.sample.window.ms send.buffer.bytes \
         receive.buffer.bytes default.api.timeout.ms auto.include.jmx.reporter bootstrap.resolve.timeout.ms \
         metadata.cluster.check.enable socket.connection.setup.timeout.max.ms",
    ),
    // These time a login's renewal, tune assertions, which are refused, or are read by brokers alone.
    (
        AnyClient,
        Ignored,
        "sasl.kerberos.ticket.renew.jitter sasl.kerberos.ticket.renew.window.factor \
         sasl.login.connect.timeout.ms sasl.login.read.timeout.ms sasl.login.refresh.buffer.seconds \
         sasl.login.refresh.min.period.seconds sasl.login.refresh.window.factor \
         sasl.login.refresh.window.jitter sasl.login.retry.backoff.max.ms sasl.login.retry.backoff.ms \
         sasl.oauthbearer.allow.unverified.audience sasl.oauthbearer.allow.unverified.issuer \
         sasl.oauthbearer.assertion.algorithm sasl.oauthbearer.assertion.claim.aud \
         sasl.oauthbearer.assertion.claim.exp.seconds sasl.oauthbearer.assertion.claim.iss \
         sasl.oauthbearer.assertion.claim.jti.include sasl.oauthbearer.assertion.claim.nbf.seconds \
         sasl.oauthbearer.assertion.claim.sub sasl.oauthbearer.assertion.private.key.passphrase \
         sasl.oauthbearer.assertion.template.file sasl.oauthbearer.clock.skew.seconds \
         sasl.oauthbearer.expected.audience sasl.oauthbearer.expected.issuer \
         sasl.oauthbearer.jwks.endpoint.refresh.ms \
         sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms sasl.oauthbearer.jwks.endpoint.retry.backoff.ms \
         sasl.oauthbearer.jwks.endpoint.url sasl.oauthbearer.scope.claim.name \
         sasl.oauthbearer.sub.claim.name",
    ),
    (
        AnyClient,
        Refused(GIVE_TOKENS),
        "sasl.oauthbearer.assertion.file sasl.oauthbearer.assertion.private.key.file",
    ),
    (
        AnyClient,
        Class(&["org.apache.kafka.common.security.", "software.amazon.msk.auth.iam."], GIVE_TOKENS),
        "sasl.login.class sasl.login.callback.handler.class sasl.client.callback.handler.class",
    ),
    (
        AnyClient,
        Class(
            &[
                "org.apache.kafka.common.security.oauthbearer.DefaultJwt",
                "org.apache.kafka.common.security.oauthbearer.Client",
            ],
            GIVE_TOKENS,
        ),
        "sasl.oauthbearer.jwt.retriever.class sasl.oauthbearer.jwt.validator.class",
    ),
    (
        AnyClient,
        Class(&["org.apache.kafka.common.security."], OPENSSL),
        "ssl.engine.factory.class security.providers",
    ),
    (
        AnyClient,
        Refused("give OpenSSL's names to librdkafka.ssl.cipher.suites"),
        "ssl.cipher.suites",
    ),
    (AnyClient, Class(&[], "do the interceptor's work in a `Processor`"), "interceptor.classes"),
    (
        AnyClient,
        Refused("look the values up in code, and give them to `ConfigBuilder::set`"),
        "config.providers",
    ),
    (
        Consumer,
        Own,
        "auto.offset.reset isolation.level session.timeout.ms heartbeat.interval.ms group.instance.id",
    ),
    (Consumer, Same, "fetch.min.bytes fetch.max.bytes max.partition.fetch.bytes check.crcs"),
    (Consumer, Renamed("fetch.wait.max.ms"), "fetch.max.wait.ms"),
    (
        Consumer,
        Ignored,
        "max.poll.records max.poll.interval.ms auto.commit.interval.ms exclude.internal.topics \
         group.remote.assignor internal.leave.group.on.close share.acknowledgement.mode share.acquire.mode \
         internal.throw.on.fetch.stable.offset.unsupported",
    ),
    // Kafka Streams overrides these too.
    (
        Consumer,
        Ignored,
        "group.id allow.auto.create.topics partition.assignment.strategy key.deserializer value.deserializer",
    ),
    (Producer, Ignored, "key.serializer value.serializer"),
    (Consumer, Only(&["false"], SAFETY), "enable.auto.commit"),
    // Millbeck speaks the classic protocol, to which the broker converts an empty streams group.
    (Consumer, Only(&["classic", "streams"], SAFETY), "group.protocol"),
    (
        Producer,
        Own,
        "transaction.timeout.ms delivery.timeout.ms max.request.size buffer.memory linger.ms",
    ),
    (Producer, Same, "batch.size compression.type retries max.in.flight.requests.per.connection"),
    (
        Producer,
        Ignored,
        "max.block.ms metadata.max.idle.ms buffer.memory.allocation.strategy compression.gzip.level \
         compression.lz4.level compression.zstd.level partitioner.adaptive.partitioning.enable \
         partitioner.availability.timeout.ms partitioner.rack.aware",
    ),
    (Producer, Only(&["all", "-1"], SAFETY), "acks"),
    (Producer, Only(&["true"], SAFETY), "enable.idempotence"),
    (Producer, Only(&["false"], SAFETY), "transaction.two.phase.commit.enable"),
    (Producer, Refused("Millbeck makes one for each member of the group"), "transactional.id"),
    (Producer, Class(&[], "route the records with `Sink::partitioner`"), "partitioner.class"),
    (
        Producer,
        Only(&["false"], "route the records with `Sink::partitioner`"),
        "partitioner.ignore.keys",
    ),
    (Admin, Ignored, "retries"),
    (Admin, Refused("give the brokers in bootstrap.servers"), "bootstrap.controllers"),
];

/// The keys of Confluent's serdes that are passed on to the schema registry's client.
pub(super) const REGISTRY_KEYS: &str = "basic.auth.credentials.source basic.auth.user.info \
    bearer.auth.credentials.source bearer.auth.token bearer.auth.issuer.endpoint.url bearer.auth.client.id \
    bearer.auth.client.secret bearer.auth.scope bearer.auth.logical.cluster bearer.auth.identity.pool.id \
    auto.register.schemas use.latest.version use.schema.id normalize.schemas key.subject.name.strategy \
    value.subject.name.strategy key.schema.id.serializer value.schema.id.serializer";

/// Apache Kafka's topic settings, which can follow the prefix `topic.`. A vendor's broker may know more.
pub(super) const TOPIC_KEYS: &str = "cleanup.policy compression.type compression.gzip.level compression.lz4.level \
    compression.zstd.level delete.retention.ms file.delete.delay.ms flush.messages flush.ms index.interval.bytes \
    local.retention.bytes local.retention.ms max.compaction.lag.ms max.message.bytes message.timestamp.after.max.ms \
    message.timestamp.before.max.ms message.timestamp.type min.cleanable.dirty.ratio min.compaction.lag.ms \
    min.insync.replicas preallocate remote.storage.enable retention.bytes retention.ms segment.bytes \
    segment.index.bytes segment.jitter.ms segment.ms unclean.leader.election.enable";

/// librdkafka properties that Millbeck sets itself, with their aliases.
pub(super) const RESERVED: &str = "group.id group.instance.id group.protocol group.protocol.type enable.auto.commit \
    auto.commit.enable enable.auto.offset.store isolation.level auto.offset.reset enable.partition.eof \
    session.timeout.ms heartbeat.interval.ms partition.assignment.strategy transactional.id transaction.timeout.ms \
    acks request.required.acks enable.idempotence delivery.report.only.error message.max.bytes message.timeout.ms \
    delivery.timeout.ms allow.auto.create.topics";
