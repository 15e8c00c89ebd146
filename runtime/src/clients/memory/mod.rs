//! A Kafka cluster inside the process, for tests, demos and the simulation.
//!
//! `broker` holds its state, with a `log` for each partition. `connection` and `producer` implement the
//! `cluster` traits on it. `losses` and `oracle` let the simulation damage and inspect it.

pub(crate) mod broker;
mod connection;
pub(crate) mod log;
#[cfg(feature = "harness")]
pub(crate) mod losses;
#[cfg(feature = "harness")]
mod oracle;
mod producer;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use millbeck_core::partitioner::partition_for_key;
use millbeck_core::{Error, ErrorKind, Record, Topic, TopicPartition, check_name};
use tokio::sync::watch;

use self::broker::Broker;
pub(crate) use self::connection::Connection;
use crate::cluster::TopicSpec;

/// A fault to [inject](MemoryCluster::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Every instance loses its place in its group now, and joins again as a new member.
    EvictMembers,
    /// The next records that an application sends are not delivered.
    FailDelivery,
    /// The next commit is refused.
    RefuseCommit,
    /// The next commit happens, but its sender is told that it timed out.
    LoseCommitReply,
}

/// A Kafka cluster in memory, with partitions, transactions, groups and fencing, for tests and demos.
///
/// Pass it to [`ConfigBuilder::memory_cluster`](crate::ConfigBuilder::memory_cluster) to run a whole
/// application on it. It never compacts or expires anything, so it is not for production. Clones
/// are handles to the same cluster.
#[derive(Clone, Default)]
pub struct MemoryCluster(Arc<Shared>);

#[derive(Default)]
struct Shared {
    broker: Mutex<Broker>,
    changes: watch::Sender<()>,
}

impl MemoryCluster {
    /// A cluster with no topics.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut Broker) -> T) -> T {
        look(&mut self.0.broker.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Like `inspect`, but also wakes everything that waits for a change.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Broker) -> T) -> T {
        let outcome = self.inspect(change);
        self.0.changes.send_replace(());
        outcome
    }

    /// Aborts a transaction and fences its transactional `id`, if it is still open after `timeout`.
    pub(crate) fn expire_later(&self, id: String, transaction: u64, timeout: Duration) {
        let cluster = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(timeout).await;
            let is_open =
                |broker: &mut Broker| broker.open_transactions().any(|it| it.number == transaction);
            cluster.change(|broker| is_open(broker).then(|| broker.fence(&id)));
        });
    }

    /// Creates a topic.
    ///
    /// # Errors
    /// If the topic exists, if Kafka would refuse its name, or if `partitions` is 0.
    pub fn create_topic(&self, name: &str, partitions: u32) -> Result<(), Error> {
        let refuse = |reason: String| Error::new(ErrorKind::Topic, reason).on_topic(name);
        check_name("topic name", name).map_err(refuse)?;
        self.change(|broker| match partitions {
            0 => Err(refuse("a topic needs at least one partition".into())),
            _ if broker.topics.contains_key(name) => Err(refuse("the topic exists already".into())),
            _ => {
                broker.create_topic(TopicSpec {
                    name: name.into(),
                    partitions,
                    config: Default::default(),
                });
                Ok(())
            }
        })
    }

    /// Writes a record, partitioned by the hash of its key as in Java's producer. Records with a null key
    /// go to each partition in turn.
    ///
    /// # Errors
    /// If the topic does not exist, or the record cannot be serialized.
    pub fn produce<K: Send + 'static, V: Send + 'static>(
        &self,
        topic: &Topic<K, V>,
        record: Record<K, V>,
    ) -> Result<(), Error> {
        let mut buffers = Default::default();
        let raw = topic.encode(&record, &mut buffers)?;
        self.change(|broker| {
            let partitions = partition_count(broker, topic.name())?;
            let partition = match raw.key {
                Some(key) => partition_for_key(key, partitions),
                None => (broker.fresh_number() % u64::from(partitions)) as u32,
            };
            broker.log(&TopicPartition::new(topic.name(), partition))?.append(raw, None);
            Ok(())
        })
    }

    /// Returns every committed record of a topic, one partition after another.
    ///
    /// # Errors
    /// If the topic does not exist, or a record cannot be deserialized.
    pub fn records<K: Send + 'static, V: Send + 'static>(
        &self,
        topic: &Topic<K, V>,
    ) -> Result<Vec<Record<K, V>>, Error> {
        let batches = self.inspect(|broker| {
            let mut batches = Vec::new();
            for partition in 0..partition_count(broker, topic.name())? {
                let log = broker.log(&TopicPartition::new(topic.name(), partition))?;
                batches.extend(log.committed());
            }
            Ok::<_, Error>(batches)
        })?;
        batches.iter().flat_map(|batch| batch.iter()).map(|(raw, _)| topic.decode(raw)).collect()
    }

    /// Injects a fault, which happens once.
    pub fn inject(&self, fault: Fault) {
        self.change(|broker| match fault {
            Fault::EvictMembers => broker.evict_members(),
            waiting => broker.faults.push_back(waiting),
        });
    }
}

fn partition_count(broker: &Broker, topic: &str) -> Result<u32, Error> {
    let missing = || {
        Error::new(ErrorKind::Topic, "there is no such topic")
            .on_topic(topic)
            .advise("Create it first")
    };
    Ok(broker.topics.get(topic).ok_or_else(missing)?.logs.len() as u32)
}

millbeck_core::debug_by_name!(MemoryCluster);
