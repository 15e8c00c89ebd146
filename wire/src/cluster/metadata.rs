//! The brokers' addresses and the partitions' leaders, as a client has last heard of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::MetadataResponse;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use millbeck_core::TopicPartition;
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::settings::Address;

pub(crate) type BrokerId = i32;

/// A partition's leader. As in the protocol, -1 stands for no broker, or for an unknown epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Leader {
    pub broker: BrokerId,
    pub epoch: i32,
}

impl Leader {
    pub const UNKNOWN: Self = Self { broker: -1, epoch: -1 };
}

/// Where to send a partition's requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub leader: Leader,
    pub address: Arc<Address>,
    /// Nil if the broker has no topic ids.
    pub topic_id: Uuid,
}

#[derive(Default)]
struct Topic {
    id: Uuid,
    error_code: i16,
    /// By partition number.
    leaders: Vec<Leader>,
    /// The number of the refresh that described the topic last.
    refresh: u64,
}

#[derive(Default)]
pub(crate) struct Metadata {
    brokers: BTreeMap<BrokerId, Arc<Address>>,
    topics: BTreeMap<String, Topic>,
    /// How many refreshes have begun.
    pub refreshes: u64,
}

impl Metadata {
    pub fn addresses(&self) -> Vec<Address> {
        self.brokers.values().map(|address| Address::clone(address)).collect()
    }

    pub fn address(&self, broker: BrokerId) -> Option<Arc<Address>> {
        self.brokers.get(&broker).cloned()
    }

    /// Whether `topic` was described by a refresh that began after the first so many.
    pub fn is_newer_than(&self, topic: &str, refreshes: u64) -> bool {
        self.topics.get(topic).is_some_and(|topic| topic.refresh > refreshes)
    }

    fn topic(&self, name: &str) -> Result<&Topic> {
        let topic = self.topics.get(name).ok_or(ResponseError::LeaderNotAvailable)?;
        Error::check(topic.error_code).map(|()| topic)
    }

    pub fn partition_count(&self, topic: &str) -> Result<u32> {
        Ok(self.topic(topic)?.leaders.len() as u32)
    }

    /// Fails with `LeaderNotAvailable` if a refresh is needed, or else with the broker's error for the topic.
    pub fn route(&self, at: &TopicPartition) -> Result<Route> {
        let find = || {
            let topic = self.topic(&at.topic)?;
            let leader = topic.leaders.get(at.partition as usize);
            let leader = *leader.ok_or(ResponseError::UnknownTopicOrPartition)?;
            let address = self.address(leader.broker).ok_or(ResponseError::LeaderNotAvailable)?;
            Ok(Route { leader, address, topic_id: topic.id })
        };
        find().map_err(|error: Error| error.on(at))
    }

    /// Applies the answer to the latest refresh.
    pub fn update(&mut self, answer: MetadataResponse) {
        self.brokers.clear();
        answer.brokers.iter().for_each(|it| self.note_broker(*it.node_id, &it.host, it.port));
        for described in &answer.topics {
            if let Some(name) = &described.name {
                let topic = self.topics.entry(name.to_string()).or_default();
                topic.update(described);
                topic.refresh = self.refreshes;
            }
        }
    }

    pub fn note_broker(&mut self, id: BrokerId, host: &str, port: i32) {
        self.brokers.extend(Address::advertised(host, port).map(|address| (id, Arc::new(address))));
    }

    /// Notes that a request to the leader `asked` has failed. The partition then has no route until a refresh,
    /// unless a later leader is known, or the broker has named one as `hint` (KIP-951).
    pub fn note_failure(&mut self, at: &TopicPartition, asked: Leader, hint: Leader) {
        let topic = self.topics.get_mut(&*at.topic);
        let Some(known) = topic.and_then(|it| it.leaders.get_mut(at.partition as usize)) else {
            return;
        };
        if hint.epoch > known.epoch {
            *known = hint;
        } else if *known == asked {
            known.broker = Leader::UNKNOWN.broker;
        }
    }

    /// Forgets the leaders and their epochs, so that the next refresh is believed whatever it says.
    pub fn forget_leaders(&mut self) {
        self.topics.clear();
    }
}

impl Topic {
    fn update(&mut self, described: &MetadataResponseTopic) {
        self.error_code = described.error_code;
        if described.error_code != 0 {
            return;
        }
        // Without an id, a lower epoch may be that of a new topic with the same name.
        if described.topic_id != self.id || self.id.is_nil() {
            (self.id, self.leaders) = (described.topic_id, Vec::new());
        }
        self.leaders.resize(self.leaders.len().max(described.partitions.len()), Leader::UNKNOWN);
        for partition in &described.partitions {
            let leader = Leader { broker: *partition.leader_id, epoch: partition.leader_epoch };
            let index = usize::try_from(partition.partition_index).ok();
            // A lower epoch comes from a broker that has not heard of the latest election.
            let known = index.and_then(|index| self.leaders.get_mut(index));
            if let Some(known) =
                known.filter(|known| leader.epoch >= known.epoch || leader.epoch < 0)
            {
                *known = leader;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::metadata_response::{
        MetadataResponseBroker, MetadataResponsePartition,
    };

    use super::*;
    use crate::connection::text;

    fn answer(topic_id: u128, broker: BrokerId, epoch: i32) -> MetadataResponse {
        let listed = |id: i32| {
            MetadataResponseBroker::default()
                .with_node_id(id.into())
                .with_host(text("h"))
                .with_port(id)
        };
        let partition = MetadataResponsePartition::default()
            .with_leader_id(broker.into())
            .with_leader_epoch(epoch);
        let topic = MetadataResponseTopic::default()
            .with_name(Some(text("t")))
            .with_topic_id(Uuid::from_u128(topic_id))
            .with_partitions(vec![partition]);
        MetadataResponse::default()
            .with_brokers((1..=3).map(listed).collect())
            .with_topics(vec![topic])
    }

    #[test]
    fn a_deposed_leader_is_not_believed_again_unless_the_topic_is_new() {
        let (mut metadata, at) = (Metadata::default(), TopicPartition::new("t", 0));
        let mut leader_after = |answer| {
            metadata.update(answer);
            metadata.route(&at).unwrap().leader.broker
        };
        let answers = [answer(7, 1, 4), answer(7, 2, 5), answer(7, 1, 4), answer(8, 3, 0)];
        assert_eq!(answers.map(&mut leader_after), [1, 2, 2, 3]);
    }

    #[test]
    fn a_failure_leaves_no_route_unless_a_later_leader_is_known() {
        let (mut metadata, at) = (Metadata::default(), TopicPartition::new("t", 0));
        let (first, second) = (Leader { broker: 1, epoch: 4 }, Leader { broker: 2, epoch: 5 });
        metadata.update(answer(7, 1, 4));
        let mut leader_after = |(asked, hint)| {
            metadata.note_failure(&at, asked, hint);
            metadata.route(&at).ok().map(|route| route.leader)
        };
        let failures = [(first, second), (first, Leader::UNKNOWN), (second, first)];
        assert_eq!(failures.map(&mut leader_after), [Some(second), Some(second), None]);
    }
}
