//! The batch path: the `cluster` traits on Millbeck's own client, `millbeck_wire`.
//!
//! That client moves records and offsets. For the group and for administration, `Connection` passes each call on
//! to another `Cluster`, which is librdkafka's. `settings` configures the clients, `producer` has the group's
//! member and its producers, and `errors` converts their errors.

mod errors;
mod producer;
mod settings;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures::TryStreamExt;
use millbeck_core::{Error, ErrorKind, LogPosition, TopicPartition};
use millbeck_wire::{Committed, Fetcher, Host, Isolation, Lookup, Thread};
use tokio::sync::watch;

use self::errors::from_wire;
use self::producer::{BatchMember, Producers};
use super::kafka::errors::of_committed;
use crate::base::pace::give_way;
use crate::cluster::{
    Cluster, CommittedOffset, Consumer, Feed, Group, Member, MembershipState, Purpose, Result,
    TopicConfig, TopicInfo, TopicSpec,
};
use crate::config::{Client, Config};

/// What a client does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Fetch,
    Produce,
    Lookup,
}

/// Makes the host of a new client, which has the settings of that `Client`.
pub(crate) type NewHost = Arc<dyn Fn(&Config, Client, Work) -> Result<Arc<dyn Host>> + Send + Sync>;

/// The real `NewHost`: each client gets a thread.
pub(super) fn start_thread(config: &Config, client: Client, work: Work) -> Result<Arc<dyn Host>> {
    let (name, nicer_by) = match work {
        Work::Fetch => ("fetch", config.nicer_by),
        Work::Produce => ("produce", config.nicer_by),
        Work::Lookup => ("lookup", 0),
    };
    let thread =
        Thread::start(format!("millbeck-{name}"), settings::tls(config, client), move || {
            give_way(nicer_by)
        });
    let failed =
        |cause| Error::new(ErrorKind::Unavailable, "cannot start a thread").caused_by(cause);
    Ok(Arc::new(thread.map_err(failed)?))
}

pub(crate) struct Connection {
    config: Arc<Config>,
    admin: Arc<dyn Cluster>,
    new_host: NewHost,
    /// For questions about logs, with the admin client's settings.
    logs: OnceLock<Lookup>,
    /// For the group's offsets and for the frequent questions that advance stream time, with the main consumer's.
    offsets: OnceLock<Lookup>,
}

impl Connection {
    pub fn new(config: &Arc<Config>, admin: Arc<dyn Cluster>, new_host: NewHost) -> Self {
        Self {
            config: config.clone(),
            admin,
            new_host,
            logs: OnceLock::new(),
            offsets: OnceLock::new(),
        }
    }

    /// The source of the producers that commit for the member with this state.
    pub fn producers(&self, membership_state: watch::Receiver<MembershipState>) -> Producers {
        Producers { config: self.config.clone(), new_host: self.new_host.clone(), membership_state }
    }

    fn lookup<'a>(
        &self,
        slot: &'a OnceLock<Lookup>,
        client: Client,
        role: &str,
    ) -> Result<&'a Lookup> {
        if let Some(lookup) = slot.get() {
            return Ok(lookup);
        }
        let host = (self.new_host)(&self.config, client, Work::Lookup)?;
        Ok(slot.get_or_init(|| Lookup::new(host, settings::lookup(&self.config, client, role))))
    }

    fn logs(&self) -> Result<&Lookup> {
        self.lookup(&self.logs, Client::Admin, "metadata")
    }

    fn offsets(&self) -> Result<&Lookup> {
        self.lookup(&self.offsets, Client::MainConsumer, "offsets")
    }

    async fn committed_at(
        &self,
        partitions: Vec<TopicPartition>,
        isolation: Isolation,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        let found =
            self.offsets()?.committed(self.config.application_id(), partitions, isolation).await;
        let convert = |Committed { position: LogPosition { offset, leader_epoch }, metadata }| {
            CommittedOffset { offset, leader_epoch, metadata }
        };
        let found = found.map_err(from_wire("fetch the committed offsets"))?;
        Ok(found.into_iter().map(|committed| committed.map(convert)).collect())
    }
}

#[async_trait]
impl Cluster for Connection {
    async fn topic_names(&self) -> Result<Vec<String>> {
        self.admin.topic_names().await
    }

    async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>> {
        self.admin.describe(topics).await
    }

    async fn topic_configs(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>> {
        self.admin.topic_configs(topics).await
    }

    async fn create_topics(&self, topics: Vec<TopicSpec>, replicas: u32) -> Result<()> {
        self.admin.create_topics(topics, replicas).await
    }

    async fn alter_topic(&self, topic: &str, settings: TopicConfig) -> Result<()> {
        self.admin.alter_topic(topic, settings).await
    }

    async fn delete_records(&self, before: Vec<(TopicPartition, i64)>) -> Result<()> {
        self.admin.delete_records(before).await
    }

    async fn offsets_of(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        self.admin.offsets_of(group).await
    }

    async fn group(&self) -> Result<Group> {
        self.admin.group().await
    }

    async fn join(&self, topic: &str) -> Result<Arc<dyn Member>> {
        let member = self.admin.join(topic).await?;
        Ok(Arc::new(BatchMember { producers: self.producers(member.membership_state()), member }))
    }

    async fn partition_counts(&self, topics: Vec<String>) -> Result<BTreeMap<String, u32>> {
        self.logs()?.partition_counts(topics).await.map_err(from_wire("describe a topic"))
    }

    async fn extent(&self, partition: &TopicPartition) -> Result<Range<i64>> {
        let extent = self.logs()?.extent(partition.clone()).await;
        extent.map_err(|error| {
            from_wire("find the end of a partition")(error).on_partition(partition)
        })
    }

    async fn truncation(
        &self,
        partition: &TopicPartition,
        position: LogPosition,
    ) -> Result<Option<i64>> {
        let end = self.logs()?.truncation(partition.clone(), position).await;
        end.map_err(|error| {
            from_wire("check a position against its log")(error).on_partition(partition)
        })
    }

    async fn ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        let ends = self.offsets()?.ends(partitions, Isolation::ReadUncommitted).await;
        ends.map_err(from_wire("find the ends of partitions"))
    }

    async fn stable_ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        let ends = self.offsets()?.ends(partitions, Isolation::ReadCommitted).await;
        ends.map_err(from_wire("find the stable ends of partitions"))
    }

    async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        self.committed_at(partitions, Isolation::ReadCommitted).await.map_err(of_committed)
    }

    async fn committed_so_far(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        self.committed_at(partitions, Isolation::ReadUncommitted).await
    }

    async fn consumer(&self, purpose: Purpose, partitions: usize) -> Result<Arc<dyn Consumer>> {
        let host = (self.new_host)(&self.config, Client::of_consumer(purpose).0, Work::Fetch)?;
        let (settings, fetch) = settings::consumer(&self.config, purpose, partitions);
        Ok(Arc::new(Fetcher::new(host, settings, fetch)))
    }
}

impl Consumer for Fetcher {
    fn read(&self, partition: TopicPartition, from: LogPosition) -> Feed {
        Box::pin(Fetcher::read(self, partition, from).map_err(from_wire("read a partition")))
    }
}
