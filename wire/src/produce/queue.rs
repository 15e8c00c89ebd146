//! One partition's records, from the batch that is being filled until the broker has acknowledged them.
//!
//! A full batch is *sealed*: it gets its sequence number and its checksum, and no longer changes. The broker
//! appends a batch only if its number follows the last one, and knows a repeat of any of the last five. So a
//! sealed batch can be sent again, in any order, as long as at most five are unacknowledged.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use millbeck_core::Batch;
use tokio::time::Instant;

use super::spares::Spares;
use crate::cluster::{Cluster, Leader, Routing};
use crate::error::{Error, Result};
use crate::records::{BatchWriter, Compressor, Inflater, Next, Stamp, next_batch};

/// How many of a producer's batches a broker remembers for each partition.
pub(super) const REMEMBERED_BATCHES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unsent,
    /// `is_oldest` says that every earlier batch had been acknowledged when this one was sent.
    InFlight {
        is_oldest: bool,
        leader: Leader,
    },
    /// Holds the offset of the batch's first record, if the broker gave one.
    Acknowledged(Option<i64>),
}

struct Sealed {
    bytes: Bytes,
    /// The memory that `bytes` holds.
    capacity: usize,
    stamp: Stamp,
    records: usize,
    sealed_at: Instant,
    progress: Progress,
}

impl Sealed {
    /// The batch's records, and their size before compression.
    fn unpack(&self) -> Result<(Batch<()>, usize)> {
        let mut records = Batch::default();
        let Next::Batch(batch) = next_batch(&mut &*self.bytes)? else { return Ok((records, 0)) };
        let plain_bytes = batch.read(&mut Inflater::new(isize::MAX as usize), |record, _| {
            records.push(record, ());
            ControlFlow::Continue(())
        })?;
        Ok((records, plain_bytes))
    }
}

pub(super) struct Queue {
    pub routing: Routing,
    pub open: BatchWriter,
    pub batch_bytes: usize,
    /// Whether the open batch has waited long enough for more records.
    pub is_due: bool,
    /// Whether the partition has been added to the open transaction.
    pub is_in_transaction: bool,
    /// Whether the next flush reports `end`.
    pub is_tracked: bool,
    /// The offset after the last acknowledged record.
    pub end: Option<i64>,
    sealed: VecDeque<Sealed>,
    /// The stamp of the next batch to be sealed.
    stamp: Stamp,
    /// Whether the broker has acknowledged a batch of this epoch. Until then it would take any sequence number as
    /// the first, so only one batch is sent at a time.
    is_known: bool,
}

/// The sequence number after so many `records`. It wraps to 0.
fn after(stamp: Stamp, records: usize) -> Stamp {
    Stamp { sequence: stamp.sequence.wrapping_add(records as i32) & i32::MAX, ..stamp }
}

fn seal(writer: &mut BatchWriter, stamp: Stamp, compressor: &mut Compressor) -> Result<Sealed> {
    let (records, bytes) = (writer.count(), writer.finish(stamp, compressor)?);
    let (capacity, sealed_at) = (bytes.capacity(), Instant::now());
    Ok(Sealed {
        bytes: bytes.into(),
        capacity,
        stamp,
        records,
        sealed_at,
        progress: Progress::Unsent,
    })
}

impl Queue {
    pub fn new(routing: Routing, stamp: Stamp, batch_bytes: usize) -> Self {
        let (open, is_due, is_in_transaction, is_tracked, end, sealed, is_known) =
            Default::default();
        Self {
            routing,
            open,
            batch_bytes,
            is_due,
            is_in_transaction,
            is_tracked,
            end,
            sealed,
            stamp,
            is_known,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.count() == 0 && self.sealed.is_empty()
    }

    /// The bytes that the queue holds.
    pub fn memory(&self) -> usize {
        self.open.capacity() + self.sealed.iter().map(|batch| batch.capacity).sum::<usize>()
    }

    /// When the oldest unacknowledged batch was sealed.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.sealed.front().map(|batch| batch.sealed_at)
    }

    /// Prepares the empty queue for the next transaction. A new id or epoch starts the numbers again.
    pub fn begin_transaction(&mut self, first: Stamp) {
        self.is_in_transaction = false;
        if (Stamp { sequence: 0, ..self.stamp }) != first {
            (self.stamp, self.is_known) = (first, false);
        }
    }

    /// Seals the open batch, which must have a record.
    pub fn seal(&mut self, compressor: &mut Compressor) -> Result<()> {
        let batch = seal(&mut self.open, self.stamp, compressor)?;
        (self.stamp, self.is_due) = (after(self.stamp, batch.records), false);
        self.sealed.push_back(batch);
        Ok(())
    }

    /// Seals the open batch if it is due. Behind other batches that wait, it may as well go on filling.
    pub fn seal_if_due(&mut self, compressor: &mut Compressor) -> Result<()> {
        let is_next = self.sealed.len() < self.window() && self.next_to_send().is_none();
        if self.is_due && is_next { self.seal(compressor) } else { Ok(()) }
    }

    fn window(&self) -> usize {
        if self.is_known { REMEMBERED_BATCHES } else { 1 }
    }

    fn next_to_send(&self) -> Option<usize> {
        self.sealed.iter().take(self.window()).position(|batch| batch.progress == Progress::Unsent)
    }

    /// The size of the batch that `send` would give.
    pub fn sendable_bytes(&self) -> Option<usize> {
        self.next_to_send().map(|index| self.sealed[index].bytes.len())
    }

    /// Gives the next batch for `leader`, with the sequence number by which to report its outcome.
    pub fn send(&mut self, leader: Leader) -> Option<(i32, Bytes)> {
        let index = self.next_to_send()?;
        let batch = &mut self.sealed[index];
        batch.progress = Progress::InFlight { is_oldest: index == 0, leader };
        Some((batch.stamp.sequence, batch.bytes.clone()))
    }

    /// Notes the outcome of the batch that was sent with this `sequence` number.
    ///
    /// # Errors
    /// If the batch can never be delivered by this producer.
    pub fn note_outcome(
        &mut self,
        cluster: &Cluster,
        sequence: i32,
        answer: Result<&PartitionProduceResponse>,
        (compressor, spares): (&mut Compressor, &mut Spares),
    ) -> Result<()> {
        let index = self.sealed.iter().position(|batch| batch.stamp.sequence == sequence);
        let Some((index, Progress::InFlight { is_oldest, leader })) = index.map(|index| {
            (index, std::mem::replace(&mut self.sealed[index].progress, Progress::Unsent))
        }) else {
            return Ok(());
        };
        let hint = answer.as_ref().map_or(Leader::UNKNOWN, |answer| Leader {
            broker: *answer.current_leader.leader_id,
            epoch: answer.current_leader.leader_epoch,
        });
        let error = match answer.and_then(first_offset) {
            Ok(offset) => {
                self.acknowledge(cluster, index, offset, spares);
                return Ok(());
            }
            Err(error) => error,
        };
        use ResponseError::*;
        match error.refusal() {
            Some(MessageTooLarge | RecordListTooLarge) if self.sealed[index].records > 1 => {
                self.split(index, compressor)?;
            }
            // An earlier batch has not arrived yet.
            Some(OutOfOrderSequenceNumber | UnknownProducerId) if !is_oldest => {
                self.routing.pause(cluster, error)
            }
            Some(ConcurrentTransactions | NotEnoughReplicas) => self.routing.pause(cluster, error),
            _ if error.is_retriable() => self.routing.reroute(cluster, error, leader, hint),
            _ => {
                let (records, _) = self.sealed[index].unpack()?;
                let fields = records.iter().flat_map(|(record, ())| [record.key, record.value]);
                let bytes: usize = fields.flatten().map(<[u8]>::len).sum();
                let what = if records.len() == 1 {
                    "a record".into()
                } else {
                    format!("{} records", records.len())
                };
                let detail = format!("{what} of {bytes} bytes. {}", error.detail);
                return Err(Error { detail: detail.trim_end_matches([' ', '.']).into(), ..error });
            }
        }
        Ok(())
    }

    fn acknowledge(
        &mut self,
        cluster: &Cluster,
        index: usize,
        offset: Option<i64>,
        spares: &mut Spares,
    ) {
        self.sealed[index].progress = Progress::Acknowledged(offset);
        self.is_known = true;
        self.routing.note_success(cluster);
        while let Some(&Sealed { progress: Progress::Acknowledged(offset), records, .. }) =
            self.sealed.front()
        {
            self.end = offset.and_then(|offset| offset.checked_add(records as i64)).or(self.end);
            self.sealed.pop_front().into_iter().for_each(|batch| spares.keep(batch.bytes));
        }
    }

    /// Replaces a batch that exceeds the topic's limit by its two halves, under the same sequence numbers (KIP-126).
    fn split(&mut self, index: usize, compressor: &mut Compressor) -> Result<()> {
        let Some(whole) = self.sealed.remove(index) else { return Ok(()) };
        let (records, plain_bytes) = whole.unpack()?;
        self.batch_bytes = self.batch_bytes.min(plain_bytes / 2);
        let (mut records, mut stamp) = (records.iter(), whole.stamp);
        for (place, count) in [(index, whole.records / 2), (index + 1, whole.records.div_ceil(2))] {
            let mut half = BatchWriter::default();
            records
                .by_ref()
                .take(count)
                .for_each(|(record, ())| _ = half.push(&record, usize::MAX));
            self.sealed.insert(
                place,
                Sealed { sealed_at: whole.sealed_at, ..seal(&mut half, stamp, compressor)? },
            );
            stamp = after(stamp, count);
        }
        Ok(())
    }
}

/// The offset at which the broker has the batch. It gives none for a repeat that it no longer remembers.
fn first_offset(answer: &PartitionProduceResponse) -> Result<Option<i64>> {
    if answer.error_code == ResponseError::DuplicateSequenceNumber.code() {
        return Ok(None);
    }
    let of_record =
        answer.record_errors.iter().find_map(|it| it.batch_index_error_message.as_ref());
    let detail =
        || of_record.or(answer.error_message.as_ref()).map(ToString::to_string).unwrap_or_default();
    Error::check(answer.error_code).map_err(|error| Error { detail: detail(), ..error })?;
    Ok((answer.base_offset >= 0).then_some(answer.base_offset))
}

#[test]
fn sequence_numbers_wrap_to_zero() {
    let from = |sequence, records| after(Stamp { sequence, ..Stamp::default() }, records).sequence;
    assert_eq!(
        [from(5, 3), from(i32::MAX - 1, 1), from(i32::MAX, 1), from(i32::MAX - 1, 5)],
        [8, i32::MAX, 0, 3]
    );
}
