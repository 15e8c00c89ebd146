//! The `cluster` traits on librdkafka. Every call into librdkafka runs on one of this module's threads.
//!
//! - Requests: `Connection` sends them through a `request_client`. `positions` has those about offsets, and
//!   `admin` those of the command-line tool.
//! - Consuming: `consumer` is the fetch thread, which copies each `partition_queue` into a `mailbox`.
//!   `shares` and `fetch_scheduler` keep it within its memory allowance.
//! - Producing: `producer` sends and commits, `deliveries` handles delivery reports, and `unsent` estimates
//!   the queue's size. `unanswered` notices a commit that librdkafka has sent twice.
//! - The group: `member`.
//! - For every client: `settings`, `context`, `errors`, `login` and `bootstrap`.

mod admin;
mod bootstrap;
mod consumer;
mod context;
mod deliveries;
pub(super) mod errors;
mod fetch_scheduler;
mod login;
mod mailbox;
mod member;
mod partition_queue;
mod positions;
mod producer;
mod request_client;
mod settings;
mod shares;
mod unanswered;
mod unsent;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::executor::block_on;
use millbeck_core::{Error, ErrorKind, TopicPartition};
use millbeck_native::{GroupDescription, TopicDescription};
use rdkafka::admin::{
    AdminClient, AdminOptions, NewTopic, OwnedResourceSpecifier, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Offset};

use self::context::KafkaContext;
use self::errors::{from_code, from_kafka, of_committed};
use self::positions::{committed, ends, extent, list_offset, partition_list};
use self::request_client::RequestClient;
use self::shares::Shares;
use crate::base::blocking::Blocking;
use crate::cluster::{
    Cluster, CommittedOffset, Consumer, Group, Member, Purpose, Result, TopicConfig, TopicInfo,
    TopicSpec,
};
use crate::config::Config;

type KafkaConsumer = BaseConsumer<KafkaContext>;

fn new_consumer(settings: &ClientConfig, context: KafkaContext) -> Result<KafkaConsumer> {
    settings.create_with_context(context).map_err(|error| from_kafka("create a consumer", &error))
}

/// Serves a consumer's logs and errors, which would otherwise pile up, and renews its token.
fn serve_events(consumer: &KafkaConsumer) {
    consumer.context().maintain(consumer.client());
    // `poll` also returns `None` after serving a log line, so `None` alone does not mean that the queue is
    // empty (fede1024/rust-rdkafka#665).
    while consumer.poll(Duration::ZERO).is_some() || consumer.context().take_has_logged() {}
}

/// Gives up on a call that outlasts its own `timeout`, because librdkafka can lose a request and then wait
/// for the response for ever (confluentinc/librdkafka#5511). The outer error means that this happened, and
/// that the client must be replaced.
async fn watchdog<T>(
    timeout: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<Result<T>> {
    const GRACE: Duration = Duration::from_secs(3);
    tokio::time::timeout(timeout + GRACE, call).await.map_err(|_| {
        let message = format!("the Kafka client did not return from a call within {timeout:?}");
        Error::new(ErrorKind::Unavailable, message)
    })
}

pub(crate) struct Connection {
    config: Arc<Config>,
    /// For metadata and watermarks. Read-uncommitted, or a partition's end would stop at the first open
    /// transaction.
    metadata: RequestClient,
    /// For committed offsets and stable ends. Read-committed, so that it waits for offsets that are in an open
    /// transaction.
    offsets: RequestClient,
    /// For the frequent requests that advance stream time, which must not queue behind slow ones.
    looks: RequestClient,
    /// For the check of partition counts that each commit waits for.
    commits: RequestClient,
}

impl Connection {
    pub fn new(config: &Arc<Config>) -> Self {
        // All tasks ask at once after a rebalance, and one slow partition must not hold up the others.
        const THREADS: usize = 4;
        Self {
            config: config.clone(),
            metadata: RequestClient::new(settings::metadata(config), config, THREADS),
            offsets: RequestClient::new(settings::offsets(config), config, THREADS),
            commits: RequestClient::new(settings::metadata(config), config, 1),
            looks: RequestClient::new(settings::looks(config), config, 1),
        }
    }

    async fn describe_on(
        &self,
        requests: &RequestClient,
        topics: Vec<String>,
    ) -> Result<BTreeMap<String, TopicInfo>> {
        let (timeout, servers) =
            (self.config.request_timeout(), self.config.bootstrap_servers().to_owned());
        let describe = move |client: &KafkaConsumer| {
            let described = millbeck_native::describe_topics(client.client(), &topics, timeout)
                .map_err(|(code, detail)| {
                    from_code(&format!("reach a broker at {servers}"), code, &detail)
                })?;
            let found = described.into_iter().filter_map(|(name, description)| match description {
                Ok(TopicDescription { id, partitions, replicas }) => {
                    Some(Ok((name, TopicInfo { id, partitions, replicas })))
                }
                Err((Code::UnknownTopicOrPartition, _)) => None,
                Err((code, _)) => {
                    Some(Err(from_code("describe a topic", code, "").on_topic(&name)))
                }
            });
            found.collect()
        };
        requests.ask(describe).await
    }

    /// The replication factor for a new topic that needs at least `least` replicas. Reading the broker's
    /// default needs an ACL, and it is rarely above three, so a replicated topic gets three if there are
    /// enough brokers.
    async fn replication_factor(&self, least: u32) -> Result<i32> {
        const USUAL: u32 = 3;
        if self.config.replication_factor != -1 || least <= 1 {
            return Ok(self.config.replication_factor);
        }
        let timeout = self.config.request_timeout();
        let count_brokers = move |client: &KafkaConsumer| {
            let metadata = client.fetch_metadata(None, timeout);
            Ok(metadata.map_err(|error| from_kafka("list the brokers", &error))?.brokers().len())
        };
        let brokers = self.metadata.ask(count_brokers).await? as u32;
        Ok(least.max(brokers.min(USUAL)).cast_signed())
    }

    /// Runs `work` on a new admin client. The client is not kept: it is rarely needed, and nothing can drain
    /// its events (fede1024/rust-rdkafka#757).
    async fn administer<T: Send + 'static>(
        &self,
        work: impl FnOnce(&AdminClient<KafkaContext>, &AdminOptions) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (settings, timeout) =
            (settings::admin(&self.config), Some(self.config.request_timeout()));
        let (context, tokens) =
            (KafkaContext::new(&self.config, &settings), self.config.tokens.clone());
        let create = move || {
            const DOING: &str = "create an admin client";
            let admin: AdminClient<KafkaContext> =
                settings.create_with_context(context).map_err(|error| from_kafka(DOING, &error))?;
            if let Some(tokens) = tokens {
                let failed = |cause| {
                    Error::new(ErrorKind::Unavailable, "cannot get a token").caused_by(cause)
                };
                login::give_token(&tokens, admin.inner()).map_err(failed)?;
            }
            Ok(admin)
        };
        let options =
            move || AdminOptions::new().request_timeout(timeout).operation_timeout(timeout);
        let admin = Blocking::spawn("admin", create).await?;
        watchdog(self.config.request_timeout(), admin.call(move |admin| work(admin, &options())))
            .await?
    }
}

#[async_trait]
impl Cluster for Connection {
    async fn topic_names(&self) -> Result<Vec<String>> {
        let timeout = self.config.request_timeout();
        let names = move |client: &KafkaConsumer| {
            let metadata = client
                .fetch_metadata(None, timeout)
                .map_err(|error| from_kafka("list the cluster's topics", &error))?;
            Ok(metadata.topics().iter().map(|topic| topic.name().to_owned()).collect())
        };
        self.metadata.ask(names).await
    }

    async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>> {
        self.describe_on(&self.metadata, topics).await
    }

    async fn partition_counts(&self, topics: Vec<String>) -> Result<BTreeMap<String, u32>> {
        self.describe_on(&self.commits, topics).await.map(crate::cluster::counts)
    }

    async fn topic_configs(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>> {
        const DOING: &str = "read the settings of the internal topics";
        let describe = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let wanted: Vec<_> =
                topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
            let described = block_on(admin.describe_configs(&wanted, options))
                .map_err(|error| from_kafka(DOING, &error))?;
            let mut configs = BTreeMap::new();
            for resource in described {
                let resource = resource.map_err(|code| from_code(DOING, code, ""))?;
                if let OwnedResourceSpecifier::Topic(topic) = resource.specifier {
                    let entries = resource
                        .entries
                        .into_iter()
                        .filter_map(|entry| Some((entry.name, entry.value?)));
                    configs.insert(topic, entries.collect());
                }
            }
            // rdkafka discards a per-topic error, and returns an empty list of settings for that topic
            // instead (see `DescribeConfigsFuture::poll`).
            configs.retain(|_, config: &mut TopicConfig| !config.is_empty());
            Ok(configs)
        };
        self.administer(describe).await
    }

    async fn create_topics(&self, topics: Vec<TopicSpec>, replicas: u32) -> Result<()> {
        const DOING: &str = "create an internal topic";
        let replication = self.replication_factor(replicas).await?;
        let create = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let new_topics = topics.iter().map(|topic| {
                let new = NewTopic::new(
                    &topic.name,
                    topic.partitions.cast_signed(),
                    TopicReplication::Fixed(replication),
                );
                topic.config.iter().fold(new, |new, (key, value)| new.set(key, value))
            });
            let new_topics: Vec<_> = new_topics.collect();
            let results = block_on(admin.create_topics(&new_topics, options))
                .map_err(|error| from_kafka(DOING, &error))?;
            results.into_iter().try_for_each(|result| match result {
                Ok(_) | Err((_, Code::TopicAlreadyExists)) => Ok(()),
                Err((topic, code)) => Err(from_code(DOING, code, "").on_topic(&topic)),
            })
        };
        self.administer(create).await
    }

    async fn alter_topic(&self, topic: &str, settings: TopicConfig) -> Result<()> {
        let (name, timeout) = (topic.to_owned(), self.config.request_timeout());
        let alter = move |admin: &AdminClient<KafkaContext>, _: &AdminOptions| {
            millbeck_native::alter_topic(admin.inner(), &name, &settings, timeout)
                .map_err(|(code, detail)| from_code("change a topic's settings", code, &detail))
        };
        self.administer(alter).await.map_err(|error| error.on_topic(topic))
    }

    async fn delete_records(&self, before: Vec<(TopicPartition, i64)>) -> Result<()> {
        let delete = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let list =
                partition_list(before.iter().map(|(at, offset)| (at, Offset::Offset(*offset))))?;
            let results = block_on(admin.delete_records(&list, options))?;
            results.elements().iter().try_for_each(|result| result.error())
        };
        let failed = |error: KafkaError| from_kafka("delete processed records", &error);
        self.administer(move |admin, options| delete(admin, options).map_err(failed)).await
    }

    async fn extent(&self, partition: &TopicPartition) -> Result<Range<i64>> {
        const PAUSE: Duration = Duration::from_millis(25);
        let (began, timeout) = (Instant::now(), self.config.request_timeout());
        loop {
            let at = partition.clone();
            let ask = move |client: &KafkaConsumer| match extent(client, &at, timeout) {
                Ok(extent) => Ok(Some(extent)),
                // The metadata names a new partition's leader before that broker has opened the log
                // (KAFKA-15780), so retry.
                Err(error)
                    if error.rdkafka_error_code() == Some(Code::NotLeaderForPartition)
                        && began.elapsed() < timeout =>
                {
                    Ok(None)
                }
                Err(error) => {
                    Err(from_kafka("find the end of a partition", &error).on_partition(&at))
                }
            };
            match self.metadata.ask(ask).await? {
                Some(extent) => return Ok(extent),
                None => tokio::time::sleep(PAUSE).await,
            }
        }
    }

    async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        let timeout = self.config.request_timeout();
        let failed = |error| of_committed(from_kafka("fetch the committed offsets", &error));
        self.offsets
            .ask(move |client| committed(client, &partitions, timeout).map_err(failed))
            .await
    }

    async fn committed_so_far(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        let timeout = self.config.request_timeout();
        let failed = |error| from_kafka("fetch the committed offsets", &error);
        self.looks.ask(move |client| committed(client, &partitions, timeout).map_err(failed)).await
    }

    async fn ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        let timeout = self.config.request_timeout();
        let failed = |error| from_kafka("find the ends of partitions", &error);
        self.looks.ask(move |client| ends(client, &partitions, timeout).map_err(failed)).await
    }

    async fn stable_ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        let timeout = self.config.request_timeout();
        let failed = |error| from_kafka("find the stable ends of partitions", &error);
        self.offsets.ask(move |client| ends(client, &partitions, timeout).map_err(failed)).await
    }

    async fn offsets_of(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        let (name, timeout) = (group.to_owned(), self.config.request_timeout());
        let list = move |client: &KafkaConsumer| {
            let offsets = match millbeck_native::group_offsets(client, &name, timeout) {
                Ok(offsets) => offsets,
                Err((Code::GroupIdNotFound, _)) => Vec::new(),
                Err((code, detail)) => {
                    return Err(from_code(&format!("list the offsets of {name:?}"), code, &detail));
                }
            };
            let entry = |(topic, partition, offset): (String, i32, i64)| {
                (TopicPartition::new(topic, partition.cast_unsigned()), offset)
            };
            Ok(offsets.into_iter().map(entry).collect())
        };
        self.offsets.ask(list).await
    }

    async fn group(&self) -> Result<Group> {
        let (name, timeout) =
            (self.config.application_id().to_owned(), self.config.request_timeout());
        let describe = move |client: &KafkaConsumer| match millbeck_native::describe_group(
            client.client(),
            &name,
            timeout,
        ) {
            Ok(GroupDescription { exists, stable, assignor, members }) => Ok(Group {
                exists,
                ours: stable && assignor == settings::ASSIGNOR,
                stable,
                members,
            }),
            Err((Code::GroupIdNotFound, _)) => Ok(Group::default()),
            Err((code, detail)) => Err(from_code("list the group's members", code, &detail)),
        };
        self.metadata.ask(describe).await
    }

    async fn consumer(&self, purpose: Purpose, partitions: usize) -> Result<Arc<dyn Consumer>> {
        let shares = Shares::new(&self.config, purpose, partitions);
        let settings = settings::consumer(&self.config, purpose, shares);
        let context = KafkaContext::new(&self.config, &settings);
        Ok(Arc::new(
            consumer::Fetcher::spawn(settings, context, shares, self.config.nicer_by).await?,
        ))
    }

    async fn join(&self, topic: &str) -> Result<Arc<dyn Member>> {
        Ok(Arc::new(member::GroupMember::spawn(self.config.clone(), topic.to_owned()).await?))
    }
}
