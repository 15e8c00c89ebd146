//! Turns one partition's fetched record batches into *pieces*: the runs of records that its reader is given.
//!
//! It leaves out the records before the position that was asked for, transactions' markers, and aborted
//! records. When the room in memory is used up, it stops, and the rest has to be fetched again.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use kafka_protocol::messages::fetch_response::AbortedTransaction;
use millbeck_core::{Batch, Fetched, LogPosition, RawRecord};

use crate::error::{Error, Result};
use crate::records::{Inflater, Next, WireBatch, next_batch};

type Records = Batch<i64>;

/// How many bytes of memory the pieces may take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    /// No further batch is begun once they take this much.
    pub usual: usize,
    /// A batch is left unfinished rather than exceed this.
    pub most: usize,
    /// Whether the first record is taken even if it exceeds `most`.
    pub takes_any_record: bool,
}

/// What is expected of a partition's next batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Forecast {
    /// Its size on the wire. 0 before any batch has been seen.
    pub batch_bytes: usize,
    /// The bytes that its records take in memory, for each byte on the wire.
    pub growth: f64,
}

impl Default for Forecast {
    fn default() -> Self {
        Self { batch_bytes: 0, growth: 1.5 }
    }
}

impl Forecast {
    pub fn memory_for(self, wire_bytes: usize) -> usize {
        (wire_bytes as f64 * self.growth).ceil() as usize
    }
}

#[derive(Debug)]
pub(crate) struct Unpacked {
    pub pieces: Vec<Fetched>,
    /// The bytes that the pieces take.
    pub bytes: usize,
    /// Where to fetch from next.
    pub position: LogPosition,
    pub forecast: Forecast,
    /// Why the batch at `position` cannot be read.
    pub failure: Option<Error>,
}

pub(crate) struct Unpacker {
    inflater: Inflater,
    checks_crcs: bool,
    /// The size of a piece. One with a single record can be larger.
    pub piece_bytes: usize,
}

impl Unpacker {
    pub fn new(max_batch_bytes: usize, checks_crcs: bool) -> Self {
        Self { inflater: Inflater::new(max_batch_bytes), checks_crcs, piece_bytes: 0 }
    }

    /// Unpacks `batches`, which were fetched from `position`. A read-committed fetch lists the `aborted`
    /// transactions among them.
    pub fn unpack(
        &mut self,
        (batches, aborted): (&[u8], Vec<AbortedTransaction>),
        (position, forecast): (LogPosition, Forecast),
        room: Room,
    ) -> Unpacked {
        let done = Unpacked { pieces: Vec::new(), bytes: 0, position, forecast, failure: None };
        let mut pieces =
            Pieces { done, open: Records::default(), piece_bytes: self.piece_bytes, room };
        let outcome = self.fill(&mut pieces, batches, Aborted::new(aborted));
        self.inflater.shrink();
        pieces.close();
        Unpacked { failure: outcome.err(), ..pieces.done }
    }

    fn fill(&mut self, pieces: &mut Pieces, mut rest: &[u8], mut aborted: Aborted) -> Result<()> {
        loop {
            let left = rest.len();
            let batch = match next_batch(&mut rest)? {
                Next::Batch(batch) => batch,
                Next::Partial(size) => {
                    let forecast = &mut pieces.done.forecast;
                    forecast.batch_bytes = size.unwrap_or(forecast.batch_bytes);
                    return Ok(());
                }
            };
            if !batch.is_control {
                pieces.done.forecast.batch_bytes = batch.bytes.len();
            }
            let is_hidden = aborted.hides(&batch);
            if batch.next_offset <= pieces.done.position.offset {
                continue;
            }
            if !is_hidden && pieces.done.bytes >= pieces.room.usual {
                return Ok(());
            }
            // A hidden batch is checked too, since it is its header that hides it.
            if self.checks_crcs {
                batch.verify()?;
            }
            if !is_hidden && pieces.add(&batch, left, &mut self.inflater)?.is_break() {
                return Ok(());
            }
            pieces.done.position =
                LogPosition { offset: batch.next_offset, leader_epoch: batch.leader_epoch };
        }
    }
}

/// The pieces that have been made, and the one that is being filled.
struct Pieces {
    done: Unpacked,
    open: Records,
    piece_bytes: usize,
    room: Room,
}

impl Pieces {
    /// Adds the records of `batch`, or breaks off if they do not all fit. The response has `left` bytes from the
    /// start of the batch on.
    fn add(
        &mut self,
        batch: &WireBatch<'_>,
        left: usize,
        inflater: &mut Inflater,
    ) -> Result<ControlFlow<()>> {
        let (forecast, wire_bytes) = (self.done.forecast, batch.bytes.len());
        let record_bytes = forecast.memory_for(wire_bytes) / batch.count.max(1);
        let (bytes_before, mut refused) = (self.done.bytes, None);
        let plain_bytes = batch.read(inflater, |record, offset| {
            if offset < self.done.position.offset {
                return ControlFlow::Continue(());
            }
            let size = Records::size_of(&record);
            let is_first = self.done.bytes == 0;
            if self.done.bytes + size > self.room.most && !(is_first && self.room.takes_any_record)
            {
                refused = Some(size);
                return ControlFlow::Break(());
            }
            if self.open.is_empty() || self.open.size() + size > self.piece_bytes {
                let expected =
                    forecast.memory_for(left).saturating_sub(self.done.bytes - bytes_before);
                self.begin_piece(expected, record_bytes);
            }
            self.push(
                record,
                size,
                LogPosition { offset: offset + 1, leader_epoch: batch.leader_epoch },
            );
            ControlFlow::Continue(())
        })?;
        // Count what the whole batch takes, though only a part of it may have been added.
        let whole = plain_bytes + batch.count.min(plain_bytes) * Records::RECORD_OVERHEAD;
        let whole = whole.max(self.done.bytes - bytes_before + refused.unwrap_or(0));
        self.done.forecast.growth = (whole as f64 / wire_bytes as f64).max(1.0);
        Ok(if refused.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    #[inline(always)]
    fn push(&mut self, record: RawRecord<'_>, size: usize, after: LogPosition) {
        self.open.push(record, after.offset - 1);
        self.done.bytes += size;
        self.done.position = after;
    }

    /// Begins a piece with room for up to `expected` bytes of records, each of about `record_bytes`.
    #[cold]
    fn begin_piece(&mut self, expected: usize, record_bytes: usize) {
        self.close();
        let bytes = expected.min(self.piece_bytes);
        let records = bytes / record_bytes.max(Records::RECORD_OVERHEAD);
        self.open = Records::with_capacity(records + records / 4 + 1, bytes);
    }

    fn close(&mut self) {
        let mut records = std::mem::take(&mut self.open);
        if !records.is_empty() {
            records.shrink_to_fit();
            let LogPosition { offset: next_offset, leader_epoch } = self.done.position;
            self.done.pieces.push(Fetched { records, next_offset, leader_epoch, caught_up: false });
        }
    }
}

/// Tells which batches of a response a reader must not see (KIP-98). The broker sends aborted records too, and
/// lists each aborted transaction by its producer and first offset. Such a transaction lasts until that
/// producer's next marker.
struct Aborted {
    /// The transactions that have not begun yet, last first.
    upcoming: Vec<AbortedTransaction>,
    /// The producers that are within an aborted transaction.
    producers: BTreeSet<i64>,
}

impl Aborted {
    fn new(mut upcoming: Vec<AbortedTransaction>) -> Self {
        upcoming.sort_by_key(|transaction| std::cmp::Reverse(transaction.first_offset));
        Self { upcoming, producers: BTreeSet::new() }
    }

    /// Must be shown every batch, in order.
    fn hides(&mut self, batch: &WireBatch<'_>) -> bool {
        while let Some(begun) = self.upcoming.pop_if(|it| it.first_offset < batch.next_offset) {
            self.producers.insert(*begun.producer_id);
        }
        match batch.transaction_of {
            Some(producer) if batch.is_control => {
                self.producers.remove(&producer);
                true
            }
            Some(producer) => self.producers.contains(&producer),
            None => batch.is_control,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{BatchWriter, Compression, Compressor, Stamp};

    const PLENTY: Room = Room { usual: 1 << 20, most: 1 << 20, takes_any_record: false };
    const MARKER: usize = usize::MAX;

    /// A batch at `offset` that spans `span` offsets, of which only the first so many still have `records`.
    fn batch(producer: Option<i64>, offset: i64, span: i32, records: usize) -> Vec<u8> {
        let mut writer = BatchWriter::default();
        let count = if records == MARKER { 1 } else { records };
        (0..count.max(1)).for_each(|_| _ = writer.push(&RawRecord::default(), usize::MAX));
        let stamp = Stamp {
            producer_id: producer.unwrap_or(-1),
            is_transactional: producer.is_some(),
            ..Stamp::default()
        };
        let mut bytes = writer.finish(stamp, &mut Compressor::new(Compression::None)).unwrap();
        if count == 0 {
            bytes.truncate(61);
            bytes[8..12].copy_from_slice(&49_i32.to_be_bytes());
            bytes[57..].fill(0);
        }
        bytes[..8].copy_from_slice(&offset.to_be_bytes());
        bytes[12..16].copy_from_slice(&(offset as i32 / 10).to_be_bytes());
        bytes[22] |= if records == MARKER { 1 << 5 } else { 0 };
        bytes[23..27].copy_from_slice(&(span - 1).to_be_bytes());
        bytes
    }

    /// The offsets of the records that come out, and the position after them.
    fn unpack(
        log: &[u8],
        aborted: &[(i64, i64)],
        from: i64,
        room: Room,
    ) -> (Vec<i64>, i64, Option<i32>) {
        let listed = |&(producer, first): &(i64, i64)| {
            AbortedTransaction::default().with_producer_id(producer.into()).with_first_offset(first)
        };
        let mut unpacker = Unpacker::new(1 << 20, false);
        unpacker.piece_bytes = 2 * Records::RECORD_OVERHEAD;
        let fetched = (log, aborted.iter().map(listed).collect());
        let Unpacked { pieces, position, failure, .. } =
            unpacker.unpack(fetched, (from.into(), Forecast::default()), room);
        assert!(failure.is_none() && pieces.iter().all(|piece| piece.records.len() <= 2));
        let offsets =
            pieces.iter().flat_map(|piece| piece.records.iter()).map(|(_, &offset)| offset);
        (offsets.collect(), position.offset, position.leader_epoch)
    }

    #[test]
    fn an_aborted_transaction_is_hidden_until_its_producers_next_marker() {
        let (a, b) = (Some(7), Some(8));
        let log = [
            (a, 1),
            (a, MARKER),
            (a, 1),
            (b, 1),
            (None, 1),
            (a, 1),
            (b, MARKER),
            (a, 1),
            (a, MARKER),
            (a, 1),
            (b, 1),
        ];
        let log = Vec::from_iter(
            (0..)
                .zip(log)
                .flat_map(|(offset, (producer, records))| batch(producer, offset, 1, records)),
        );
        assert_eq!(unpack(&log, &[(8, 10), (7, 2)], 0, PLENTY), (vec![0, 3, 4, 9], 11, Some(1)));
        assert_eq!(unpack(&log, &[], 0, PLENTY).0, [0, 2, 3, 4, 5, 7, 9, 10]);
    }

    #[test]
    fn the_position_passes_what_compaction_has_removed_but_not_a_partial_batch() {
        let log = [
            batch(None, 0, 5, 4),
            batch(None, 8, 4, 0),
            batch(None, 20, 6, 1),
            batch(None, 30, 1, 1),
        ]
        .concat();
        assert_eq!(unpack(&log, &[], 2, PLENTY), (vec![2, 3, 20, 30], 31, Some(3)));
        assert_eq!(unpack(&log[..log.len() - 1], &[], 4, PLENTY), (vec![20], 26, Some(2)));
    }

    #[test]
    fn unpacking_stops_where_the_room_ends() {
        let (log, record) =
            ([batch(None, 0, 3, 3), batch(None, 3, 3, 3)].concat(), Records::RECORD_OVERHEAD);
        let end = |usual, most, takes_any_record| {
            unpack(&log, &[], 0, Room { usual, most, takes_any_record }).1
        };
        assert_eq!([end(1, 9 * record, false), end(4 * record, 5 * record, false)], [3, 5]);
        assert_eq!([end(1, 1, false), end(1, 1, true), end(0, 0, false)], [0, 1, 0]);
    }
}
