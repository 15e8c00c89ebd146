//! The text that a database stores as the position of a sink's partition. `docs/databases.md` has the format.

use std::fmt;

use millbeck_core::LogPosition;

const VERSION: &str = "v1";
const NO_LEADER_EPOCH: i32 = -1;

/// How far a database has got in one partition of a sink's internal topic, and who may write further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredPosition {
    /// The id of the topic. One that has been made again has another, and other records at the same offsets.
    pub topic_id: u128,
    /// The first offset that the database does not have.
    pub next: LogPosition,
    /// A random number that a writer draws when it takes the partition over. Changing it makes every write
    /// that an earlier writer has under way fail.
    pub writer: u128,
}

impl StoredPosition {
    /// Reads what `Display` has written. Returns `None` for any other text.
    pub fn parse(text: &str) -> Option<Self> {
        let [VERSION, topic_id, offset, leader_epoch, writer] = Vec::from_iter(text.split(':'))[..]
        else {
            return None;
        };
        let offset = offset.parse().ok().filter(|&offset| offset >= 0)?;
        let leader_epoch = Some(leader_epoch.parse().ok()?).filter(|&it| it != NO_LEADER_EPOCH);
        Some(Self {
            topic_id: u128::from_str_radix(topic_id, 16).ok()?,
            next: LogPosition { offset, leader_epoch },
            writer: u128::from_str_radix(writer, 16).ok()?,
        })
    }
}

impl fmt::Display for StoredPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic_id, next: LogPosition { offset, leader_epoch }, writer } = self;
        let leader_epoch = leader_epoch.unwrap_or(NO_LEADER_EPOCH);
        write!(f, "{VERSION}:{topic_id:x}:{offset}:{leader_epoch}:{writer:x}")
    }
}

#[test]
fn version_1_is_read_and_written() {
    for (text, leader_epoch) in [("v1:ab:1200:7:ff", Some(7)), ("v1:ab:1200:-1:ff", None)] {
        let next = LogPosition { offset: 1200, leader_epoch };
        let position = StoredPosition { topic_id: 0xab, next, writer: 0xff };
        assert_eq!((StoredPosition::parse(text), &*position.to_string()), (Some(position), text));
    }
    for text in ["", "1200", "v2:ab:1200:7:ff", "v1:ab:-5:7:ff", "v1:ab:1200:7", "v1:ab:1:7:ff:0"] {
        assert_eq!(StoredPosition::parse(text), None, "{text}");
    }
}

#[test]
fn the_fixture_of_version_1_is_pinned() {
    let written = StoredPosition {
        topic_id: 0xf3fa43fa_5e24f4d9_1a63e647_38c970f0,
        next: LogPosition { offset: (1 << 53) + 1, leader_epoch: Some(12) },
        writer: 0x8d0c6b1e_5a7f4c3e_9b2a41d0_7e6f5c38,
    };
    let topic_id = 0x027fdfd7_1eede49e_8a881e15_0a35cf8c;
    let advised = StoredPosition { topic_id, next: 0.into(), writer: 0 };
    let lines = Vec::from_iter(include_str!("../../../tests/data/positions-1.txt").lines());
    assert_eq!(lines, [written, advised].map(|it| it.to_string()));
    assert_eq!(
        Vec::from_iter(lines.into_iter().flat_map(StoredPosition::parse)),
        [written, advised]
    );
}
