//! `ConfigBuilder`, which collects settings as text under Kafka Streams' keys, and then checks and parses
//! them into a `Config`. The defaults are in its `read` method.
//!
//! `Config::placement` has the settings for assigning tasks to instances.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use millbeck_auth::{FetchToken, OAuthToken, RegistrySettings, token_source};
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind, check_name};
use millbeck_processor::task::{Partitioners, TaskSettings};
use millbeck_processor::topology::OffsetReset;
use millbeck_processor::{CallOutcome, ErrorPolicy, ProcessorCall, Wrapper};
use millbeck_wire::Settings;

use super::keys::{self, PREFIXES, RAW_PREFIX, Rule, TAG_PREFIX, TOPIC_PREFIX};
use super::values::{INT, Mistakes, Properties};
use super::{
    Client, Config, Connector, Guarantee, MemoryBudget, Rules, classes, clients, file, path, sasl,
};
use crate::base::environment::Real;
use crate::observe::{RestoreListener, RestoreProgress, State, StateListener};

const GUARANTEES: [(&str, Guarantee); 4] = [
    ("at_least_once", Guarantee::AtLeastOnce),
    ("exactly_once_v2", Guarantee::ExactlyOnce),
    // Kafka Streams 3 has these too, with the same results.
    ("exactly_once", Guarantee::ExactlyOnce),
    ("exactly_once_beta", Guarantee::ExactlyOnce),
];
const BOOLEANS: [(&str, bool); 2] = [("true", true), ("false", false)];
const RESETS: [(&str, OffsetReset); 3] = [
    ("earliest", OffsetReset::Earliest),
    ("latest", OffsetReset::Latest),
    ("none", OffsetReset::Fail),
];

fn name_of<T: PartialEq>(value: T, names: &[(&'static str, T)]) -> &'static str {
    names.iter().find(|(_, other)| *other == value).map_or("", |(name, _)| name)
}

/// Collects settings. A later one replaces an earlier one, and [`build`](Self::build) checks them all.
///
/// Each typed method sets the key that its documentation names. `docs/configuration.md` lists every key.
#[derive(Clone, Default)]
#[must_use]
pub struct ConfigBuilder {
    properties: Properties,
    /// Kept apart from `properties`, because a path need not be valid UTF-8.
    state_dir: Option<PathBuf>,
    connector: Option<Arc<dyn Connector>>,
    error_policy: ErrorPolicy,
    wrapper: Option<Wrapper>,
    restore_listener: Option<RestoreListener>,
    state_listener: Option<StateListener>,
    fetch_token: Option<FetchToken>,
}

impl ConfigBuilder {
    /// Takes the settings in a Kafka Streams `.properties` file.
    pub fn properties_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(file::read(path.as_ref())?
            .iter()
            .fold(self, |builder, (key, value)| builder.set(key, value)))
    }

    /// Sets a key as a `.properties` file would.
    pub fn set(mut self, key: &str, value: impl fmt::Display) -> Self {
        let value = value.to_string().trim().to_owned();
        if key == "state.dir" {
            return self.state_dir(value);
        }
        self.properties.insert(key.to_owned(), value);
        self
    }

    /// Removes a key, which must be spelled as it was set. Use this for a key of your own in a file that
    /// Java reads too, or for one that names a Java class whose work the Rust code does.
    pub fn unset(mut self, key: &str) -> Self {
        self.state_dir.take_if(|_| key == "state.dir");
        self.properties.remove(key);
        self
    }

    /// Sets a key for every client, and removes its prefixed forms (such as `consumer.<key>`), which would
    /// override it.
    fn set_for_all(mut self, key: &str, value: impl fmt::Display) -> Self {
        for (prefix, _) in PREFIXES {
            self.properties.remove(&format!("{prefix}{key}"));
        }
        self.set(key, value)
    }

    /// Passes a property straight to every librdkafka client, as `librdkafka.<key>` does. `build` refuses
    /// the properties that Millbeck's guarantees rest on. Records then go through librdkafka too, as with
    /// `client.path=librdkafka`.
    pub fn librdkafka(self, key: &str, value: impl fmt::Display) -> Self {
        self.set(&format!("{RAW_PREFIX}{key}"), value)
    }

    /// `bootstrap.servers`: `host:port` pairs, separated by commas.
    pub fn bootstrap_servers(self, servers: &str) -> Self {
        self.set_for_all("bootstrap.servers", servers)
    }

    pub(crate) fn connector(self, connector: Arc<dyn Connector>) -> Self {
        Self { connector: Some(connector), ..self }
    }

    /// `processing.guarantee`. The default is exactly once.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        self.set("processing.guarantee", name_of(guarantee, &GUARANTEES))
    }

    /// `commit.interval.ms`. The default is 100 ms exactly once, and 30 s at least once.
    pub fn commit_interval(self, interval: Duration) -> Self {
        self.set("commit.interval.ms", interval.as_millis())
    }

    /// `state.dir`. Each instance needs its own.
    pub fn state_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(path.into()), ..self }
    }

    /// `replication.factor` of internal topics. By default they have at least the inputs'.
    pub fn replication_factor(self, replicas: u16) -> Self {
        self.set("replication.factor", replicas)
    }

    /// `session.timeout.ms`: how long a silent instance keeps its tasks. The default is 10 s.
    pub fn session_timeout(self, timeout: Duration) -> Self {
        self.set_for_all("session.timeout.ms", timeout.as_millis())
    }

    /// `group.instance.id`: a name that stays the instance's through a restart. If it is back within
    /// its session timeout, it keeps its tasks.
    pub fn instance_id(self, id: &str) -> Self {
        self.set_for_all("group.instance.id", id)
    }

    /// `num.standby.replicas`: how many other instances keep a copy of each task's state. The default is 0.
    pub fn standby_replicas(self, replicas: usize) -> Self {
        self.set("num.standby.replicas", replicas)
    }

    /// `client.tag.zone`. A task's standbys go to other zones than its own.
    pub fn zone(self, zone: &str) -> Self {
        self.set(&format!("{TAG_PREFIX}zone"), zone)
    }

    /// `application.server`: the `host:port` at which the other instances can reach this one.
    pub fn application_server(self, address: impl fmt::Display) -> Self {
        self.set("application.server", address)
    }

    /// `transaction.timeout.ms`. The default is 10 s, or twice the commit interval if that is more.
    pub fn transaction_timeout(self, timeout: Duration) -> Self {
        self.set_for_all("transaction.timeout.ms", timeout.as_millis())
    }

    /// `max.task.idle.ms`: how long a task with input waits for another of its partitions that has
    /// none. It always waits for records that are on the broker, unless this is `None`. The default is 0.
    pub fn max_task_idle(self, idle: Option<Duration>) -> Self {
        self.set("max.task.idle.ms", idle.map_or("-1".into(), |idle| idle.as_millis().to_string()))
    }

    /// `stream.time.idle.ms`: once no record has come for `idle` and no input is behind, time goes on
    /// with the wall clock, so that timers fire and the last windows close on a quiet night. A record
    /// that then comes with an earlier timestamp can be late. By default only records move time.
    pub fn advance_time_when_idle(self, idle: Duration) -> Self {
        self.set("stream.time.idle.ms", idle.as_millis())
    }

    /// `trust.future.timestamps`: with `true`, a timestamp ahead of the wall clock moves time like any
    /// other, and so can make every other record late. It is for simulations with made-up times.
    pub fn trust_future_timestamps(self, trust: bool) -> Self {
        self.set("trust.future.timestamps", trust)
    }

    /// `auto.offset.reset`, for sources that do not set their own. Without it a first start is at the
    /// earliest offset, and records that were deleted unread are an error.
    pub fn offset_reset(self, reset: OffsetReset) -> Self {
        self.set_for_all("auto.offset.reset", name_of(reset, &RESETS))
    }

    /// `false` turns every record cache off, as `statestore.cache.max.bytes=0` does.
    pub fn record_cache(self, enabled: bool) -> Self {
        self.set("statestore.cache.max.bytes", u8::from(enabled))
    }

    /// `memory.budget.bytes`: what the instance may hold in store writes, redb's cache, and records
    /// on their way in and out, however many tasks and stores it has. The default is 256 MiB.
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.set("memory.budget.bytes", bytes)
    }

    /// `checkpoint.max.replay.records`: the most changelog records that a task replays into its file
    /// after a crash. The default is a million.
    pub fn max_replay_records(self, records: usize) -> Self {
        self.set("checkpoint.max.replay.records", records)
    }

    /// What to do about bad records. The default is to stop. It replaces the exception handlers that
    /// have been set, and one that is set later overrides it for its kind of error.
    pub fn error_policy(self, error_policy: ErrorPolicy) -> Self {
        let keys = classes::HANDLERS.iter().map(|(key, ..)| *key);
        Self { error_policy, ..keys.fold(self, Self::unset) }
    }

    /// Puts `wrapper` around every call of every processor, the DSL's included, for timing or logging. It
    /// replaces Java's `processor.wrapper.class`. [`ProcessorCall`] has an example.
    pub fn processor_wrapper(
        self,
        wrapper: impl Fn(ProcessorCall<'_>) -> CallOutcome + Send + Sync + 'static,
    ) -> Self {
        Self { wrapper: Some(Wrapper(Arc::new(wrapper))), ..self.unset("processor.wrapper.class") }
    }

    /// Adds to `partitioners`: how a topic is partitioned, if not as Java's producer does it. Millbeck
    /// writes a sink's topic or a repartition topic in that way. `topic` is its full name.
    pub fn partitioner(self, topic: &str, partitioner: Partitioner) -> Self {
        let others = self.properties.get(Partitioners::KEY).cloned().unwrap_or_default();
        self.set(Partitioners::KEY, format!("{others},{topic}:{}", partitioner.name()))
    }

    /// `errors.dead.letter.queue.topic.name`: where the policy's dead letters go. It must exist.
    pub fn dead_letter_topic(self, topic: &str) -> Self {
        self.set("errors.dead.letter.queue.topic.name", topic)
    }

    /// Sets `sasl.mechanism=OAUTHBEARER`, with `fetch` as the source of tokens. `fetch` is called again
    /// well before a token expires, and 10 s after a failure.
    pub fn oauth_tokens<F>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = anyhow::Result<OAuthToken>> + Send + 'static,
    {
        Self {
            fetch_token: Some(token_source(fetch)),
            ..self.set_for_all("sasl.mechanism", "OAUTHBEARER")
        }
    }

    /// Calls `listener` when each store's restore begins and ends, and about twice a second in between. The
    /// listener runs on a tokio worker, so it should not block.
    pub fn restore_listener(
        self,
        listener: impl Fn(&RestoreProgress) + Send + Sync + 'static,
    ) -> Self {
        Self { restore_listener: Some(Arc::new(listener)), ..self }
    }

    /// Calls `listener` with the old and the new [`State`] at each change. A state that passes at once may
    /// be left out. The listener runs on a tokio worker, so it should not block.
    pub fn state_listener(self, listener: impl Fn(State, State) + Send + Sync + 'static) -> Self {
        Self { state_listener: Some(Arc::new(listener)), ..self }
    }

    /// Checks the settings. The error lists every mistake, and for an unknown key the nearest real one.
    pub fn build(self) -> Result<Config, Error> {
        let mut mistakes = Mistakes::default();
        let mut ignored = Vec::new();
        for (key, value) in &self.properties {
            match keys::check(key, value) {
                Ok(Rule::Ignored) => ignored.push(key.clone()),
                Ok(_) => {}
                Err(mistake) => mistakes.add(mistake),
            }
        }
        let config = self.read(&mut mistakes);
        check_together(&config, &mut mistakes);
        if !mistakes.0.is_empty() {
            return Err(Error::new(
                ErrorKind::Config,
                format!("the configuration is wrong: {}", mistakes.0.join("; ")),
            ));
        }
        if !ignored.is_empty() {
            tracing::info!("these settings have no effect in Millbeck: {}", ignored.join(", "));
        }
        Ok(config)
    }

    /// Parses every setting, or takes its default. Invalid values are added to `read`.
    fn read(self, read: &mut Mistakes) -> Config {
        let all = &self.properties;
        let selected = Client::ALL.map(|client| client.select(all));
        let (consumer, producer) =
            (&selected[Client::MainConsumer as usize], &selected[Client::Producer as usize]);

        let mut task = TaskSettings::new(all.get("application.id").map_or("", String::as_str));
        (task.error_policy, task.wrapper) = (self.error_policy, self.wrapper);
        task.dead_letter_topic = all.get("errors.dead.letter.queue.topic.name").cloned();
        if let Some(Err(mistake)) =
            task.dead_letter_topic.as_ref().map(|it| check_name("dead-letter topic", it))
        {
            read.add(mistake);
        }
        if task.error_policy.wants_dead_letters() && task.dead_letter_topic.is_none() {
            read.add("dead letters need errors.dead.letter.queue.topic.name".into());
        }
        classes::apply(all, &mut task, read);
        task.max_record_bytes =
            read.size(producer, "max.request.size", 1000..=1_000_000_000, task.max_record_bytes);
        // A record that does not fit the producer's queue could never be sent.
        let queue = read.size(producer, "buffer.memory", 1024..=i64::MAX, usize::MAX);
        task.max_record_bytes = task.max_record_bytes.min(queue / 1024 * 1024);
        if let Some(idle) = read.number(all, "max.task.idle.ms", -1..=i64::MAX) {
            task.max_idle = u64::try_from(idle).ok().map(Duration::from_millis);
        }
        let idle = read.number(all, "stream.time.idle.ms", -1..=i64::MAX);
        task.idle_advance =
            idle.and_then(|idle| u64::try_from(idle).ok()).map(Duration::from_millis);
        task.trusts_future_timestamps =
            read.choice(all, "trust.future.timestamps", &BOOLEANS).unwrap_or(false);
        task.errors_quote_records =
            read.choice(all, "errors.log.include.messages", &BOOLEANS).unwrap_or(false);
        let partitioners = all.get(Partitioners::KEY).map(|list| list.parse());
        task.partitioners = partitioners
            .and_then(|it| it.map_err(|mistake| read.add(mistake)).ok())
            .unwrap_or_default();
        let cache_keys = ["statestore.cache.max.bytes", "cache.max.bytes.buffering"];
        task.record_cache =
            cache_keys.iter().find_map(|key| read.number(all, key, 0..=i64::MAX)) != Some(0);

        let guarantee = read.choice(all, "processing.guarantee", &GUARANTEES).unwrap_or_default();
        let exactly_once = guarantee == Guarantee::ExactlyOnce;
        task.is_exactly_once = exactly_once;
        let isolation = [("read_committed", true), ("read_uncommitted", false)];
        let session_timeout = read.millis(consumer, "session.timeout.ms", 1, 10_000);
        let heartbeat = (session_timeout.as_millis() as u64 / 3).clamp(1, 500);
        // A Kafka Streams instance with the same settings stays in the group for a session timeout after it
        // has stopped, so wait longer than that to join.
        let join = (session_timeout.as_millis() as u64 + 15_000).max(60_000);
        let commit_interval =
            read.millis(all, "commit.interval.ms", 0, if exactly_once { 100 } else { 30_000 });
        let transaction = (2 * commit_interval.as_millis() as u64).clamp(10_000, INT as u64);
        let kafka_dir =
            || self.connector.is_none().then(|| std::env::temp_dir().join("kafka-streams"));
        let topic_config = all.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(TOPIC_PREFIX)?.to_owned(), value.clone()))
        });
        let optimization = all
            .get("topology.optimization")
            .and_then(|text| text.parse().map_err(|error: Error| read.add(error.to_string())).ok());
        let names = |key| {
            let listed = all.get(key).into_iter().flat_map(|list| list.split_terminator(','));
            listed.map(|name| name.trim().to_owned()).collect()
        };
        task.unchecked_stores = names("unchecked.stores");
        // Java's -1 sets no limit, which leaves that of the memory budget.
        let uncommitted = read.number(all, "statestore.uncommitted.max.bytes", -1..=i64::MAX);
        // 5 gives a thread about a third of an ordinary one's share of a busy core.
        let nicer_by = read.size(all, "threads.nice", 0..=19, 5) as i32;
        let (clients, bearer) = clients::translate_all(&selected, self.fetch_token.as_ref(), read);
        let of_registry = all.iter().filter(|(key, _)| keys::is_for_registry(key));
        let of_registry = of_registry.map(|(key, value)| (key.clone(), value.clone()));
        Config {
            task,
            optimization,
            guarantee,
            read_committed: read.choice(consumer, "isolation.level", &isolation).unwrap_or(true),
            offset_reset: read.choice(consumer, "auto.offset.reset", &RESETS),
            accepted_losses: names(super::ACCEPTED_LOSSES),
            state_dir: self.state_dir.or_else(kafka_dir),
            replication_factor: read
                .number(all, "replication.factor", -1..=i16::MAX.into())
                .map_or(-1, |n| n as i32),
            topic_config: topic_config.collect(),
            orphaned_topics: names("orphaned.topics"),
            group_instance_id: consumer.get("group.instance.id").cloned(),
            server: all.get("application.server").filter(|it| !it.is_empty()).cloned(),
            tags: tags(all, read),
            placement: Rules {
                standbys: read.size(all, "num.standby.replicas", 0..=INT, 0),
                acceptable_lag: read.size(all, "acceptable.recovery.lag", 0..=i64::MAX, 10_000)
                    as u64,
                max_warmups: read.size(all, "max.warmup.replicas", 1..=INT, 2),
            },
            state_listener: self.state_listener,
            cleanup_delay: read.millis(all, "state.cleanup.delay.ms", 0, 600_000),
            join_timeout: read.millis(all, "group.join.timeout.ms", 1, join),
            budget: MemoryBudget(read.size(
                all,
                "memory.budget.bytes",
                MemoryBudget::LEAST.0 as i64..=i64::MAX,
                MemoryBudget::DEFAULT.0,
            )),
            verify_state: read.choice(all, "state.verify.on.open", &BOOLEANS).unwrap_or(true),
            restore_listener: self.restore_listener,
            window_changelog_margin: Duration::from_millis(
                read.number(all, "windowstore.changelog.additional.retention.ms", 0..=i64::MAX)
                    .map_or(86_400_000, i64::unsigned_abs),
            ),
            uncommitted_max_bytes: uncommitted
                .map_or(64 << 20, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX)),
            max_replay_records: read.size(
                all,
                "checkpoint.max.replay.records",
                1..=i64::MAX,
                1_000_000,
            ),
            commit_interval,
            linger: read.millis(producer, "linger.ms", 0, 20),
            checkpoint_interval: read.millis(all, "checkpoint.interval.ms", 0, 60_000),
            purge_interval: read.millis(all, "repartition.purge.interval.ms", 0, 30_000),
            topic_check_interval: read.millis(all, "topics.check.interval.ms", 1, 10_000),
            heartbeat_interval: read.millis(consumer, "heartbeat.interval.ms", 1, heartbeat),
            session_timeout,
            transaction_timeout: read.millis(producer, "transaction.timeout.ms", 1000, transaction),
            delivery_timeout: read.millis(producer, "delivery.timeout.ms", 1000, 120_000),
            start_timeout: read.millis(all, "start.timeout.ms", 1, 15_000),
            close_timeout: read.millis(all, "close.timeout.ms", 1, 30_000),
            client_path: path::choose(all, (&selected, &clients), read),
            max_fetched_batch_bytes: read.size(
                all,
                "fetch.max.batch.bytes",
                1 << 20..=INT,
                Settings::MAX_BATCH_BYTES,
            ),
            clients,
            connector: self.connector,
            nicer_by,
            environment: Arc::new(Real { nicer_by }),
            bearer,
            // The registry's client may log in as the brokers' clients do.
            registry: RegistrySettings(of_registry.chain(sasl::credentials(consumer)).collect()),
            tokens: None,
        }
    }
}

/// The tags that `rack.aware.assignment.tags` lists, or without that all of them.
fn tags(all: &Properties, mistakes: &mut Mistakes) -> Properties {
    let tag = |(key, value): (&String, &String)| {
        Some((key.strip_prefix(TAG_PREFIX)?.into(), value.clone()))
    };
    let mut tags: Properties = all.iter().filter_map(tag).collect();
    if let Some(listed) = all.get("rack.aware.assignment.tags").filter(|list| !list.is_empty()) {
        let listed = Vec::from_iter(listed.split(',').map(str::trim));
        for name in listed.iter().filter(|name| !tags.contains_key(**name)) {
            mistakes.add(format!("rack.aware.assignment.tags needs {TAG_PREFIX}{name}"));
        }
        tags.retain(|name, _| listed.contains(&name.as_str()));
    }
    tags
}

fn is_address(text: &str) -> bool {
    text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && !host.contains(['/', '@', ' ']) && port.parse::<u16>().is_ok()
    })
}

/// Checks for required settings, and for settings that contradict each other.
fn check_together(config: &Config, mistakes: &mut Mistakes) {
    let exactly_once = config.guarantee == Guarantee::ExactlyOnce;
    let rules = [
        (config.application_id().is_empty(), "application.id is missing"),
        (
            config.connector.is_none() && config.bootstrap_servers().is_empty(),
            "bootstrap.servers is missing",
        ),
        (
            config.state_dir.as_ref().is_some_and(|dir| dir.as_os_str().is_empty()),
            "state.dir is empty",
        ),
        (
            config.server.as_deref().is_some_and(|server| !is_address(server)),
            "application.server must be host:port",
        ),
        (
            config.replication_factor == 0,
            "replication.factor must be 1 or more, or -1 for the broker's default",
        ),
        (
            config.heartbeat_interval >= config.session_timeout,
            "heartbeat.interval.ms must be less than session.timeout.ms",
        ),
        (
            exactly_once && !config.read_committed,
            "exactly_once_v2, the default, needs isolation.level=read_committed: to read aborted records too, \
             set processing.guarantee=at_least_once",
        ),
        (
            exactly_once && config.commit_interval >= config.transaction_timeout,
            "commit.interval.ms must be less than transaction.timeout.ms, or every transaction would time out",
        ),
    ];
    rules
        .iter()
        .filter(|(broken, _)| *broken)
        .for_each(|(_, rule)| mistakes.add((*rule).to_owned()));
    if let (false, Err(mistake)) =
        (config.application_id().is_empty(), check_name("application.id", config.application_id()))
    {
        mistakes.add(mistake);
    }
}

// `Debug` shows no settings: until they are checked, even a key may be part of a secret.
millbeck_core::debug_by_name!(ConfigBuilder);
