//! Encodes and decodes the metadata of a committed offset, in Kafka Streams' format.
//!
//! The metadata holds the partition time and the task's memos: named numbers that it commits with its
//! offsets.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millbeck_core::Timestamp;
use millbeck_processor::task::{Position, Remembered};

use crate::cluster::CommittedOffset;

const VERSION: u8 = 2;

pub(crate) fn encode(position: Position, memos: &Remembered) -> CommittedOffset {
    let time = position.partition_time.map_or(-1, Timestamp::as_millis);
    let mut bytes = [&[VERSION][..], &time.to_be_bytes()].concat();
    if !memos.is_empty() {
        bytes.extend((memos.len() as u32).to_be_bytes());
    }
    for (name, number) in memos {
        bytes.extend(
            [&(name.len() as u32).to_be_bytes(), name.as_bytes(), &number.to_be_bytes()].concat(),
        );
    }
    let Position { offset, leader_epoch, .. } = position;
    CommittedOffset { offset, leader_epoch, metadata: STANDARD.encode(bytes) }
}

/// The memos in an offset's metadata, up to the first one that is malformed.
pub(crate) fn memos(committed: &CommittedOffset) -> Remembered {
    /// The bytes before the first memo: the version, the partition time and the number of memos.
    const HEAD: usize = 13;
    let bytes = STANDARD.decode(&committed.metadata).unwrap_or_default();
    let mut rest = bytes.get(HEAD..).filter(|_| bytes[0] == VERSION).unwrap_or_default();
    let next = || {
        let (&length, tail) = rest.split_first_chunk()?;
        let (name, tail) = tail.split_at_checked(u32::from_be_bytes(length) as usize)?;
        let (&number, tail) = tail.split_first_chunk()?;
        rest = tail;
        Some((str::from_utf8(name).ok()?.into(), i64::from_be_bytes(number)))
    };
    std::iter::from_fn(next).collect()
}

/// Decodes the offset and its partition time. Unreadable metadata gives no partition time, as in Java.
pub(crate) fn decode(committed: &CommittedOffset) -> Position {
    let time = match STANDARD.decode(&committed.metadata).as_deref() {
        Ok([1 | VERSION, rest @ ..]) => rest.first_chunk().map(|&time| i64::from_be_bytes(time)),
        _ => None,
    };
    Position {
        offset: committed.offset,
        leader_epoch: committed.leader_epoch,
        partition_time: time.filter(|&time| time >= 0).map(Timestamp::from_millis),
    }
}

/// Checks that any metadata decodes, and that the result survives a round trip through `encode`.
#[cfg(feature = "harness")]
pub fn fuzz_offset_metadata(bytes: &[u8]) {
    for metadata in [STANDARD.encode(bytes), String::from_utf8_lossy(bytes).into_owned()] {
        let read = |committed: CommittedOffset| (decode(&committed), memos(&committed));
        let (position, memos) =
            read(CommittedOffset { offset: 7, leader_epoch: Some(3), metadata });
        assert_eq!(read(encode(position, &memos)), (position, memos));
    }
}

/// How many offsets of a partition a reader at `position` has yet to read. Deleted records do not count.
pub(crate) fn lag(extent: &Range<i64>, position: i64) -> i64 {
    (extent.end - position.max(extent.start)).max(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_javas() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../../../tests/data/java-vectors.json")).unwrap();
        let mut written = 0;
        for vector in vectors["offsetMetadata"].as_array().unwrap() {
            let committed = CommittedOffset {
                offset: 7,
                leader_epoch: None,
                metadata: vector["metadata"].as_str().unwrap().into(),
            };
            let position = decode(&committed);
            assert_eq!(
                position.partition_time.map_or(-1, Timestamp::as_millis),
                vector["partitionTime"],
                "{vector}"
            );
            let memos = memos(&committed);
            assert_eq!(
                serde_json::json!(memos.first().map(|(_, number)| number)),
                vector["entry 'agg'"]
            );
            if committed.metadata.starts_with("Ag") || committed.metadata.starts_with("Av") {
                assert_eq!(encode(position, &memos), committed);
                written += 1;
            }
        }
        assert_eq!(written, 3);
    }
}
