//! Kafka's record batch: the unit in which records are written, stored, checksummed and compressed.
//!
//! A batch of format 2 has this header, in big-endian numbers, and then its records:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8, 4 | The first offset; the length of all that follows |
//! | 4, 1 | The leader epoch; the format (the *magic* byte) |
//! | 4 | The CRC-32C of all that follows |
//! | 2 | Attributes: the codec and the flags below |
//! | 4 | The last offset, less the first. Compaction can remove that record and keep the number |
//! | 8, 8 | The timestamp that the records' own are relative to; the highest timestamp |
//! | 8, 2, 4 | The producer's id and epoch; the first record's sequence number |
//! | 4 | The number of records |
//!
//! `read` and `write` handle that format. `legacy` reads formats 0 and 1, which a log from before Kafka 0.11
//! can still hold.

mod compression;
mod cursor;
mod legacy;
mod read;
mod write;

pub use self::compression::{Compression, Compressor, Inflater};
pub use self::read::{Next, WireBatch, next_batch};
pub use self::write::{BatchWriter, Stamp};
use crate::error::{Error, ErrorKind};

/// The offset and the length with which a batch of any format begins.
pub const PREFIX_BYTES: usize = 12;
const HEADER_BYTES: usize = 61;
/// Where every format has its magic byte.
const MAGIC_AT: usize = 16;
/// Where the bytes begin that the checksum of format 2 covers.
const CHECKED_FROM: usize = 21;

const CODEC_BITS: i16 = 0b111;
/// The broker has replaced every record's timestamp by the batch's highest.
const LOG_APPEND_TIME: i16 = 1 << 3;
const TRANSACTIONAL: i16 = 1 << 4;
/// The batch is a marker, which ends its producer's transaction.
const CONTROL: i16 = 1 << 5;

#[cold]
fn damaged(detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadBatch, detail)
}

#[cold]
fn too_large(limit: usize) -> Error {
    Error::new(ErrorKind::BatchTooLarge, format!("a record batch has more than {limit} bytes"))
}
