//! Which simulated broker leads each partition, and the requests that ask about leaders, epochs and ends.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::{BROKERS, Broker, Brokers, Outcome, PORT, Partition, Store, code_of, text};
use crate::clients::memory::log::Log;
use crate::sim::lock;
use crate::sim::world::Shared;

#[derive(Clone)]
pub(super) struct Leadership {
    pub broker: i32,
    /// The offset at which each leader epoch began.
    starts: Vec<i64>,
}

impl Leadership {
    pub fn epoch(&self) -> i32 {
        self.starts.len() as i32 - 1
    }

    /// The epoch in which the record at `offset` was written.
    pub fn epoch_at(&self, offset: i64) -> i32 {
        self.starts.partition_point(|&start| start <= offset) as i32 - 1
    }
}

/// A partition that the broker leads.
pub(super) struct Led<'a> {
    pub partition: Partition,
    pub log: &'a mut Log,
    pub leadership: Leadership,
}

impl Brokers {
    pub(super) fn leadership(&mut self, partition: Partition) -> &mut Leadership {
        self.leaders
            .entry(partition)
            .or_insert_with(|| Leadership { broker: partition.1 % BROKERS, starts: vec![0] })
    }

    /// Elects a leader for one partition, picked at random. No record is lost by that.
    pub fn hold_election(world: &Shared) {
        world.cluster.change(|store| {
            let logs = store
                .topics
                .values()
                .flat_map(|it| (0..).zip(&it.logs).map(|(number, log)| (it.id, number, log)));
            let logs = Vec::from_iter(logs);
            let Some(&(id, number, log)) =
                logs.get(world.roll(0..logs.len().max(1) as u64) as usize)
            else {
                return;
            };
            let mut brokers = lock(&world.brokers);
            let leadership = brokers.leadership((Uuid::from_u128(id), number));
            leadership.broker = world.roll(0..BROKERS as u64) as i32;
            leadership.starts.push(log.extent().end);
        });
    }
}

impl Broker {
    /// Finds a partition, and checks that this broker leads it in the `epoch` that the client knows of, if any.
    pub(super) fn led<'a>(
        &self,
        (brokers, store): (&mut Brokers, &'a mut Store),
        (topic, number): (&str, i32),
        epoch: i32,
    ) -> Outcome<Led<'a>> {
        let topic = store.topics.get_mut(topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
        let partition = (Uuid::from_u128(topic.id), number);
        let log =
            topic.logs.get_mut(number as usize).ok_or(ResponseError::UnknownTopicOrPartition)?;
        match brokers.leadership(partition).clone() {
            leadership if leadership.broker != self.id => Err(ResponseError::NotLeaderOrFollower),
            leadership if (0..leadership.epoch()).contains(&epoch) => {
                Err(ResponseError::FencedLeaderEpoch)
            }
            leadership if epoch > leadership.epoch() => Err(ResponseError::UnknownLeaderEpoch),
            leadership => Ok(Led { partition, log, leadership }),
        }
    }

    pub(super) fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let listed = |id: i32| {
            MetadataResponseBroker::default()
                .with_node_id(id.into())
                .with_host(text(&id.to_string()))
                .with_port(PORT)
        };
        let describe = |name: TopicName| {
            let described = MetadataResponseTopic::default().with_name(Some(name.clone()));
            self.inspect(|brokers, store| {
                let Some(topic) = store.topics.get(name.as_str()) else {
                    return described
                        .with_error_code(ResponseError::UnknownTopicOrPartition.code());
                };
                let id = Uuid::from_u128(topic.id);
                let partitions = (0..topic.logs.len() as i32).map(|number| {
                    let leadership = brokers.leadership((id, number));
                    MetadataResponsePartition::default()
                        .with_partition_index(number)
                        .with_leader_id(leadership.broker.into())
                        .with_leader_epoch(leadership.epoch())
                });
                described.with_topic_id(id).with_partitions(partitions.collect())
            })
        };
        let names = request.topics.into_iter().flatten().filter_map(|topic| topic.name);
        MetadataResponse::default()
            .with_brokers((0..BROKERS).map(listed).collect())
            .with_topics(names.map(describe).collect())
    }

    pub(super) fn list_offsets(&self, request: ListOffsetsRequest) -> ListOffsetsResponse {
        const EARLIEST: i64 = -2;
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|asked| {
                let found = self.inspect(|brokers, store| {
                    let at = (topic.name.as_str(), asked.partition_index);
                    let Led { log, leadership, .. } =
                        self.led((brokers, store), at, asked.current_leader_epoch)?;
                    Ok(match (asked.timestamp, request.isolation_level) {
                        (EARLIEST, _) => {
                            (log.extent().start, leadership.epoch_at(log.extent().start))
                        }
                        (_, 0) => (log.extent().end, leadership.epoch()),
                        _ => (log.stable_end(), leadership.epoch()),
                    })
                });
                let (offset, epoch) = found.unwrap_or((-1, -1));
                ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code(code_of(&found))
                    .with_offset(offset)
                    .with_leader_epoch(epoch)
            });
            ListOffsetsTopicResponse::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    pub(super) fn epoch_ends(
        &self,
        request: OffsetForLeaderEpochRequest,
    ) -> OffsetForLeaderEpochResponse {
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|asked| {
                let end = self.inspect(|brokers, store| {
                    let at = (topic.topic.as_str(), asked.partition);
                    let Led { log, leadership, .. } =
                        self.led((brokers, store), at, asked.current_leader_epoch)?;
                    Ok(leadership
                        .starts
                        .get(asked.leader_epoch as usize + 1)
                        .copied()
                        .unwrap_or(log.extent().end))
                });
                EpochEndOffset::default()
                    .with_partition(asked.partition)
                    .with_error_code(code_of(&end))
                    .with_leader_epoch(asked.leader_epoch)
                    .with_end_offset(end.unwrap_or(-1))
            });
            OffsetForLeaderTopicResult::default()
                .with_topic(topic.topic.clone())
                .with_partitions(partitions.collect())
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}
