//! A position as a committed offset, with its partition time in Kafka Streams' metadata.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use millbeck_core::Timestamp;
use millbeck_processor::task::Position;

use crate::cluster::CommittedOffset;

const VERSION: u8 = 2;

pub(crate) fn encode(position: Position) -> CommittedOffset {
    let time = position.partition_time.map_or(-1, Timestamp::as_millis);
    let metadata = STANDARD.encode([&[VERSION][..], &time.to_be_bytes()].concat());
    CommittedOffset { offset: position.offset, metadata }
}

/// Metadata that cannot be read means no partition time, as in Java.
pub(crate) fn decode(committed: &CommittedOffset) -> Position {
    let time = match STANDARD.decode(&committed.metadata).as_deref() {
        Ok([1 | VERSION, rest @ ..]) => rest.first_chunk().map(|&time| i64::from_be_bytes(time)),
        _ => None,
    };
    Position {
        offset: committed.offset,
        partition_time: time.filter(|&time| time >= 0).map(Timestamp::from_millis),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_is_javas() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../../tests/data/java-vectors.json")).unwrap();
        let mut written = 0;
        for vector in vectors["offsetMetadata"].as_array().unwrap() {
            let committed = CommittedOffset {
                offset: 7,
                metadata: vector["metadata"].as_str().unwrap().into(),
            };
            let position = decode(&committed);
            assert_eq!(
                position.partition_time.map_or(-1, Timestamp::as_millis),
                vector["partitionTime"],
                "{vector}"
            );
            if committed.metadata.len() == 12
                && STANDARD.decode(&committed.metadata).unwrap()[0] == VERSION
            {
                assert_eq!(encode(position), committed);
                written += 1;
            }
        }
        assert_eq!(written, 2);
    }
}
