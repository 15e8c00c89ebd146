//! The requests that only an [`Operator`](crate::admin) makes, for a reset or a savepoint. An instance never does.

use std::collections::BTreeMap;
use std::sync::Weak;

use futures::executor::block_on;
use millbeck_core::{Timestamp, TopicPartition};
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigSource, OwnedResourceSpecifier, ResourceSpecifier,
};
use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::watch;

use super::context::KafkaContext;
use super::errors::{from_code, from_kafka};
use super::producer::KafkaProducer;
use super::{Connection, KafkaConsumer, list_offset};
use crate::cluster::{CommittedOffset, Producer, ProducerSpec, Result, TopicConfig};

impl Connection {
    /// The offset of the first record whose timestamp is `time` or later, if there is one.
    pub async fn offset_at(&self, at: &TopicPartition, time: Timestamp) -> Result<Option<i64>> {
        let (asked, timeout) = (at.clone(), self.config.request_timeout());
        let find = move |client: &KafkaConsumer| {
            let wanted = Offset::Offset(time.as_millis().max(0));
            match list_offset(client, &asked, wanted, timeout)? {
                Some(Offset::Offset(offset)) => Ok(Some(offset)),
                Some(Offset::End) => Ok(None),
                _ => Err(KafkaError::MetadataFetch(Code::OffsetNotAvailable)),
            }
        };
        let failed = |error| from_kafka("find the offset of a time", &error);
        let found = self.metadata.ask(move |client| find(client).map_err(failed)).await;
        found.map_err(|error| error.on_partition(at))
    }

    /// Commits offsets without joining the group. The broker refuses this while the group has members.
    pub async fn commit_from_outside(
        &self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
    ) -> Result<()> {
        // Commit one topic at a time: librdkafka reports an error only if every partition was refused
        // (see `rd_kafka_handle_OffsetCommit`).
        for offsets in offsets.chunk_by(|(one, _), (other, _)| one.topic == other.topic) {
            let (topic, offsets) = (&offsets[0].0.topic, offsets.to_vec());
            let commit = move |client: &KafkaConsumer| {
                let mut list = TopicPartitionList::new();
                for (at, committed) in &offsets {
                    let mut entry = list.add_partition(&at.topic, at.partition.cast_signed());
                    entry.set_offset(Offset::Offset(committed.offset))?;
                    entry.set_metadata(&committed.metadata);
                }
                client.commit(&list, CommitMode::Sync)
            };
            let failed = |error| match from_kafka("commit the new offsets", &error) {
                error if error.kind() == millbeck_core::ErrorKind::Fenced => {
                    error.advise("Stop every instance")
                }
                error => error,
            };
            let done = self.offsets.ask(move |client| commit(client).map_err(failed)).await;
            done.map_err(|error| error.on_topic(topic))?;
        }
        Ok(())
    }

    /// A producer that belongs to no member of the group, and so cannot commit offsets.
    pub async fn outside_producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        let no_member = watch::channel(Weak::new()).1;
        Ok(Box::new(KafkaProducer::spawn(&self.config, spec, no_member).await?))
    }

    /// The settings that `topics` have been given, without the broker's defaults. A topic whose settings are
    /// denied is left out.
    pub async fn own_settings(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>> {
        const DOING: &str = "read the settings of the internal topics";
        let describe = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let wanted = Vec::from_iter(topics.iter().map(|it| ResourceSpecifier::Topic(it)));
            let described = block_on(admin.describe_configs(&wanted, options))
                .map_err(|error| from_kafka(DOING, &error))?;
            let mut settings = BTreeMap::new();
            for resource in described {
                let resource = resource.map_err(|code| from_code(DOING, code, ""))?;
                // rdkafka turns a topic's error into an empty list.
                if let OwnedResourceSpecifier::Topic(topic) = resource.specifier
                    && !resource.entries.is_empty()
                {
                    let entries = resource.entries.into_iter();
                    let own = entries.filter(|it| it.source == ConfigSource::DynamicTopic);
                    settings
                        .insert(topic, own.filter_map(|it| Some((it.name, it.value?))).collect());
                }
            }
            Ok(settings)
        };
        self.administer(describe).await
    }

    /// Deletes the group with all its offsets. Succeeds if it is already gone, and fails if it has members.
    pub async fn delete_group(&self) -> Result<()> {
        const DOING: &str = "delete the group's offsets";
        let group = self.config.application_id().to_owned();
        let delete = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let results = block_on(admin.delete_groups(&[&group], options))
                .map_err(|error| from_kafka(DOING, &error))?;
            results.into_iter().try_for_each(|result| match result {
                Ok(_) | Err((_, Code::GroupIdNotFound)) => Ok(()),
                Err((_, code)) => Err(from_code(DOING, code, "")),
            })
        };
        self.administer(delete).await
    }

    /// Deletes a topic. Succeeds if the topic is already gone.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        const DOING: &str = "delete an internal topic";
        let name = topic.to_owned();
        let delete = move |admin: &AdminClient<KafkaContext>, options: &AdminOptions| {
            let results = block_on(admin.delete_topics(&[&name], options))
                .map_err(|error| from_kafka(DOING, &error))?;
            results.into_iter().try_for_each(|result| match result {
                Ok(_) | Err((_, Code::UnknownTopicOrPartition)) => Ok(()),
                Err((_, code)) => Err(from_code(DOING, code, "")),
            })
        };
        self.administer(delete).await.map_err(|error| error.on_topic(topic))
    }
}
