//! Splits fetched bytes into record batches, and walks a batch's records.

use std::ops::ControlFlow;

use millbeck_core::{Headers, RawRecord, Timestamp};

use super::cursor::Cursor;
use super::{
    CHECKED_FROM, CODEC_BITS, CONTROL, Inflater, LOG_APPEND_TIME, MAGIC_AT, PREFIX_BYTES,
    TRANSACTIONAL, damaged, legacy,
};
use crate::error::Result;

/// What fetched bytes begin with.
#[derive(Debug)]
pub enum Next<'a> {
    /// A whole batch.
    Batch(WireBatch<'a>),
    /// Less than a batch, or nothing: a broker cuts its answer off at the limit that it was given. Holds the
    /// size of that batch, if its length is there.
    Partial(Option<usize>),
}

/// A record batch as it was fetched. Only its header has been read.
#[derive(Debug)]
pub struct WireBatch<'a> {
    /// The whole batch.
    pub bytes: &'a [u8],
    /// The offset after the batch.
    pub next_offset: i64,
    /// The epoch of the leader that appended the batch.
    pub leader_epoch: Option<i32>,
    /// The producer's id, if the batch is part of a transaction or ends one.
    pub transaction_of: Option<i64>,
    /// Whether the batch is the broker's own, such as the marker that ends a transaction.
    pub is_control: bool,
    /// The number of records, as the header gives it. 1 in the old formats, which do not say.
    pub count: usize,
    /// `None` in the old formats.
    body: Option<Body<'a>>,
}

#[derive(Debug)]
struct Body<'a> {
    attributes: i16,
    base_offset: i64,
    base_timestamp: i64,
    max_timestamp: i64,
    records: &'a [u8],
}

/// Takes the first batch off `bytes`.
///
/// # Errors
/// If the batch's header is damaged or of an unknown format.
pub fn next_batch<'a>(bytes: &mut &'a [u8]) -> Result<Next<'a>> {
    let mut prefix = Cursor(bytes);
    let Some((offset, length)) = prefix.i64().zip(prefix.i32()) else {
        return Ok(Next::Partial(None));
    };
    let size = usize::try_from(length).map_or(0, |length| PREFIX_BYTES + length);
    if size <= MAGIC_AT {
        return Err(damaged(format_args!("a record batch gives its length as {length}")));
    }
    let Some((whole, rest)) = bytes.split_at_checked(size) else {
        return Ok(Next::Partial(Some(size)));
    };
    *bytes = rest;
    let batch = match whole[MAGIC_AT] {
        2 => WireBatch::with_header(whole),
        0 | 1 => offset.checked_add(1).map(|next_offset| WireBatch {
            bytes: whole,
            next_offset,
            leader_epoch: None,
            transaction_of: None,
            is_control: false,
            count: 1,
            body: None,
        }),
        magic => {
            return Err(damaged(format_args!("a record batch has the unknown format {magic}")));
        }
    };
    batch.map(Next::Batch).ok_or_else(|| damaged("a record batch's header is not valid"))
}

impl<'a> WireBatch<'a> {
    fn with_header(bytes: &'a [u8]) -> Option<Self> {
        let mut header = Cursor(bytes);
        let (base_offset, _length, leader_epoch) = (header.i64()?, header.i32()?, header.i32()?);
        let _magic_and_checksum = header.array::<5>()?;
        let (attributes, last_offset_delta) = (header.i16()?, header.i32()?);
        let (base_timestamp, max_timestamp) = (header.i64()?, header.i64()?);
        let (producer_id, _epoch_and_sequence) = (header.i64()?, header.array::<6>()?);
        let count = header.i32()?.try_into().ok()?;
        let offsets = i64::from(u32::try_from(last_offset_delta).ok()?) + 1;
        let records = header.0;
        Some(Self {
            bytes,
            next_offset: base_offset.checked_add(offsets)?,
            leader_epoch: (leader_epoch >= 0).then_some(leader_epoch),
            transaction_of: (attributes & TRANSACTIONAL != 0).then_some(producer_id),
            is_control: attributes & CONTROL != 0,
            count,
            body: Some(Body { attributes, base_offset, base_timestamp, max_timestamp, records }),
        })
    }

    /// Compares the batch with its checksum.
    ///
    /// # Errors
    /// If they differ.
    pub fn verify(&self) -> Result<()> {
        let (stated_at, computed) = match self.body {
            Some(_) => (MAGIC_AT + 1, crc_fast::crc32_iscsi(&self.bytes[CHECKED_FROM..])),
            None => (PREFIX_BYTES, crc_fast::crc32_iso_hdlc(&self.bytes[MAGIC_AT..])),
        };
        if self.bytes[stated_at..].starts_with(&computed.to_be_bytes()) {
            Ok(())
        } else {
            Err(damaged("a record batch does not match its checksum"))
        }
    }

    /// Shows `visit` each record and its offset, until it breaks off. Returns the size of all the records
    /// once they are decompressed.
    ///
    /// # Errors
    /// If a record is damaged, or the records exceed the limit of `inflater`. Earlier records have been
    /// visited by then.
    #[inline]
    pub fn read(
        &self,
        inflater: &mut Inflater,
        mut visit: impl FnMut(RawRecord<'_>, i64) -> ControlFlow<()>,
    ) -> Result<usize> {
        let Some(body) = &self.body else { return legacy::read(self.bytes, inflater, &mut visit) };
        // Compaction keeps the header of a batch that it has emptied, codec and all.
        let codec = if body.records.is_empty() { 0 } else { body.attributes & CODEC_BITS };
        let records = inflater.inflate(codec, body.records)?;
        let (mut rest, mut least_offset) = (Cursor(records), body.base_offset);
        for _ in 0..self.count {
            let next = body.record(&mut rest);
            let Some((record, offset)) =
                next.filter(|(_, offset)| (least_offset..self.next_offset).contains(offset))
            else {
                return Err(damaged(
                    "a record is cut short, or its lengths or offset are not valid",
                ));
            };
            least_offset = offset + 1;
            if visit(record, offset).is_break() {
                return Ok(records.len());
            }
        }
        if !rest.0.is_empty() {
            return Err(damaged("a record batch holds more than the records that it counts"));
        }
        Ok(records.len())
    }
}

impl Body<'_> {
    #[inline(always)]
    fn record<'r>(&self, rest: &mut Cursor<'r>) -> Option<(RawRecord<'r>, i64)> {
        let mut fields = Cursor(rest.sized()??);
        let [_attributes] = fields.array()?;
        let (timestamp_delta, offset_delta) = (fields.varint()?, fields.varint()?);
        let (key, value) = (fields.sized()?, fields.sized()?);
        let headers = if matches!(fields.0, [0]) { Headers::new() } else { headers(fields.0)? };
        let timestamp = Timestamp::from_millis(if self.attributes & LOG_APPEND_TIME == 0 {
            self.base_timestamp.wrapping_add(timestamp_delta)
        } else {
            self.max_timestamp
        });
        let offset = self.base_offset.checked_add(offset_delta)?;
        Some((RawRecord { key, value, timestamp, headers }, offset))
    }
}

/// A header takes fifty times more memory than its two bytes on the wire, so their number needs a limit.
const MOST_HEADERS: usize = 1 << 20;

/// Reads the headers with which a record ends.
fn headers(bytes: &[u8]) -> Option<Headers> {
    let mut fields = Cursor(bytes);
    let count = usize::try_from(fields.varint()?).ok().filter(|&count| count <= MOST_HEADERS)?;
    let header = |_| {
        let name = String::from_utf8_lossy(fields.sized()??);
        Some((name, fields.sized()?.map(<[u8]>::to_vec)))
    };
    (0..count).map(header).collect::<Option<Headers>>().filter(|_| fields.0.is_empty())
}
