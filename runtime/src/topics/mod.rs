//! Plans, creates, validates and watches the application's topics. `Topics` is the latest view of them.
//!
//! - `plan` derives the tasks and the internal topics from the topology and the partition counts.
//! - `creation` creates the internal topics, and `settings` checks and interprets topic settings.
//! - `partitioning` checks that equal keys reach the same task.
//! - `adoption` detects internal topics that a wrong name would leave behind.
//! - `stored_rows` checks that the serdes can read what the stores hold.
//! - `context` defines `AppContext`, which the higher layers share.
//!
//! The *control topic* is the internal topic through which the application's instances coordinate.

pub(crate) mod adoption;
mod context;
mod creation;
pub(crate) mod partitioning;
pub(crate) mod plan;
mod settings;
pub(crate) mod stored_rows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::partitioner::hash_key;
use millbeck_core::{Error, ErrorKind, TopicPartition};
use millbeck_processor::topology::{Destination, Subscription, Topology};
use tokio::time::sleep;

pub(crate) use self::context::AppContext;
use self::settings::check_settings;
use crate::cluster::{
    Cluster, Result, SECOND_LOOK, TopicConfig, TopicInfo, TopicSpec, is_transient,
};
use crate::config::{Config, control_topic};
use crate::topics::plan::{Counts, InternalTopic, TopicPlan, internal_names, named_topics};

type Found = BTreeMap<String, TopicInfo>;

/// The application's topics as they were found on the cluster, and the tasks and internal topics that
/// follow from them (`plan`).
pub(crate) struct Topics {
    pub plan: Arc<TopicPlan>,
    found: Found,
    /// The broker's settings for the internal topics, the sinks, and the topics that stores are restored
    /// from.
    configs: BTreeMap<String, TopicConfig>,
    /// A random id, unique to this process, that is used when the broker provides no topic ids.
    stand_in_id: u128,
}

impl Topics {
    /// Describes and validates the user's topics and the existing internal ones. Writes nothing. Given a
    /// `previous` result, this also fails if a needed topic has been deleted since.
    pub async fn look(
        cluster: &dyn Cluster,
        topology: &Topology,
        config: &Config,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let mut found = survey(cluster, topology, config, previous).await?;
        if let Some(previous) = previous {
            // Ignore changes to the control topic: `ensure_control` creates it again while the tasks run.
            found.extend(
                previous.found.get_key_value(&control_topic(config)).map(|(k, v)| (k.clone(), *v)),
            );
            if found == previous.found {
                return Ok(Self {
                    plan: previous.plan.clone(),
                    found,
                    configs: previous.configs.clone(),
                    stand_in_id: previous.stand_in_id,
                });
            }
            previous.check_successor(&found, topology, config)?;
        }
        let plan = TopicPlan::plan(topology, config, &external_counts(&found, topology, config)?)?;
        let stand_in_id =
            previous.map_or_else(|| config.environment.fresh_uuid().as_u128(), |it| it.stand_in_id);
        let mut topics =
            Self { plan: Arc::new(plan), found, configs: BTreeMap::new(), stand_in_id };
        topics.validate(cluster).await?;
        for topic in topology.all_stores().filter_map(|store| store.followed_topic()) {
            match configs_of(cluster, vec![topic.to_owned()]).await {
                Ok(config) => topics.configs.extend(config),
                Err(error) if is_transient(&error) => return Err(error),
                // The application may be allowed to read a topic but not to describe its settings.
                Err(error) => tracing::warn!("assuming the default delete.retention.ms: {error}"),
            }
        }
        // The same goes for the topics that it writes. Those whose settings are denied are left out.
        let destinations = topology.sub_topologies().iter().flat_map(|sub| &sub.destinations);
        let mut sinks =
            BTreeSet::from_iter(destinations.filter_map(|destination| match destination {
                Destination::Topic(topic) => Some(topic.clone()),
                _ => None,
            }));
        sinks.extend(config.task.dead_letter_topic.clone());
        if !sinks.is_empty() {
            match cluster.topic_configs(Vec::from_iter(sinks)).await {
                Err(error) if is_transient(&error) => return Err(error),
                configs => topics.configs.extend(configs.unwrap_or_default()),
            }
        }
        Ok(topics)
    }

    /// Checks the partition counts and the settings of the internal topics that exist.
    async fn validate(&mut self, cluster: &dyn Cluster) -> Result<()> {
        let internal = &self.plan.internal;
        internal.iter().try_for_each(|topic| check_partitions(topic, &self.found))?;
        let names = internal.iter().map(|topic| &topic.spec.name);
        let unread =
            |name: &&String| self.found.contains_key(*name) && !self.configs.contains_key(*name);
        let unread = Vec::from_iter(names.filter(unread).cloned());
        if !unread.is_empty() {
            self.configs.extend(configs_of(cluster, unread).await?);
        }
        internal.iter().try_for_each(|topic| check_settings(topic, &self.configs))
    }

    /// The internal topics that do not exist.
    pub fn missing(&self) -> impl Iterator<Item = &TopicSpec> {
        let specs = self.plan.internal.iter().map(|topic| &topic.spec);
        specs.filter(|spec| !self.found.contains_key(&spec.name))
    }

    /// Fails, with a transient error, if an internal topic is still missing. Call this after creating the
    /// topics, since a broker may not have heard of them yet.
    pub fn expect_all(&self) -> Result<()> {
        self.missing().next().map_or(Ok(()), |spec| Err(not_visible(&spec.name)))
    }

    pub async fn create_missing(&mut self, cluster: &dyn Cluster, config: &Config) -> Result<()> {
        let missing = Vec::from_iter(self.missing().cloned());
        if missing.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(missing.iter().map(|spec| spec.name.clone()));
        tracing::info!("creating the internal topics {}", names.join(", "));
        self.create(cluster, config, missing).await?;
        let expected = names.iter().cloned().collect();
        self.found.extend(describe_expecting(cluster, names, &expected).await?);
        self.expect_all()?;
        self.validate(cluster).await
    }

    pub fn info(&self, topic: &str) -> Option<TopicInfo> {
        self.found.get(topic).copied()
    }

    /// The id that ties a store's local data to `topic`. If the broker has no topic ids, nothing shows that
    /// the topic is still the same one. The id is then valid only in this process, and the next rebuilds
    /// the store.
    pub fn log_id(&self, topic: &str) -> u128 {
        self.info(topic).filter(TopicInfo::has_id).map_or(self.stand_in_id, |info| info.id)
    }

    /// A hash that changes whenever a repartition topic may have got another writer, or has been replaced:
    /// with the topology, and with any input's id or partition count.
    pub fn writers_hash(&self, topology: &Topology) -> u32 {
        let inputs = self.plan.inputs.iter().flatten();
        let inputs =
            inputs.map(|it| format!("{} {} {}\n", it.name, it.partitions, self.log_id(&it.name)));
        hash_key((topology.describe() + &String::from_iter(inputs)).as_bytes())
    }

    /// The topic's `delete.retention.ms`, or Kafka's default of one day if that is unknown.
    pub fn tombstone_retention(&self, topic: &str) -> Duration {
        let set = self
            .configs
            .get(topic)
            .and_then(|config| config.get("delete.retention.ms")?.parse().ok());
        Duration::from_millis(set.unwrap_or(86_400_000))
    }

    /// Polls the cluster until the topics differ from this view. Fails if work cannot continue after the
    /// change.
    pub async fn changed(&self, app: &AppContext) -> Result<()> {
        let AppContext { cluster, topology, config, .. } = app;
        loop {
            sleep(config.topic_check_interval).await;
            match Self::look(&**cluster, topology, config, Some(self)).await {
                Ok(now) if now.found != self.found => return Ok(()),
                Err(error) if !is_transient(&error) => return Err(error),
                _ => {}
            }
        }
    }

    /// Fails if the change from this view to `now` would lose or misplace data.
    fn check_successor(&self, now: &Found, topology: &Topology, config: &Config) -> Result<()> {
        let (named, internal) = (named_topics(topology, config), internal_names(topology, config));
        for (name, before) in &self.found {
            let what = match now.get(name) {
                Some(info) if info.may_be(before.id) => continue,
                Some(_) => "a topic was deleted and created again while the application ran",
                None if named.contains(name) || internal.contains(name) => {
                    "a topic was deleted while the application ran"
                }
                None => continue,
            };
            let advice = "What it held is gone. A restart tells how to go on without that";
            return Err(Error::new(ErrorKind::Topic, what).on_topic(name).advise(advice));
        }
        let subs = topology.sub_topologies().iter().zip(&self.plan.inputs);
        for input in subs.filter(|(sub, _)| !sub.stores.is_empty()).flat_map(|(_, inputs)| inputs) {
            if let Some(info) =
                now.get(&input.name).filter(|info| info.partitions != input.partitions)
            {
                return Err(regrown(&input.name, input.partitions, info.partitions));
            }
        }
        Ok(())
    }
}

/// What to do when state that is spread over `partitions` partitions would get another count.
fn advice_to_keep(partitions: u32) -> String {
    format!(
        "State is spread by partition count. To keep it, put `repartition(Repartition::named(..).partitions({partitions}))` \
         before the store, or give that count to the repartition that is there. To move it to the new count, run \
         `millbeck savepoint create` and then `millbeck savepoint restore --partitions`. Or stop every instance and run \
         `millbeck reset` to process the input again"
    )
}

/// The error for an input of a store whose partition count has changed.
pub(crate) fn regrown(topic: &str, before: u32, now: u32) -> Error {
    let message = format!("the input of a store went from {before} to {now} partitions");
    Error::new(ErrorKind::Topic, message).on_topic(topic).advise(advice_to_keep(before))
}

/// The control topic and its id. If it has been deleted, it is created again.
pub(crate) async fn ensure_control(app: &AppContext) -> Result<(TopicPartition, u128)> {
    let (cluster, name) = (&app.cluster, control_topic(&app.config));
    let mut found = cluster.describe(vec![name.clone()]).await?;
    if found.is_empty() {
        tracing::warn!("creating the control topic {name:?} again");
        let topics = app.topics.borrow().clone();
        let specs = topics.plan.internal.iter().map(|topic| &topic.spec);
        let control = specs.filter(|spec| spec.name == name).cloned().collect();
        topics.create(&**cluster, &app.config, control).await?;
        found = describe_expecting(&**cluster, vec![name.clone()], &[name.clone()].into()).await?;
    }
    let info = found.get(&name).ok_or_else(|| not_visible(&name))?;
    Ok((TopicPartition::new(name, 0), info.id))
}

fn not_visible(topic: &str) -> Error {
    Error::new(ErrorKind::Unavailable, "a new topic is not visible yet").on_topic(topic)
}

/// Describes every topic that concerns the application.
async fn survey(
    cluster: &dyn Cluster,
    topology: &Topology,
    config: &Config,
    previous: Option<&Topics>,
) -> Result<Found> {
    let mut names = named_topics(topology, config);
    let mut expected = names.clone();
    expected.extend(previous.iter().flat_map(|previous| previous.found.keys().cloned()));
    names.extend(internal_names(topology, config).into_iter().chain(expected.iter().cloned()));
    let sources = topology.sub_topologies().iter().flat_map(|sub| &sub.sources);
    let patterns: Vec<_> = sources
        .filter(|source| matches!(source.subscription, Subscription::Pattern { .. }))
        .collect();
    if !patterns.is_empty() {
        let matches = |name: &String| {
            patterns.iter().any(|source| source.reads(name, config.application_id()))
        };
        names.extend(
            cluster
                .topic_names()
                .await?
                .into_iter()
                .filter(|name| !name.starts_with("__") && matches(name)),
        );
    }
    describe_expecting(cluster, Vec::from_iter(names), &expected).await
}

/// Fetches the topics' settings, with one retry, and warns about each topic whose settings stay unknown.
async fn configs_of(
    cluster: &dyn Cluster,
    names: Vec<String>,
) -> Result<BTreeMap<String, TopicConfig>> {
    let mut configs = cluster.topic_configs(names.clone()).await?;
    if configs.len() < names.len() {
        sleep(SECOND_LOOK).await;
        configs = cluster.topic_configs(names.clone()).await?;
    }
    for name in names.iter().filter(|name| !configs.contains_key(*name)) {
        tracing::warn!(
            "assuming that {name:?} is set up rightly, with the default delete.retention.ms. Grant \
             DescribeConfigs on it to have that checked"
        );
    }
    Ok(configs)
}

/// Describes `names`. If an `expected` topic is missing, asks once more, since the broker may be behind.
async fn describe_expecting(
    cluster: &dyn Cluster,
    names: Vec<String>,
    expected: &BTreeSet<String>,
) -> Result<Found> {
    let found = cluster.describe(names.clone()).await?;
    if expected.iter().all(|name| found.contains_key(name)) {
        return Ok(found);
    }
    sleep(SECOND_LOOK).await;
    cluster.describe(names).await
}

fn external_counts(found: &Found, topology: &Topology, config: &Config) -> Result<Counts> {
    let (named, internal) = (named_topics(topology, config), internal_names(topology, config));
    if let Some(name) = internal.iter().find(|name| named.contains(*name)) {
        let error = Error::new(
            ErrorKind::Topology,
            "a source or sink names one of the application's internal topics",
        );
        return Err(error.on_topic(name).advise("Use another topic"));
    }
    let missing: Vec<&String> = named.iter().filter(|name| !found.contains_key(*name)).collect();
    if let Some(first) = missing.first() {
        let error = Error::new(
            ErrorKind::Topic,
            format!("the topology needs topics that do not exist: {missing:?}"),
        );
        return Err(error.on_topic(first).advise("Create them first"));
    }
    let external = found.iter().filter(|(name, _)| !internal.contains(name));
    Ok(external.map(|(name, info)| (name.clone(), info.partitions)).collect())
}

fn check_partitions(
    InternalTopic { spec, follows, .. }: &InternalTopic,
    found: &Found,
) -> Result<()> {
    match found.get(&spec.name).filter(|info| info.partitions != spec.partitions) {
        Some(info) => {
            let message = format!(
                "an internal topic has {} partitions and needs {}: {follows}",
                info.partitions, spec.partitions
            );
            Err(Error::new(ErrorKind::Topic, message)
                .on_topic(&spec.name)
                .advise(advice_to_keep(info.partitions)))
        }
        None => Ok(()),
    }
}

/// The partition count of a topic that a sink writes to.
pub(crate) async fn sink_partitions(app: &AppContext, topic: &str) -> Result<u32> {
    // For an internal topic, use the planned count, even if someone has added partitions since.
    if let Some(internal) =
        app.topic_plan().internal.iter().find(|internal| internal.spec.name == topic)
    {
        return Ok(internal.spec.partitions);
    }
    let found =
        describe_expecting(&*app.cluster, vec![topic.to_owned()], &[topic.to_owned()].into())
            .await?;
    let missing = || {
        Error::new(ErrorKind::Topic, "a sink's topic does not exist")
            .on_topic(topic)
            .advise("Create it, and restart")
    };
    found.get(topic).map(|info| info.partitions).ok_or_else(missing)
}

/// Adds the topic's `max.message.bytes` to a "record too large" error, since the broker does not report it.
pub(crate) async fn with_size_limit(app: &AppContext, error: Error) -> Error {
    let is_of_size = error.to_string().contains("max.message.bytes");
    let refused = error.kind() == ErrorKind::Produce && error.node().is_none() && is_of_size;
    let Some(topic) = error.topic().filter(|_| refused) else { return error };
    let configs = app.cluster.topic_configs(vec![topic.to_owned()]).await.unwrap_or_default();
    match configs.get(topic).and_then(|config| config.get("max.message.bytes")) {
        Some(limit) => error.advise(format!("Its max.message.bytes is {limit}")),
        None => error,
    }
}
