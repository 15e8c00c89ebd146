//! Questions about offsets: where partitions begin and end, whether a log has been truncated, and what a group
//! has committed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    ListOffsetsRequest, OffsetFetchRequest, OffsetFetchResponse, OffsetForLeaderEpochRequest,
};
use millbeck_core::{LogPosition, TopicPartition};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::cluster::{Cluster, Coordinator, Lane, Leader, Route};
use crate::connection::{Api, by_topic, text};
use crate::error::{Error, ErrorKind, Result};
use crate::host::Host;
use crate::settings::{Isolation, Settings};

/// The timestamps by which a request asks for a log's first offset, and for its end.
const EARLIEST: i64 = -2;
pub(crate) const LATEST: i64 = -1;
/// The replica id of a request that comes from a client.
const CLIENT: i32 = -1;
/// For how long a topic that the brokers do not know is asked for again. It may be new.
const MISSING_PATIENCE: Duration = Duration::from_secs(1);

/// A group's committed offset in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    /// The offset, with its leader epoch.
    pub position: LogPosition,
    /// The text that was committed with it.
    pub metadata: String,
}

/// A client for questions about offsets. Each call tries again for up to the request timeout.
pub struct Lookup(Arc<Cluster>);

millbeck_core::debug_by_name!(Lookup);

/// A leader epoch from a response, where -1 stands for none.
fn known(epoch: i32) -> Option<i32> {
    (epoch >= 0).then_some(epoch)
}

fn unanswered(at: &TopicPartition) -> Error {
    Error::unreachable("the broker's response leaves a partition out").on(at)
}

impl Lookup {
    /// A client that connects when it is first asked.
    pub fn new(host: Arc<dyn Host>, settings: Settings) -> Self {
        Self(Cluster::new(host, settings))
    }

    /// Repeats `attempt` on the client's own host, so that a caller who is not polled holds up no other.
    async fn persist<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        attempt: impl Fn(Arc<Cluster>) -> F + Send + Sync + 'static,
    ) -> Result<T> {
        let (cluster, (mut reply, outcome)) = (self.0.clone(), oneshot::channel());
        self.0.host.spawn(Box::pin(async move {
            let began = Instant::now();
            let once = || async {
                attempt(cluster.clone()).await.map_err(|error| match error.refusal() {
                    Some(ResponseError::UnknownTopicOrPartition) if began.elapsed() > MISSING_PATIENCE => {
                        Error { kind: ErrorKind::GaveUp, detail: error.to_string(), ..error }
                    }
                    _ => error,
                })
            };
            tokio::select! {
                biased;
                () = reply.closed() => {}
                outcome = cluster.persist(cluster.settings.request_timeout, once) => drop(reply.send(outcome)),
            }
        }));
        outcome.await.map_err(|_| Error::closed())?
    }

    /// The partition counts of `topics`, leaving out those that do not exist.
    ///
    /// # Errors
    /// If no broker answers, or a topic may not be described.
    pub async fn partition_counts(&self, topics: Vec<String>) -> Result<BTreeMap<String, u32>> {
        let topics = BTreeSet::from_iter(topics.into_iter().map(Arc::<str>::from));
        let count = |cluster: Arc<Cluster>, topics: BTreeSet<Arc<str>>| async move {
            cluster.refresh(topics.clone()).await?;
            let metadata = cluster.metadata();
            let counts = topics.iter().filter_map(|it| match metadata.partition_count(it) {
                Err(error) if error.refusal() == Some(ResponseError::UnknownTopicOrPartition) => {
                    None
                }
                count => Some(count.map(|count| (it.to_string(), count))),
            });
            counts.collect()
        };
        self.persist(move |cluster| count(cluster, topics.clone())).await
    }

    /// The range from a partition's first offset to its high watermark.
    ///
    /// # Errors
    /// If the partition's leader does not answer, or refuses.
    pub async fn extent(&self, partition: TopicPartition) -> Result<Range<i64>> {
        let ask = |cluster: Arc<Cluster>, at: [TopicPartition; 1]| async move {
            // A leader that has been deposed and does not know it yet would give a stale end.
            cluster.refresh([at[0].topic.clone()].into()).await?;
            let edge =
                |timestamp| list_offsets(&cluster, &at, timestamp, Isolation::ReadUncommitted);
            let (start, end) = futures::try_join!(edge(EARLIEST), edge(LATEST))?;
            Ok(start[0].offset..end[0].offset)
        };
        self.persist(move |cluster| ask(cluster, [partition.clone()])).await
    }

    /// The offsets up to which a reader with this `isolation` can read `partitions`, in the same order.
    ///
    /// # Errors
    /// If a partition's leader does not answer, or refuses.
    pub async fn ends(
        &self,
        partitions: Vec<TopicPartition>,
        isolation: Isolation,
    ) -> Result<Vec<i64>> {
        let partitions: Arc<[_]> = partitions.into();
        let ask = move |cluster: Arc<Cluster>, partitions: Arc<[TopicPartition]>| async move {
            let ends = list_offsets(&cluster, &partitions, LATEST, isolation).await?;
            Ok(ends.iter().map(|end| end.offset).collect())
        };
        self.persist(move |cluster| ask(cluster, partitions.clone())).await
    }

    /// The offset at which the partition's log was truncated, if it has lost records before `position`. The log
    /// may have grown again since (KIP-320). `None` also if the position's epoch is not known to the cluster.
    ///
    /// # Errors
    /// If the partition's leader does not answer, or refuses.
    pub async fn truncation(
        &self,
        partition: TopicPartition,
        position: LogPosition,
    ) -> Result<Option<i64>> {
        let Some(epoch) = position.leader_epoch else { return Ok(None) };
        let ask = move |cluster| epoch_end(cluster, partition.clone(), epoch);
        match self.persist(ask).await {
            Ok(end) => Ok(end.filter(|&end| end < position.offset)),
            // No broker knows of that epoch, or the cluster has none. The position is then only an offset.
            Err(error)
                if matches!(
                    error.refusal(),
                    Some(ResponseError::UnknownLeaderEpoch | ResponseError::UnsupportedVersion)
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The offsets that `group` has committed, in the order of `partitions`. With `ReadCommitted`, this waits
    /// for any open transaction that includes one of them (KIP-447).
    ///
    /// # Errors
    /// If the group's coordinator does not answer or refuses, or such a transaction stays open.
    pub async fn committed(
        &self,
        group: &str,
        partitions: Vec<TopicPartition>,
        isolation: Isolation,
    ) -> Result<Vec<Option<Committed>>> {
        let distinct = BTreeSet::from_iter(&partitions);
        let topics = by_topic(distinct.iter().map(|at| (&at.topic, at.partition.cast_signed())));
        let topic = |(name, numbers)| {
            OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(numbers)
        };
        let request = OffsetFetchRequest::default()
            .with_group_id(text(group))
            .with_topics(Some(topics.map(topic).collect()))
            .with_require_stable(isolation == Isolation::ReadCommitted);
        let ask = |cluster: Arc<Cluster>, coordinator, request| async move {
            let check = |answer: &OffsetFetchResponse| {
                let mut entries = answer.topics.iter().flat_map(|topic| &topic.partitions);
                Error::check(answer.error_code)
                    .and(entries.try_for_each(|it| Error::check(it.error_code)))
            };
            cluster
                .ask_coordinator(&coordinator, (request, OffsetFetchRequest::SPOKEN), check)
                .await
        };
        let coordinator = Coordinator::Group(group.into());
        let answer = self.persist(move |it| ask(it, coordinator.clone(), request.clone())).await?;
        let entries = answer.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it))
        });
        let entries = BTreeMap::from_iter(entries);
        let of_partition = |at: &TopicPartition| {
            let entry = entries.get(&(&*at.topic, at.partition.cast_signed()));
            let entry = entry.ok_or_else(|| unanswered(at))?;
            let (offset, leader_epoch) =
                (entry.committed_offset, known(entry.committed_leader_epoch));
            let metadata = entry.metadata.as_deref().unwrap_or_default().to_owned();
            Ok((offset >= 0)
                .then_some(Committed { position: LogPosition { offset, leader_epoch }, metadata }))
        };
        partitions.iter().map(of_partition).collect()
    }
}

/// Asks each partition's leader once for the offset of `timestamp`. The results are in the order of
/// `partitions`. At `LATEST`, each has its leader's present epoch.
pub(crate) async fn list_offsets(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    timestamp: i64,
    isolation: Isolation,
) -> Result<Vec<LogPosition>> {
    let unrouted = partitions.iter().filter(|at| cluster.metadata().route(at).is_err());
    let unrouted = BTreeSet::from_iter(unrouted.map(|at| at.topic.clone()));
    if !unrouted.is_empty() {
        cluster.refresh(unrouted).await?;
    }
    let mut by_leader = BTreeMap::<_, BTreeMap<_, _>>::new();
    for at in partitions {
        let route = cluster.metadata().route(at);
        let Route { leader, address, .. } = route.inspect_err(|_| cluster.ask_another_next())?;
        by_leader.entry(address).or_default().insert(at, leader);
    }
    let ask = async |(address, led): (Arc<_>, BTreeMap<&TopicPartition, Leader>)| {
        let entries = led.iter().map(|(at, leader)| {
            let entry = ListOffsetsPartition::default()
                .with_partition_index(at.partition.cast_signed())
                .with_current_leader_epoch(leader.epoch)
                .with_timestamp(timestamp);
            (&at.topic, entry)
        });
        let topic = |(name, all)| ListOffsetsTopic::default().with_name(name).with_partitions(all);
        let request = ListOffsetsRequest::default()
            .with_replica_id(CLIENT.into())
            .with_isolation_level(isolation as i8)
            .with_topics(by_topic(entries).map(topic).collect());
        let answer = cluster.link(&address, Lane::Control).ask(request).await;
        let topics = answer.iter().flat_map(|answer| &answer.topics);
        let entries = BTreeMap::from_iter(topics.flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it))
        }));
        let found = led.into_iter().map(|(at, leader)| {
            let read = || {
                answer.as_ref().map_err(Error::clone)?;
                let entry = entries.get(&(&*at.topic, at.partition.cast_signed()));
                let entry = entry.ok_or_else(|| unanswered(at))?;
                Error::check(entry.error_code)?;
                if entry.offset < 0 {
                    return Err(ResponseError::OffsetNotAvailable.into());
                }
                Ok((
                    at.clone(),
                    LogPosition { offset: entry.offset, leader_epoch: known(entry.leader_epoch) },
                ))
            };
            read().map_err(|error| give_up_on(cluster, at, leader, error))
        });
        // Look at every entry, so that all the leaders that have moved are forgotten at once.
        Vec::from_iter(found).into_iter().collect::<Result<Vec<_>>>()
    };
    let answers = try_join_all(by_leader.into_iter().map(ask)).await;
    let found = BTreeMap::from_iter(answers.inspect_err(|_| cluster.ask_another_next())?.concat());
    Ok(partitions.iter().map(|at| found[at]).collect())
}

fn give_up_on(cluster: &Cluster, at: &TopicPartition, leader: Leader, error: Error) -> Error {
    cluster.metadata().note_failure(at, leader, Leader::UNKNOWN);
    error.on(at)
}

/// The offset at which the records of `epoch` and earlier epochs end. `None` if that epoch still lasts.
async fn epoch_end(cluster: Arc<Cluster>, at: TopicPartition, epoch: i32) -> Result<Option<i64>> {
    cluster.refresh([at.topic.clone()].into()).await?;
    let route = cluster.metadata().route(&at);
    let Route { leader, address, .. } = route.inspect_err(|_| cluster.ask_another_next())?;
    if leader.epoch == epoch || leader.epoch < 0 {
        return Ok(None);
    }
    let asked = OffsetForLeaderPartition::default()
        .with_partition(at.partition.cast_signed())
        .with_current_leader_epoch(leader.epoch)
        .with_leader_epoch(epoch);
    let topic =
        OffsetForLeaderTopic::default().with_topic(text(&at.topic)).with_partitions(vec![asked]);
    let request = OffsetForLeaderEpochRequest::default()
        .with_replica_id(CLIENT.into())
        .with_topics(vec![topic]);
    let ask = async {
        if leader.epoch < epoch {
            // The metadata is older than the position, so this leader has been deposed.
            return Err(ResponseError::UnknownLeaderEpoch.into());
        }
        let answer = cluster.link(&address, Lane::Control).ask(request).await?;
        let entry = answer.topics.iter().flat_map(|topic| &topic.partitions).next();
        let entry = entry.ok_or_else(|| unanswered(&at))?;
        Error::check(entry.error_code)?;
        Ok((entry.end_offset >= 0).then_some(entry.end_offset))
    };
    ask.await.map_err(|error| {
        cluster.ask_another_next();
        give_up_on(&cluster, &at, leader, error)
    })
}
