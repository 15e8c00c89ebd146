//! The traits through which an instance reaches Kafka.
//!
//! `Cluster` makes admin and offset requests. It also creates `Consumer`s and the group `Member`, which
//! creates `Producer`s. `offsets` encodes the metadata of committed offsets.
//!
//! `clients` has the implementations, and `clients/contract.rs` tests what the runtime assumes of each.

pub(crate) mod offsets;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use millbeck_core::{Batch, Error, ErrorKind, Fetched, LogPosition, TopicPartition};
use tokio::sync::watch;

use crate::base::blocking::thread_gone;

pub(crate) type Result<T> = std::result::Result<T, Error>;
pub(crate) type TopicConfig = BTreeMap<String, String>;

/// How long to wait before repeating a request whose answer may be stale. One broker can learn of a change
/// a moment after another.
pub(crate) const SECOND_LOOK: Duration = Duration::from_millis(500);
/// How many times `Cluster::extent_reaching` asks again before it accepts an end that is too low.
const DOUBTS: usize = 6;

/// Whether the error may go away if work restarts from the last commit.
pub(crate) fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Fenced)
}

pub(crate) fn evicted(member_id: &str) -> Error {
    Error::new(
        ErrorKind::Fenced,
        format!("this instance is no longer the group's member {member_id}"),
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TopicInfo {
    /// The topic id, which changes if the topic is deleted and created again. 0 if the broker has no topic
    /// ids.
    pub id: u128,
    pub partitions: u32,
    /// The replication factor.
    pub replicas: u32,
}

impl TopicInfo {
    pub fn has_id(&self) -> bool {
        self.id != 0
    }

    /// Whether this can be the topic that had the id `earlier`. True if either id is unknown.
    pub fn may_be(&self, earlier: u128) -> bool {
        self.id == earlier || !self.has_id() || earlier == 0
    }
}

pub(crate) fn counts(topics: BTreeMap<String, TopicInfo>) -> BTreeMap<String, u32> {
    topics.into_iter().map(|(name, info)| (name, info.partitions)).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TopicSpec {
    pub name: String,
    pub partitions: u32,
    pub config: TopicConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct CommittedOffset {
    pub offset: i64,
    /// The leader epoch of the record before `offset`, or a later one, if that is known.
    pub leader_epoch: Option<i32>,
    pub metadata: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Group {
    /// Whether the broker lists the group. It does not list one that uses `group.protocol=streams`, though
    /// that group's offsets are visible.
    pub exists: bool,
    /// Whether the members are known to use Millbeck's assignor, which keeps Kafka Streams out of the
    /// group.
    pub ours: bool,
    /// False during a rebalance, when `members` may lack an instance that is about to start work.
    pub stable: bool,
    pub members: Vec<String>,
}

impl Group {
    pub fn has(&self, member_id: &str) -> bool {
        self.members.iter().any(|member| member == member_id)
    }
}

/// What a consumer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Source topics, at the configured isolation level. With `abreast`, the partitions must advance
    /// together. Without it, some may get well ahead of the others.
    Input { abreast: bool },
    /// Changelogs, always read-committed.
    Restore,
    /// The topics of global stores, always read-committed.
    Global,
    /// The control topic, through which the instances coordinate. It has little traffic but needs low
    /// latency.
    Control,
}

/// One application instance's connection to a cluster. Every call ends within a timeout.
#[async_trait]
pub(crate) trait Cluster: Send + Sync {
    async fn topic_names(&self) -> Result<Vec<String>>;

    /// Describes `topics`, leaving out those that do not exist.
    async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>>;

    /// The partition counts from [`describe`](Self::describe). Commits wait for this, so it never queues
    /// behind other requests.
    async fn partition_counts(&self, topics: Vec<String>) -> Result<BTreeMap<String, u32>> {
        Ok(counts(self.describe(topics).await?))
    }

    /// The settings of `topics`, leaving out the topics for which the broker returns none.
    async fn topic_configs(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>>;

    /// Creates topics, ignoring those that already exist. Each gets at least `replicas` replicas, unless
    /// `replication.factor` is set.
    async fn create_topics(&self, topics: Vec<TopicSpec>, replicas: u32) -> Result<()>;

    /// Changes some of a topic's settings, and leaves the others.
    async fn alter_topic(&self, topic: &str, settings: TopicConfig) -> Result<()>;

    /// Deletes each partition's records before an offset.
    async fn delete_records(&self, before: Vec<(TopicPartition, i64)>) -> Result<()>;

    /// The range from a partition's first offset to its high watermark, so open transactions are included.
    async fn extent(&self, partition: &TopicPartition) -> Result<Range<i64>>;

    /// The high watermarks of `partitions`, in the same order. This is cheap enough to call many times a
    /// second, and never queues behind slow requests.
    async fn ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>>;

    /// The last stable offsets of `partitions`, in the same order. A read-committed reader gets that far
    /// without waiting for a transaction.
    async fn stable_ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>>;

    /// The [`extent`](Self::extent) of a partition that is known to have reached `offset`. A lower end may
    /// come from a deposed leader, and believing it would repeat work, so it is returned only if it
    /// persists.
    async fn extent_reaching(&self, partition: &TopicPartition, offset: i64) -> Result<Range<i64>> {
        for _ in 0..DOUBTS {
            match self.extent(partition).await? {
                extent if extent.end >= offset => return Ok(extent),
                _ => tokio::time::sleep(SECOND_LOOK).await,
            }
        }
        self.extent(partition).await
    }

    /// The extent of a partition that is known to have reached `position`, and its
    /// [`truncation`](Self::truncation).
    async fn extent_since(
        &self,
        partition: &TopicPartition,
        position: LogPosition,
    ) -> Result<(Range<i64>, Option<i64>)> {
        let truncation = self.truncation(partition, position).await?;
        let extent = self.extent_reaching(partition, truncation.unwrap_or(position.offset)).await?;
        Ok((extent, truncation))
    }

    /// The offset at which a partition's log was cut short, if it has lost records before `position`. The log may
    /// have grown past that position again. A client without leader epochs cannot tell, and gives `None`.
    async fn truncation(
        &self,
        _partition: &TopicPartition,
        _position: LogPosition,
    ) -> Result<Option<i64>> {
        Ok(None)
    }

    /// The group's committed offsets, in the order of `partitions`. Waits for any open transaction that
    /// includes one of them.
    async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>>;

    /// Like `committed`, but does not wait for open transactions, so a task must not start from these
    /// offsets. It is as cheap as [`ends`](Self::ends).
    async fn committed_so_far(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>>;

    /// The [`committed`](Self::committed) offset of one partition.
    async fn committed_offset(&self, partition: &TopicPartition) -> Result<Option<i64>> {
        Ok(self.committed(vec![partition.clone()]).await?.pop().flatten().map(|it| it.offset))
    }

    /// All the committed offsets of `group`, which can be another application's. This does not wait for
    /// open transactions, so a task must not start from these offsets.
    async fn offsets_of(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>>;

    async fn group(&self) -> Result<Group>;

    /// Fails if the broker has evicted `member_id`. An instance that was frozen may not have noticed yet.
    async fn confirm_member(&self, member_id: &str) -> Result<()> {
        if self.group().await?.has(member_id) { Ok(()) } else { Err(evicted(member_id)) }
    }

    /// Creates a consumer whose prefetch allowance is divided among `partitions` partitions.
    async fn consumer(&self, purpose: Purpose, partitions: usize) -> Result<Arc<dyn Consumer>>;

    /// Joins the group, subscribed to `topic` alone.
    async fn join(&self, topic: &str) -> Result<Arc<dyn Member>>;
}

/// A stream of one partition's record batches. It prefetches only a little, and ends after an error.
///
/// A batch counts against the consumer's memory allowance until the feed is polled again. A batch's
/// `caught_up` flag holds until the next batch, which may be an empty one that only clears the flag.
pub(crate) type Feed = BoxStream<'static, Result<Fetched>>;

pub(crate) trait Consumer: Send + Sync {
    /// Reads until the feed is dropped. A position that is out of range or has been truncated away is an error.
    fn read(&self, partition: TopicPartition, from: LogPosition) -> Feed;
}

/// An instance's membership of the group, as far as its client knows.
#[derive(Clone, Debug, Default)]
pub(crate) struct MembershipState {
    /// The current member id. Ids are never reused: an evicted instance rejoins under a new one.
    pub member_id: Option<String>,
    /// Changes with each rebalance.
    pub generation: i32,
    /// Whether the broker refuses the join because the group's members use another protocol.
    pub refused: bool,
    /// Whether this member is assigned the subscribed topic's partition, which makes it the one that
    /// assigns tasks to instances.
    pub leader: bool,
    /// The fatal error that has ended the membership for good.
    pub fault: Option<Error>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ProducerSpec {
    pub transactional_id: Option<String>,
    /// Whether `Producer::send` can track offsets. That needs a delivery report for every record, which has
    /// a cost.
    pub tracks: bool,
    /// Whether the producer writes the control topic, to which the user's limit on record size does not
    /// apply.
    pub control: bool,
    /// The largest batch that all of the producer's topics accept.
    pub max_batch_bytes: Option<u64>,
    /// The application's changelogs and repartition topics.
    pub internal_topics: BTreeSet<String>,
}

/// For each partition, the position after the last tracked record that a producer has written there.
pub(crate) type Ends = BTreeMap<TopicPartition, LogPosition>;

#[async_trait]
pub(crate) trait Member: Send + Sync {
    fn membership_state(&self) -> watch::Receiver<MembershipState>;

    /// Creates a producer. With a transactional id, this first fences that id's previous producer and ends
    /// its open transaction.
    async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>>;

    /// Leaves the group. Unless `for_good` is set, a static member stays in it until its session times out
    /// or another instance joins with its `group.instance.id`.
    async fn leave(&self, for_good: bool);
}

/// Sends records and commits offsets. After any error, only `abort` may be called.
#[async_trait]
pub(crate) trait Producer: Send {
    /// Queues records, each tagged with its partition. A transactional producer begins a transaction if
    /// none is open. With `track`, the next `flush` reports the offset of the batch's last record.
    async fn send(&mut self, topic: Arc<str>, records: Batch<u32>, track: bool) -> Result<()>;

    /// Waits until every record is acknowledged.
    async fn flush(&mut self) -> Result<Ends>;

    /// Commits `offsets` and any open transaction. Call `flush` first. Fails if the instance's member id is
    /// no longer `member_id`. After an error, the commit may or may not have happened.
    async fn commit(
        &mut self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()>;

    /// Drops what is unsent and, as far as the broker allows, aborts the transaction.
    async fn abort(&mut self);
}

/// Reads a partition from `offsets.start` until a batch reaches `offsets.end`, and then stops fetching it.
/// The last batch can go past the end.
pub(crate) fn read_range(
    consumer: &dyn Consumer,
    partition: &TopicPartition,
    offsets: Range<i64>,
) -> BoxStream<'static, Result<Fetched>> {
    read_until(consumer, partition, offsets.start.into(), offsets.end)
}

/// As [`read_range`], from a position that may have a leader epoch.
pub(crate) fn read_until(
    consumer: &dyn Consumer,
    partition: &TopicPartition,
    from: LogPosition,
    end: i64,
) -> BoxStream<'static, Result<Fetched>> {
    let feed = (from.offset < end).then(|| consumer.read(partition.clone(), from));
    Box::pin(stream::unfold(feed, move |feed| async move {
        let mut feed = feed?;
        let fetched = feed.next().await.unwrap_or_else(|| Err(thread_gone()));
        let more = fetched.as_ref().is_ok_and(|fetched| fetched.next_offset < end);
        Some((fetched, more.then_some(feed)))
    }))
}
