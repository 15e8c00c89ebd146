//! An application's settings, from code or from a Kafka Streams `.properties` file.
//!
//! - `builder` collects and parses the settings, with the helpers in `values`. `file` reads a `.properties`
//!   file.
//! - `table` lists every key, and `keys` checks a key against that list.
//! - `clients`, `security` and `sasl` translate Java's client settings to librdkafka's, and `tokens` shares
//!   OAuth tokens among the clients.
//! - `classes` translates the settings that name Java classes.
//! - `path` chooses the client for records, and `budget` divides the memory budget.

mod budget;
mod builder;
mod classes;
mod clients;
mod file;
#[cfg(feature = "harness")]
pub(crate) mod fuzz;
mod keys;
mod path;
mod sasl;
mod security;
mod table;
mod tokens;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millbeck_auth::RegistrySettings;
use millbeck_core::Optimization;
use millbeck_processor::task::TaskSettings;
use millbeck_processor::topology::OffsetReset;

pub(crate) use self::budget::MemoryBudget;
pub use self::builder::ConfigBuilder;
pub(crate) use self::clients::Client;
pub(crate) use self::path::ClientPath;
pub(crate) use self::security::NO_CIPHER_BEFORE_1_3;
pub(crate) use self::tokens::Tokens;
use crate::base::environment::Environment;
use crate::cluster::{Cluster, ProducerSpec, Purpose};
use crate::observe::{RestoreListener, StateListener};

/// The key that lists the topics whose lost records or offsets the application is to go on without.
pub(crate) const ACCEPTED_LOSSES: &str = "accept.loss.in";

/// Makes connections to a cluster that stands in for Kafka.
pub(crate) trait Connector: Send + Sync {
    fn connect(&self, config: &Arc<Config>) -> Arc<dyn Cluster>;
}

/// The name of the topic through which the application's instances coordinate.
pub(crate) fn control_topic(config: &Config) -> String {
    control_topic_of(config.application_id())
}

pub(crate) fn control_topic_of(application_id: &str) -> String {
    format!("{application_id}-millbeck-control")
}

/// The settings for assigning tasks and their standbys to instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    /// `num.standby.replicas`.
    pub standbys: usize,
    /// `acceptable.recovery.lag`.
    pub acceptable_lag: u64,
    /// `max.warmup.replicas`.
    pub max_warmups: usize,
}

/// What a crash can do to results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guarantee {
    /// No record is lost, but after a failure some are processed again, and so counted again.
    AtLeastOnce,
    /// Output, changelogs and offsets commit in one transaction. Readers of the output must use
    /// `isolation.level=read_committed`. The default.
    #[default]
    ExactlyOnce,
}

/// Checked settings, ready for [`Application::start`](crate::Application::start).
#[derive(Clone)]
pub struct Config {
    pub(crate) task: TaskSettings,
    pub(crate) connector: Option<Arc<dyn Connector>>,
    pub(crate) client_path: ClientPath,
    /// The most bytes that a fetched record batch may have on the batch path, once it is decompressed.
    pub(crate) max_fetched_batch_bytes: usize,
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) guarantee: Guarantee,
    pub(crate) read_committed: bool,
    /// `auto.offset.reset`. With `None`, a first start is at the earliest offset, and records that were
    /// deleted unread are an error.
    pub(crate) offset_reset: Option<OffsetReset>,
    pub(crate) accepted_losses: BTreeSet<String>,
    /// `None` asks for a temporary directory.
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) replication_factor: i32,
    pub(crate) topic_config: BTreeMap<String, String>,
    pub(crate) orphaned_topics: BTreeSet<String>,
    pub(crate) group_instance_id: Option<String>,
    pub(crate) server: Option<String>,
    pub(crate) tags: BTreeMap<String, String>,
    /// The settings for assigning tasks to instances.
    pub(crate) placement: Rules,
    pub(crate) state_listener: Option<StateListener>,
    pub(crate) cleanup_delay: Duration,
    pub(crate) join_timeout: Duration,
    pub(crate) budget: MemoryBudget,
    pub(crate) optimization: Option<Optimization>,
    pub(crate) verify_state: bool,
    /// What the threads that fetch and produce add to their nice value.
    pub(crate) nicer_by: i32,
    pub(crate) restore_listener: Option<RestoreListener>,
    pub(crate) window_changelog_margin: Duration,
    pub(crate) uncommitted_max_bytes: usize,
    pub(crate) max_replay_records: usize,
    pub(crate) commit_interval: Duration,
    pub(crate) linger: Duration,
    pub(crate) checkpoint_interval: Duration,
    pub(crate) purge_interval: Duration,
    pub(crate) topic_check_interval: Duration,
    pub(crate) heartbeat_interval: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) transaction_timeout: Duration,
    pub(crate) delivery_timeout: Duration,
    pub(crate) start_timeout: Duration,
    pub(crate) close_timeout: Duration,
    bearer: sasl::Bearer,
    registry: RegistrySettings,
    /// The OAuth tokens, if the clients log in with them. `None` until `for_this_runtime` is called.
    pub(crate) tokens: Option<Arc<Tokens>>,
    /// Each client's properties under librdkafka's names, indexed by `Client`.
    clients: [BTreeMap<String, String>; Client::ALL.len()],
}

impl Config {
    /// Starts the settings of the application with this `application.id`, which names its consumer
    /// group and prefixes its internal topics.
    pub fn builder(application_id: &str) -> ConfigBuilder {
        ConfigBuilder::default().set("application.id", application_id)
    }

    /// The `application.id`.
    pub fn application_id(&self) -> &str {
        &self.task.application_id
    }

    /// The `processing.guarantee`.
    pub fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    /// The `topology.optimization`, to build a topology of the DSL with.
    pub fn optimization(&self) -> Optimization {
        self.optimization.unwrap_or_default()
    }

    /// The `application.server`.
    pub fn application_server(&self) -> Option<&str> {
        self.server.as_deref()
    }

    /// Binds the fetching of OAuth tokens, if there is any, to the current tokio runtime.
    pub(crate) fn for_this_runtime(self) -> Self {
        let sasl::Bearer { fetch, extensions } = self.bearer.clone();
        Self { tokens: fetch.map(|fetch| Arc::new(Tokens::new(fetch, extensions))), ..self }
    }

    pub(crate) fn client_properties(&self, client: Client) -> &BTreeMap<String, String> {
        &self.clients[client as usize]
    }

    pub(crate) fn bootstrap_servers(&self) -> &str {
        self.client_properties(Client::Admin).get("bootstrap.servers").map_or("", String::as_str)
    }

    /// Whether a consumer with this purpose skips aborted records.
    pub(crate) fn reads_committed(&self, purpose: Purpose) -> bool {
        self.read_committed || !matches!(purpose, Purpose::Input { .. })
    }

    /// How long a record's delivery may take. In a transaction, that is the transaction's timeout.
    pub(crate) fn producer_timeout(&self, spec: &ProducerSpec) -> Duration {
        if spec.transactional_id.is_some() {
            self.transaction_timeout
        } else {
            self.delivery_timeout
        }
    }

    /// The bound on one request for metadata or offsets: `request.timeout.ms`, within `start.timeout.ms`.
    /// The caller decides whether to ask again.
    pub(crate) fn request_timeout(&self) -> Duration {
        let configured = self.client_properties(Client::Admin).get("socket.timeout.ms");
        let millis = configured.and_then(|millis| millis.parse().ok()).unwrap_or(5000);
        self.start_timeout.min(Duration::from_millis(millis))
    }
}

impl AsRef<RegistrySettings> for Config {
    fn as_ref(&self) -> &RegistrySettings {
        &self.registry
    }
}

// Client properties hold secrets, so only their keys are shown.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client_keys: Vec<Vec<&String>> =
            self.clients.iter().map(|client| client.keys().collect()).collect();
        f.debug_struct("Config")
            .field("task", &self.task)
            .field("bootstrap_servers", &self.bootstrap_servers())
            .field("client_path", &self.client_path)
            .field("guarantee", &self.guarantee)
            .field("commit_interval", &self.commit_interval)
            .field("memory_budget", &self.budget.0)
            .field("state_dir", &self.state_dir)
            .field("replication_factor", &self.replication_factor)
            .field("session_timeout", &self.session_timeout)
            .field("transaction_timeout", &self.transaction_timeout)
            .field("topic_config", &self.topic_config)
            .field("client_keys", &client_keys)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
