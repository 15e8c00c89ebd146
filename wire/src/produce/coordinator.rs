//! A producer's requests to the coordinators: for its id and epoch, for its transactions, and for offsets.
//!
//! Kafka has two transaction protocols. In the first, the producer adds each partition and the group to the
//! transaction before it writes to them, and one epoch lasts for many transactions. In the second (KIP-890),
//! the brokers add them, and each transaction ends with a new epoch. A request's version says which is meant.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use millbeck_core::TopicPartition;

use super::{GroupMember, Offsets, ProduceSettings};
use crate::cluster::{Cluster, Coordinator};
use crate::connection::{Api, Versions, by_topic, text};
use crate::error::{Error, ErrorKind, Result};
use crate::records::Stamp;

const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    First,
    Second,
}

/// Who a producer is to the brokers.
#[derive(Clone)]
pub(super) struct Identity {
    cluster: Arc<Cluster>,
    transactional_id: Option<String>,
    protocol: Protocol,
    id: ProducerId,
    epoch: i16,
    timeout: Duration,
}

/// The first error among a response's `codes`, each with its topic and partition. A partition that was only not
/// attempted says less than the one that caused that.
fn check_all<'a>(codes: impl Iterator<Item = (&'a TopicName, i32, i16)>) -> Result<()> {
    let is_bystander = |code| code == ResponseError::OperationNotAttempted.code();
    let refused =
        codes.filter(|&(.., code)| code != 0).min_by_key(|&(.., code)| is_bystander(code));
    let Some((topic, partition, code)) = refused else { return Ok(()) };
    Error::check(code)
        .map_err(|it| it.on(&TopicPartition::new(topic.as_str(), partition.cast_unsigned())))
}

impl Identity {
    pub async fn obtain(cluster: Arc<Cluster>, settings: &ProduceSettings) -> Result<Self> {
        let (transactional_id, timeout) = (settings.transactional_id.clone(), settings.timeout);
        let (id, epoch, protocol) = (ProducerId(-1), -1, Protocol::First);
        let mut identity = Self { cluster, transactional_id, protocol, id, epoch, timeout };
        let request = identity.init_request();
        let check = |answer: &InitProducerIdResponse| Error::check(answer.error_code);
        let answer = if identity.transactional_id.is_some() {
            identity.protocol = identity.find_protocol().await?;
            identity.ask(request, InitProducerIdRequest::SPOKEN, check).await?
        } else {
            let ask = || identity.cluster.ask_any(request.clone(), check);
            identity.cluster.persist(timeout, ask).await?
        };
        Ok(Self { id: answer.producer_id, epoch: answer.producer_epoch, ..identity })
    }

    fn init_request(&self) -> InitProducerIdRequest {
        InitProducerIdRequest::default()
            .with_transactional_id(self.transactional_id())
            .with_transaction_timeout_ms(self.timeout.as_millis().try_into().unwrap_or(i32::MAX))
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
    }

    async fn find_protocol(&self) -> Result<Protocol> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("millbeck"))
            .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
        let answer =
            self.ask(request, ApiVersionsRequest::SPOKEN, |it| Error::check(it.error_code)).await?;
        let mut features = answer.finalized_features.iter();
        let has_second =
            features.any(|it| it.name == *"transaction.version" && it.max_version_level >= 2);
        Ok(if has_second { Protocol::Second } else { Protocol::First })
    }

    pub fn transactional_id(&self) -> Option<TransactionalId> {
        self.transactional_id.as_deref().map(text)
    }

    /// What goes on the producer's first batch in a partition.
    pub fn stamp(&self) -> Stamp {
        let is_transactional = self.transactional_id.is_some();
        Stamp { producer_id: *self.id, producer_epoch: self.epoch, sequence: 0, is_transactional }
    }

    /// Whether partitions must be [added](Self::add_partitions) to the transaction before they are written.
    pub fn adds_partitions(&self) -> bool {
        self.transactional_id.is_some() && self.protocol == Protocol::First
    }

    /// The versions of a request in this producer's protocol. `second` is its version in the second one.
    pub fn versions<R: Api>(&self, second: i16) -> Versions {
        if self.protocol == Protocol::Second { second..=second } else { R::SPOKEN }
    }

    /// Sends a request to the transaction's coordinator, and again after a refusal that may pass.
    async fn ask<R: Api + Clone>(
        &self,
        request: R,
        versions: Versions,
        check: impl Fn(&R::Response) -> Result<()>,
    ) -> Result<R::Response> {
        let coordinator =
            Coordinator::Transaction(self.transactional_id.clone().unwrap_or_default());
        let ask = || {
            self.cluster.ask_coordinator(&coordinator, (request.clone(), versions.clone()), &check)
        };
        self.cluster.persist(self.timeout, ask).await
    }

    /// `partitions` must be sorted.
    pub async fn add_partitions(&self, partitions: &[TopicPartition]) -> Result<()> {
        let topics = by_topic(partitions.iter().map(|at| (&at.topic, at.partition.cast_signed())));
        let topic = |(name, numbers)| {
            AddPartitionsToTxnTopic::default().with_name(name).with_partitions(numbers)
        };
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.transactional_id().unwrap_or_default())
            .with_v3_and_below_producer_id(self.id)
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(topics.map(topic).collect());
        let check = |answer: &AddPartitionsToTxnResponse| {
            check_all(answer.results_by_topic_v3_and_below.iter().flat_map(|topic| {
                let results = topic.results_by_partition.iter();
                results.map(|it| (&topic.name, it.partition_index, it.partition_error_code))
            }))
        };
        self.ask(request, AddPartitionsToTxnRequest::SPOKEN, check).await.map(drop)
    }

    /// Commits `offsets` and any transaction, all of whose records must have been acknowledged. The producer may
    /// have a new id or epoch afterwards.
    pub async fn commit(&mut self, offsets: &Offsets, member: &GroupMember) -> Result<()> {
        if offsets.is_empty() {
            // It is by its offsets that the broker refuses an evicted member's transaction.
            return Err(Error::new(ErrorKind::GaveUp, "a commit has no offsets"));
        }
        let Some(transactional_id) = self.transactional_id() else {
            return self
                .as_member(member, |generation| self.commit_plainly(offsets, member, generation))
                .await;
        };
        if self.adds_partitions() {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(transactional_id.clone())
                .with_producer_id(self.id)
                .with_producer_epoch(self.epoch)
                .with_group_id(text(&member.group));
            self.ask(request, AddOffsetsToTxnRequest::SPOKEN, |it| Error::check(it.error_code))
                .await?;
        }
        self.as_member(member, |generation| self.add_offsets(offsets, member, generation)).await?;
        let request = EndTxnRequest::default()
            .with_transactional_id(transactional_id)
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_committed(true);
        let ended = self
            .ask(request, self.versions::<EndTxnRequest>(5), |it| Error::check(it.error_code))
            .await?;
        if self.protocol == Protocol::Second {
            (self.id, self.epoch) = (ended.producer_id, ended.producer_epoch);
        }
        Ok(())
    }

    /// Has `send` commit offsets under the group's latest generation. A rebalance only delays that, as long as the
    /// member keeps its id.
    async fn as_member<F: Future<Output = Result<()>>>(
        &self,
        member: &GroupMember,
        send: impl Fn(i32) -> F,
    ) -> Result<()> {
        use ResponseError::{
            FencedInstanceId, IllegalGeneration, RebalanceInProgress, UnknownMemberId,
        };
        let attempt = || async {
            let evicted = || Error::new(ErrorKind::Evicted, "the group has evicted the member");
            let Err(error) = send((member.generation)().ok_or_else(evicted)?).await else {
                return Ok(());
            };
            Err(match error.refusal() {
                Some(IllegalGeneration | RebalanceInProgress) => {
                    Error::new(ErrorKind::Rebalancing, error)
                }
                Some(UnknownMemberId | FencedInstanceId) => evicted(),
                _ => error,
            })
        };
        self.cluster.persist(self.timeout, attempt).await
    }

    async fn add_offsets(
        &self,
        offsets: &Offsets,
        member: &GroupMember,
        generation: i32,
    ) -> Result<()> {
        let entries = offsets.iter().map(|(at, committed)| {
            let entry = TxnOffsetCommitRequestPartition::default()
                .with_partition_index(at.partition.cast_signed())
                .with_committed_offset(committed.position.offset)
                .with_committed_leader_epoch(committed.position.leader_epoch.unwrap_or(-1))
                .with_committed_metadata(Some(text(&committed.metadata)));
            (&at.topic, entry)
        });
        let topic = |(name, all)| {
            TxnOffsetCommitRequestTopic::default().with_name(name).with_partitions(all)
        };
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.transactional_id().unwrap_or_default())
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_group_id(text(&member.group))
            .with_generation_id_or_member_epoch(generation)
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance_id.as_deref().map(text))
            .with_topics(by_topic(entries).map(topic).collect());
        let check = |answer: &TxnOffsetCommitResponse| {
            check_all(answer.topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|it| (&topic.name, it.partition_index, it.error_code))
            }))
        };
        let (group, versions) =
            (Coordinator::Group(member.group.clone()), self.versions::<TxnOffsetCommitRequest>(5));
        self.cluster.ask_coordinator(&group, (request, versions), check).await.map(drop)
    }

    async fn commit_plainly(
        &self,
        offsets: &Offsets,
        member: &GroupMember,
        generation: i32,
    ) -> Result<()> {
        let entries = offsets.iter().map(|(at, committed)| {
            let entry = OffsetCommitRequestPartition::default()
                .with_partition_index(at.partition.cast_signed())
                .with_committed_offset(committed.position.offset)
                .with_committed_leader_epoch(committed.position.leader_epoch.unwrap_or(-1))
                .with_committed_metadata(Some(text(&committed.metadata)));
            (&at.topic, entry)
        });
        let topic =
            |(name, all)| OffsetCommitRequestTopic::default().with_name(name).with_partitions(all);
        let request = OffsetCommitRequest::default()
            .with_group_id(text(&member.group))
            .with_generation_id_or_member_epoch(generation)
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance_id.as_deref().map(text))
            .with_topics(by_topic(entries).map(topic).collect());
        let check = |answer: &OffsetCommitResponse| {
            check_all(answer.topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|it| (&topic.name, it.partition_index, it.error_code))
            }))
        };
        let group = Coordinator::Group(member.group.clone());
        self.cluster
            .ask_coordinator(&group, (request, OffsetCommitRequest::SPOKEN), check)
            .await
            .map(drop)
    }

    /// Aborts the transaction by asking for the next epoch (KIP-360). An `EndTxn` of the first protocol would keep
    /// the epoch, and a batch that is still on its way could then open a transaction that nobody ends.
    pub async fn abort(&self) {
        let begun = ResponseError::ConcurrentTransactions.code();
        let check = |it: &InitProducerIdResponse| {
            if it.error_code == begun { Ok(()) } else { Error::check(it.error_code) }
        };
        let hurried = Self { timeout: ABORT_TIMEOUT, ..self.clone() };
        if let Err(error) =
            hurried.ask(self.init_request(), InitProducerIdRequest::SPOKEN, check).await
        {
            tracing::debug!("the next producer, or its timeout, will end the transaction: {error}");
        }
    }
}
