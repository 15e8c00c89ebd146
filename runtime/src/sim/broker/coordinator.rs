//! The simulated coordinators of transactions and of groups' offsets.
//!
//! As on a real broker, nothing in the first transaction protocol tells one transaction of an epoch from the
//! next. A late request acts on whichever is open.

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use millbeck_core::TopicPartition;

use super::{BROKERS, Broker, Brokers, Outcome, PORT, Store, code_of, text};
use crate::clients::memory::broker::Transaction;
use crate::cluster::CommittedOffset;

/// The version from which `EndTxn` and `TxnOffsetCommit` belong to the second protocol.
const SECOND_PROTOCOL: i16 = 5;

type Offsets = Vec<(TopicPartition, CommittedOffset)>;

/// What is known of a transactional id besides its epoch and its open transaction.
pub(super) struct Transactional {
    producer_id: i64,
    timeout: Duration,
}

fn offset(
    topic: &str,
    number: i32,
    (offset, epoch): (i64, i32),
    metadata: &Option<StrBytes>,
) -> (TopicPartition, CommittedOffset) {
    let (leader_epoch, metadata) =
        ((epoch >= 0).then_some(epoch), metadata.as_deref().unwrap_or_default().into());
    (
        TopicPartition::new(topic, number.cast_unsigned()),
        CommittedOffset { offset, leader_epoch, metadata },
    )
}

fn check_member(store: &mut Store, group: &str, member_id: &str, generation: i32) -> Outcome<()> {
    let group = store.group(group);
    let mut states =
        group.members.iter().map(|member| member.membership_state.borrow().member_id.clone());
    match states.any(|id| id.as_deref() == Some(member_id)) {
        false => Err(ResponseError::UnknownMemberId),
        true if generation != group.generation => Err(ResponseError::IllegalGeneration),
        true => Ok(()),
    }
}

impl Broker {
    pub(super) fn find_coordinator(
        &self,
        request: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let id = (request.key.len() as i32 + i32::from(request.key_type)) % BROKERS;
        FindCoordinatorResponse::default()
            .with_error_code(code_of(&self.hiccup(ResponseError::CoordinatorNotAvailable)))
            .with_node_id(id.into())
            .with_host(text(&id.to_string()))
            .with_port(PORT)
    }

    pub(super) fn init_producer(&self, request: InitProducerIdRequest) -> InitProducerIdResponse {
        let identity = self.change(|brokers, store| {
            let producer_id = store.fresh_number() as i64;
            let Some(id) = &request.transactional_id else { return Ok((producer_id, 0)) };
            let timeout = Duration::from_millis(request.transaction_timeout_ms as u64);
            let known = brokers
                .transactionals
                .entry(id.to_string())
                .or_insert(Transactional { producer_id, timeout });
            let state = store.transactionals.entry(id.to_string()).or_default();
            match (state.open.is_some(), i64::from(request.producer_epoch)) {
                // A real broker aborts an open transaction whatever epoch the request has.
                (true, _) => Err((store.fence(id), ResponseError::ConcurrentTransactions).1),
                (false, epoch) if epoch >= 0 && epoch as u64 != state.epoch => {
                    Err(ResponseError::ProducerFenced)
                }
                (false, _) => Ok((known.producer_id, store.fence(id) as i16)),
            }
        });
        let (id, epoch) = identity.unwrap_or((-1, -1));
        InitProducerIdResponse::default()
            .with_error_code(code_of(&identity))
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
    }

    /// The open transaction of a producer with this transactional id and epoch. It is begun if it `may_begin`.
    pub(super) fn transaction<'a>(
        &self,
        (brokers, store): (&mut Brokers, &'a mut Store),
        (id, epoch): (&str, i16),
        may_begin: bool,
    ) -> Outcome<&'a mut Transaction> {
        let number = store.fresh_number();
        let state = store.transactionals.get_mut(id).filter(|state| state.epoch == epoch as u64);
        let state = state.ok_or(ResponseError::ProducerFenced)?;
        if state.open.is_none() && may_begin {
            // The previous transaction's markers are still being written.
            self.hiccup(ResponseError::ConcurrentTransactions)?;
            let Transactional { producer_id, timeout } = brokers.transactionals[id];
            brokers.producers.insert(number, producer_id);
            state.open = Some(Transaction { number, ..Transaction::default() });
            self.world().cluster.expire_later(id.to_owned(), number, timeout);
        }
        state.open.as_mut().ok_or(ResponseError::InvalidTxnState)
    }

    pub(super) fn add_partitions(
        &self,
        request: AddPartitionsToTxnRequest,
    ) -> AddPartitionsToTxnResponse {
        let producer =
            (request.v3_and_below_transactional_id.as_str(), request.v3_and_below_producer_epoch);
        let topics = &request.v3_and_below_topics;
        let added = self.inspect(|brokers, store| {
            let places = topics.iter().flat_map(|topic| {
                topic
                    .partitions
                    .iter()
                    .map(|number| TopicPartition::new(topic.name.as_str(), number.cast_unsigned()))
            });
            self.transaction((brokers, store), producer, true)?.partitions.extend(places);
            Ok(())
        });
        let results = topics.iter().map(|topic| {
            let result = AddPartitionsToTxnPartitionResult::default()
                .with_partition_error_code(code_of(&added));
            let results =
                topic.partitions.iter().map(|&number| result.clone().with_partition_index(number));
            AddPartitionsToTxnTopicResult::default()
                .with_name(topic.name.clone())
                .with_results_by_partition(results.collect())
        });
        AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
    }

    pub(super) fn add_group(&self, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
        let added = self.inspect(|brokers, store| {
            let transaction = self.transaction(
                (brokers, store),
                (&request.transactional_id, request.producer_epoch),
                true,
            )?;
            transaction.group = request.group_id.to_string();
            Ok(())
        });
        AddOffsetsToTxnResponse::default().with_error_code(code_of(&added))
    }

    pub(super) fn add_offsets(
        &self,
        request: TxnOffsetCommitRequest,
        version: i16,
    ) -> TxnOffsetCommitResponse {
        let offsets = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                offset(
                    &topic.name,
                    it.partition_index,
                    (it.committed_offset, it.committed_leader_epoch),
                    &it.committed_metadata,
                )
            })
        });
        let added = self.inspect(|brokers, store| {
            self.hiccup(ResponseError::CoordinatorLoadInProgress)?;
            check_member(
                store,
                &request.group_id,
                &request.member_id,
                request.generation_id_or_member_epoch,
            )?;
            let (producer, adds) = (
                (request.transactional_id.as_str(), request.producer_epoch),
                version >= SECOND_PROTOCOL,
            );
            let transaction = self.transaction((brokers, store), producer, adds)?;
            if transaction.group.is_empty() && !adds {
                return Err(ResponseError::InvalidTxnState);
            }
            transaction.group = request.group_id.to_string();
            transaction.offsets.extend(offsets);
            Ok(())
        });
        let results = request.topics.iter().map(|topic| {
            let result =
                TxnOffsetCommitResponsePartition::default().with_error_code(code_of(&added));
            let results = topic
                .partitions
                .iter()
                .map(|it| result.clone().with_partition_index(it.partition_index));
            TxnOffsetCommitResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(results.collect())
        });
        TxnOffsetCommitResponse::default().with_topics(results.collect())
    }

    pub(super) fn end_transaction(&self, request: EndTxnRequest, version: i16) -> EndTxnResponse {
        let id = request.transactional_id.as_str();
        let epoch = self.change(|brokers, store| {
            self.hiccup(ResponseError::NotCoordinator)?;
            let transaction =
                self.transaction((brokers, store), (id, request.producer_epoch), false)?;
            if request.committed {
                self.note_commit(&transaction.offsets);
            }
            store.end_transaction(id, request.committed);
            Ok(if version >= SECOND_PROTOCOL { store.fence(id) as i16 } else { -1 })
        });
        EndTxnResponse::default()
            .with_error_code(code_of(&epoch))
            .with_producer_id(request.producer_id)
            .with_producer_epoch(epoch.unwrap_or(-1))
    }

    fn note_commit(&self, offsets: &Offsets) {
        let inputs = Vec::from_iter(offsets.iter().map(|(at, it)| (at.clone(), it.offset)));
        self.world().note_commit(self.link.process, &inputs);
    }

    pub(super) fn commit_offsets(&self, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let offsets = Vec::from_iter(request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                offset(
                    &topic.name,
                    it.partition_index,
                    (it.committed_offset, it.committed_leader_epoch),
                    &it.committed_metadata,
                )
            })
        }));
        let committed = self.change(|_, store| {
            self.hiccup(ResponseError::RebalanceInProgress)?;
            check_member(
                store,
                &request.group_id,
                &request.member_id,
                request.generation_id_or_member_epoch,
            )?;
            self.note_commit(&offsets);
            store.group(&request.group_id).offsets.extend(offsets);
            Ok(())
        });
        let results = request.topics.iter().map(|topic| {
            let result =
                OffsetCommitResponsePartition::default().with_error_code(code_of(&committed));
            let results = topic
                .partitions
                .iter()
                .map(|it| result.clone().with_partition_index(it.partition_index));
            OffsetCommitResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(results.collect())
        });
        OffsetCommitResponse::default().with_topics(results.collect())
    }

    pub(super) fn fetch_offsets(&self, request: OffsetFetchRequest) -> OffsetFetchResponse {
        let group = request.group_id.as_str();
        let of_partition = |topic: &str, number: i32| {
            let (at, answer) = (
                TopicPartition::new(topic, number.cast_unsigned()),
                OffsetFetchResponsePartition::default(),
            );
            let (is_pending, committed) = self.inspect(|_, store| {
                let pending = store
                    .open_transactions()
                    .filter(|it| it.group == group)
                    .flat_map(|it| &it.offsets);
                let is_pending = pending.into_iter().any(|(other, _)| *other == at);
                (is_pending, store.group(group).offsets.get(&at).cloned())
            });
            let committed =
                committed.unwrap_or(CommittedOffset { offset: -1, ..CommittedOffset::default() });
            let is_unstable = is_pending && request.require_stable;
            answer
                .with_partition_index(number)
                .with_error_code(if is_unstable {
                    ResponseError::UnstableOffsetCommit.code()
                } else {
                    0
                })
                .with_committed_offset(committed.offset)
                .with_committed_leader_epoch(committed.leader_epoch.unwrap_or(-1))
                .with_metadata(Some(text(&committed.metadata)))
        };
        let topics = request.topics.iter().flatten().map(|topic| {
            let partitions =
                topic.partition_indexes.iter().map(|&number| of_partition(&topic.name, number));
            OffsetFetchResponseTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        OffsetFetchResponse::default().with_topics(topics.collect())
    }
}
