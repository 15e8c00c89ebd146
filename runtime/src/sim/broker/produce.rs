//! A simulated broker's handling of produced batches, with the checks of epochs and sequence numbers that make a
//! repeat harmless.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use millbeck_core::TopicPartition;
use millbeck_wire::records::{Inflater, Next, next_batch};
use uuid::Uuid;

use super::{Broker, Brokers, Outcome, Store, code_of};

const REMEMBERED_BATCHES: usize = 5;
/// The first version that adds its partition to the transaction, and the first that names a new leader.
const ADDING_VERSION: i16 = 12;
const HINTING_VERSION: i16 = 10;

/// What a partition knows of one producer.
#[derive(Default)]
pub(super) struct Sequences {
    epoch: i16,
    /// The sequence numbers and the first offset of its latest batches.
    latest: VecDeque<(Range<i32>, i64)>,
}

impl Sequences {
    /// Returns the offset of the batch, if it has been appended before.
    fn check(&self, epoch: i16, numbers: &Range<i32>) -> Outcome<Option<i64>> {
        // A partition that knows nothing of a producer takes any number as the first.
        let Some((last, _)) = self.latest.back() else { return Ok(None) };
        let repeated =
            self.latest.iter().find(|(earlier, _)| earlier == numbers && epoch == self.epoch);
        let expected = if epoch > self.epoch { 0 } else { last.end };
        match repeated {
            Some(&(_, offset)) => Ok(Some(offset)),
            None if epoch < self.epoch => Err(ResponseError::InvalidProducerEpoch),
            None if numbers.start != expected => Err(ResponseError::OutOfOrderSequenceNumber),
            None => Ok(None),
        }
    }

    fn note(&mut self, epoch: i16, numbers: Range<i32>, offset: i64) {
        let kept = if std::mem::replace(&mut self.epoch, epoch) == epoch {
            REMEMBERED_BATCHES - 1
        } else {
            0
        };
        self.latest.drain(..self.latest.len().saturating_sub(kept));
        self.latest.push_back((numbers, offset));
    }
}

/// The field of a batch's header that begins at this index.
fn field<const N: usize>(batch: &[u8], index: usize) -> [u8; N] {
    std::array::from_fn(|byte| batch[index + byte])
}

impl Broker {
    pub(super) fn produce(&self, request: ProduceRequest, version: i16) -> ProduceResponse {
        let transactional_id = request.transactional_id.as_ref().map(|id| id.as_str());
        let topics = request.topic_data.iter().map(|topic| {
            let partitions = topic.partition_data.iter().map(|data| {
                let (at, bytes) = (
                    (topic.name.as_str(), data.index),
                    data.records.as_deref().unwrap_or_default(),
                );
                self.change(|brokers, store| {
                    let offset =
                        self.append((brokers, store), at, bytes, (transactional_id, version));
                    let mut answer = PartitionProduceResponse::default()
                        .with_index(data.index)
                        .with_error_code(code_of(&offset))
                        .with_base_offset(offset.unwrap_or(-1));
                    if offset == Err(ResponseError::NotLeaderOrFollower)
                        && version >= HINTING_VERSION
                    {
                        let leadership =
                            brokers.leadership((Uuid::from_u128(store.topics[at.0].id), at.1));
                        let hint =
                            LeaderIdAndEpoch::default().with_leader_id(leadership.broker.into());
                        answer.current_leader = hint.with_leader_epoch(leadership.epoch());
                    }
                    answer
                })
            });
            TopicProduceResponse::default()
                .with_name(topic.name.clone())
                .with_partition_responses(partitions.collect())
        });
        ProduceResponse::default().with_responses(topics.collect())
    }

    /// Appends one batch, and returns its first offset.
    fn append(
        &self,
        (brokers, store): (&mut Brokers, &mut Store),
        at: (&str, i32),
        bytes: &[u8],
        (transactional_id, version): (Option<&str>, i16),
    ) -> Outcome<i64> {
        let partition = self.led((brokers, store), at, -1)?.partition;
        let Ok(Next::Batch(batch)) = next_batch(&mut &*bytes) else {
            return Err(ResponseError::CorruptMessage);
        };
        batch.verify().or(Err(ResponseError::CorruptMessage))?;
        if batch.count > 1 && bytes.len() > brokers.max_batch_bytes {
            return Err(ResponseError::MessageTooLarge);
        }
        self.hiccup(ResponseError::NotEnoughReplicas)?;
        let (producer, epoch) =
            (i64::from_be_bytes(field(bytes, 43)), i16::from_be_bytes(field(bytes, 51)));
        let first = i32::from_be_bytes(field(bytes, 53));
        let numbers = first..first + batch.count as i32;
        if let Some(offset) =
            brokers.sequences.entry((partition, producer)).or_default().check(epoch, &numbers)?
        {
            return Ok(offset);
        }
        let place = TopicPartition::new(at.0, at.1.cast_unsigned());
        let join = |id| {
            let transaction =
                self.transaction((brokers, store), (id, epoch), version >= ADDING_VERSION)?;
            transaction.partitions.extend((version >= ADDING_VERSION).then(|| place.clone()));
            transaction
                .partitions
                .contains(&place)
                .then_some(transaction.number)
                .ok_or(ResponseError::InvalidTxnState)
        };
        let transaction = transactional_id.map(join).transpose()?;
        let log = self.led((brokers, store), at, -1)?.log;
        let offset = log.extent().end;
        let read = batch.read(&mut Inflater::new(1 << 30), |record, _| {
            log.append(record, transaction);
            ControlFlow::Continue(())
        });
        read.or(Err(ResponseError::InvalidRecord))?;
        brokers.sequences.entry((partition, producer)).or_default().note(epoch, numbers, offset);
        self.hiccup(ResponseError::NotEnoughReplicasAfterAppend).map(|()| offset)
    }
}
