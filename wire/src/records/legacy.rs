//! Reads the record formats 0 and 1. Brokers no longer write them, but serve what their logs have.
//!
//! There, each record is a *message* with an offset and a checksum of its own. A compressed batch is one
//! message, the *wrapper*, whose value is the compressed messages and whose offset is that of the last.

use std::borrow::Cow;
use std::ops::ControlFlow;

use millbeck_core::{RawRecord, Timestamp};

use super::cursor::Cursor;
use super::{CODEC_BITS, Compression, Inflater, LOG_APPEND_TIME, damaged};
use crate::error::{Error, Result};

/// The header of Kafka's LZ4 frames. Format 0 has a wrong checksum as its last byte (KIP-57).
const LZ4_HEADER: [u8; 7] = [0x04, 0x22, 0x4d, 0x18, 0x60, 0x40, 0x82];

struct Message<'a> {
    offset: i64,
    attributes: i16,
    record: RawRecord<'a>,
}

fn message<'a>(rest: &mut Cursor<'a>) -> Option<Message<'a>> {
    let (offset, length) = (rest.i64()?, rest.i32()?);
    let mut fields = Cursor(rest.bytes(length.into())?);
    let (_checksum, [magic, attributes]) = (fields.i32()?, fields.array()?);
    let timestamp = Timestamp::from_millis(if magic == 0 { -1 } else { fields.i64()? });
    let mut sized = || fields.i32().and_then(|length| fields.nullable(length.into()));
    let record = RawRecord { key: sized()?, value: sized()?, timestamp, ..RawRecord::default() };
    fields.0.is_empty().then_some(Message { offset, attributes: attributes.into(), record })
}

fn not_valid() -> Error {
    damaged("a record of an old format is cut short, or its lengths or offset are not valid")
}

/// As [`WireBatch::read`](super::WireBatch::read).
pub(super) fn read(
    bytes: &[u8],
    inflater: &mut Inflater,
    visit: &mut dyn FnMut(RawRecord<'_>, i64) -> ControlFlow<()>,
) -> Result<usize> {
    let wrapper = message(&mut Cursor(bytes)).ok_or_else(not_valid)?;
    let codec = wrapper.attributes & CODEC_BITS;
    if codec == 0 {
        let _ = visit(wrapper.record, wrapper.offset);
        return Ok(bytes.len());
    }
    let mut packed = Cow::Borrowed(wrapper.record.value.ok_or_else(not_valid)?);
    if codec == Compression::Lz4 as i16
        && packed.len() > LZ4_HEADER.len()
        && packed.starts_with(&LZ4_HEADER[..6])
    {
        packed.to_mut()[..LZ4_HEADER.len()].copy_from_slice(&LZ4_HEADER);
    }
    let messages = inflater.inflate(codec, &packed)?;
    // The inner offsets of format 1 count from the batch's start, so the last one is needed first.
    let (mut rest, mut last) = (Cursor(messages), None);
    while !rest.0.is_empty() {
        let inner = message(&mut rest).filter(|inner| Some(inner.offset) > last);
        last = Some(inner.ok_or_else(not_valid)?.offset);
    }
    let shift = last.and_then(|last| wrapper.offset.checked_sub(last)).ok_or_else(not_valid)?;
    let mut rest = Cursor(messages);
    while let Some(Message { offset, mut record, .. }) = message(&mut rest) {
        if wrapper.attributes & LOG_APPEND_TIME != 0 {
            record.timestamp = wrapper.record.timestamp;
        }
        if visit(record, offset.checked_add(shift).ok_or_else(not_valid)?).is_break() {
            break;
        }
    }
    Ok(messages.len())
}
