//! Builds a record batch, one record at a time.

use bytes::BufMut;
use millbeck_core::{Headers, RawRecord};

use super::{CHECKED_FROM, Compressor, HEADER_BYTES, MAGIC_AT, PREFIX_BYTES, TRANSACTIONAL};
use crate::error::Result;

/// What a producer puts on a batch, so that the broker appends it once and in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The id that the cluster gave the producer.
    pub producer_id: i64,
    /// A broker refuses an epoch once it has seen a later one.
    pub producer_epoch: i16,
    /// The number of the batch's first record, among those of this epoch in its partition.
    pub sequence: i32,
    /// Whether the batch is part of a transaction.
    pub is_transactional: bool,
}

/// A record batch that is being filled.
#[derive(Debug, Default)]
pub struct BatchWriter {
    /// Room for the header, and then the records.
    bytes: Vec<u8>,
    count: usize,
    first_timestamp: i64,
    max_timestamp: i64,
    /// The size of the previous batch, which the next one is likely to reach too.
    expected_bytes: usize,
}

#[inline(always)]
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63).cast_unsigned()
}

#[inline(always)]
fn varint_size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

#[inline(always)]
fn put_varint(bytes: &mut Vec<u8>, number: i64) {
    let mut bits = zigzag(number);
    while bits >= 0x80 {
        bytes.push(bits as u8 | 0x80);
        bits >>= 7;
    }
    bytes.push(bits as u8);
}

#[inline(always)]
fn sized_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |field| varint_size(field.len() as i64) + field.len())
}

#[inline(always)]
fn put_sized(bytes: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(bytes, field.map_or(-1, |field| field.len() as i64));
    bytes.extend_from_slice(field.unwrap_or_default());
}

fn headers_size(headers: &Headers) -> usize {
    let each = headers.iter().map(|(name, it)| sized_size(Some(name.as_bytes())) + sized_size(it));
    varint_size(headers.len() as i64) + each.sum::<usize>()
}

fn put_headers(bytes: &mut Vec<u8>, headers: &Headers) {
    put_varint(bytes, headers.len() as i64);
    for (name, value) in headers.iter() {
        put_sized(bytes, Some(name.as_bytes()));
        put_sized(bytes, value);
    }
}

impl BatchWriter {
    /// The number of records.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes of memory that the batch holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Lets an empty writer begin its next batch in the buffer that `find` gives for the expected size.
    #[inline]
    pub fn reuse(&mut self, find: impl FnOnce(usize) -> Vec<u8>) {
        if self.count == 0 {
            self.bytes = find(self.expected_bytes);
        }
    }

    /// Adds a record, unless the batch would then exceed `limit` bytes before compression. The first record
    /// is always added. Returns whether this one was.
    #[inline]
    pub fn push(&mut self, record: &RawRecord<'_>, limit: usize) -> bool {
        let timestamp = record.timestamp.as_millis();
        if self.count == 0 {
            self.bytes.clear();
            self.bytes.reserve_exact(self.expected_bytes);
            self.bytes.resize(HEADER_BYTES, 0);
            (self.first_timestamp, self.max_timestamp) = (timestamp, timestamp);
        }
        let (time_delta, offset_delta) =
            (timestamp.wrapping_sub(self.first_timestamp), self.count as i64);
        let has_headers = !record.headers.is_empty();
        let length = 1
            + varint_size(time_delta)
            + varint_size(offset_delta)
            + sized_size(record.key)
            + sized_size(record.value)
            + if has_headers { headers_size(&record.headers) } else { 1 };
        if self.bytes.len() + varint_size(length as i64) + length > limit && self.count > 0 {
            return false;
        }
        let bytes = &mut self.bytes;
        put_varint(bytes, length as i64);
        // A record's attributes are unused.
        bytes.push(0);
        put_varint(bytes, time_delta);
        put_varint(bytes, offset_delta);
        put_sized(bytes, record.key);
        put_sized(bytes, record.value);
        if has_headers {
            put_headers(bytes, &record.headers)
        } else {
            bytes.push(0)
        }
        self.count += 1;
        self.max_timestamp = self.max_timestamp.max(timestamp);
        true
    }

    /// Compresses the records and adds the header. The writer must have a record, and is empty afterwards.
    ///
    /// # Errors
    /// If the codec fails.
    pub fn finish(&mut self, stamp: Stamp, compressor: &mut Compressor) -> Result<Vec<u8>> {
        let (plain, count) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.count));
        self.expected_bytes = plain.len() + plain.len() / 16;
        let (mut bytes, codec) = compressor.compress_from(plain, HEADER_BYTES)?;
        let length = bytes.len() - PREFIX_BYTES;
        let mut header = &mut bytes[..HEADER_BYTES];
        // The broker fills in the first offset and the leader epoch.
        header.put_i64(0);
        header.put_i32(length as i32);
        header.put_i32(-1);
        header.put_i8(2);
        header.put_u32(0);
        header.put_i16(codec as i16 | if stamp.is_transactional { TRANSACTIONAL } else { 0 });
        header.put_i32(count as i32 - 1);
        header.put_i64(self.first_timestamp);
        header.put_i64(self.max_timestamp);
        header.put_i64(stamp.producer_id);
        header.put_i16(stamp.producer_epoch);
        header.put_i32(stamp.sequence);
        header.put_i32(count as i32);
        let checksum = crc_fast::crc32_iscsi(&bytes[CHECKED_FROM..]);
        bytes[MAGIC_AT + 1..CHECKED_FROM].copy_from_slice(&checksum.to_be_bytes());
        Ok(bytes)
    }
}
