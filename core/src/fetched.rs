//! A reader's position in a partition, and the records that it is given from there.

use crate::Batch;

/// An offset in a partition, with the leader epoch by which a broker can tell whether its log still has
/// the records before that offset (KIP-320).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    /// The first offset that has not been read, or not been written.
    pub offset: i64,
    /// The leader epoch of the record before `offset`, or a later one. `None` if it is not known.
    pub leader_epoch: Option<i32>,
}

impl From<i64> for LogPosition {
    fn from(offset: i64) -> Self {
        Self { offset, leader_epoch: None }
    }
}

/// The next run of fetched records of one partition.
#[derive(Debug, Default)]
pub struct Fetched {
    /// The records, tagged with their offsets. There may be none.
    pub records: Batch<i64>,
    /// The offset at which the next fetch begins: past these records, and perhaps past transaction markers.
    pub next_offset: i64,
    /// The leader epoch of the record before `next_offset`, if it is known.
    pub leader_epoch: Option<i32>,
    /// Whether the broker had nothing further to give.
    pub caught_up: bool,
}

impl Fetched {
    /// The position at which the next fetch begins.
    pub fn end(&self) -> LogPosition {
        LogPosition { offset: self.next_offset, leader_epoch: self.leader_epoch }
    }
}
