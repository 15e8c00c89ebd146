//! The `Cluster` of a simulated instance. Records and offsets take the batch path. The other requests go to the
//! in-memory cluster over a [`Link`], which delays and loses them at random.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use millbeck_core::{LogPosition, TopicPartition};

use super::member::SimulatedMember;
use super::network::Link;
use crate::clients::batch;
use crate::clients::memory::Connection;
use crate::cluster::{
    Cluster, CommittedOffset, Consumer, Feed, Group, Member, Purpose, Result, TopicConfig,
    TopicInfo, TopicSpec,
};
use crate::config::Config;

#[derive(Clone)]
pub(super) struct Client {
    pub link: Arc<Link>,
    pub broker: Connection,
    pub batches: Arc<batch::Connection>,
    pub config: Arc<Config>,
}

impl Client {
    async fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        question: impl FnOnce(Connection) -> F,
    ) -> Result<T> {
        self.link.request(question(self.broker.clone())).await
    }
}

#[async_trait]
impl Cluster for Client {
    async fn topic_names(&self) -> Result<Vec<String>> {
        self.ask(|it| async move { it.topic_names().await }).await
    }

    async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>> {
        self.ask(|it| async move { it.describe(topics).await }).await
    }

    async fn topic_configs(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>> {
        self.ask(|it| async move { it.topic_configs(topics).await }).await
    }

    async fn create_topics(&self, topics: Vec<TopicSpec>, replicas: u32) -> Result<()> {
        self.ask(|it| async move { it.create_topics(topics, replicas).await }).await
    }

    async fn alter_topic(&self, topic: &str, settings: TopicConfig) -> Result<()> {
        let topic = topic.to_owned();
        self.ask(|it| async move { it.alter_topic(&topic, settings).await }).await
    }

    async fn delete_records(&self, before: Vec<(TopicPartition, i64)>) -> Result<()> {
        self.ask(|it| async move { it.delete_records(before).await }).await
    }

    async fn partition_counts(&self, topics: Vec<String>) -> Result<BTreeMap<String, u32>> {
        self.batches.partition_counts(topics).await
    }

    async fn extent(&self, partition: &TopicPartition) -> Result<Range<i64>> {
        self.batches.extent(partition).await
    }

    async fn truncation(
        &self,
        partition: &TopicPartition,
        position: LogPosition,
    ) -> Result<Option<i64>> {
        self.batches.truncation(partition, position).await
    }

    async fn ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        self.batches.ends(partitions).await
    }

    async fn stable_ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        self.batches.stable_ends(partitions).await
    }

    async fn committed_so_far(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        self.batches.committed_so_far(partitions).await
    }

    async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        self.batches.committed(partitions).await
    }

    async fn offsets_of(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        let group = group.to_owned();
        self.ask(|it| async move { it.offsets_of(&group).await }).await
    }

    async fn group(&self) -> Result<Group> {
        let mut group = self.ask(|it| async move { it.group().await }).await?;
        // The in-memory cluster rebalances instantly, but a real broker lists only some members during a
        // rebalance. Imitate that, as often as the link loses a message.
        if self.link.loses() {
            group.stable = false;
            group.members.retain(|_| self.link.world.chance(0.7));
        }
        Ok(group)
    }

    async fn consumer(&self, purpose: Purpose, partitions: usize) -> Result<Arc<dyn Consumer>> {
        let consumer = self.batches.consumer(purpose, partitions).await?;
        Ok(Arc::new(SimulatedConsumer { link: self.link.clone(), purpose, consumer }))
    }

    async fn join(&self, topic: &str) -> Result<Arc<dyn Member>> {
        Ok(Arc::new(SimulatedMember::join(self.clone(), topic)))
    }
}

struct SimulatedConsumer {
    link: Arc<Link>,
    purpose: Purpose,
    consumer: Arc<dyn Consumer>,
}

impl Consumer for SimulatedConsumer {
    fn read(&self, partition: TopicPartition, from: LogPosition) -> Feed {
        if matches!(self.purpose, Purpose::Input { .. }) {
            // The simulation checks that only a process that has read an input commits offsets for it.
            self.link.world.note_reader(self.link.process, &partition);
        }
        self.consumer.read(partition, from)
    }
}
