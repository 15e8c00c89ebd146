//! Lets a database sink go on after a savepoint has been restored, if its database is where it was at the savepoint.
//!
//! A restore makes the sink's topic anew, with the results that the database lacked, and perhaps with another
//! partition count. The database's *positions* are then those of the old topic. So the restore commits a digest of the
//! positions that go with its results, as *memos*: named numbers in the offsets' metadata. Results can have changed
//! their partition, so no task writes until it has checked the positions of all the old ones.

use millbeck_core::partitioner::hash_key;
use millbeck_processor::database::StoredPosition;
use millbeck_processor::task::Remembered;

const PARTITIONS_MEMO: &str = "millbeck.restored-partitions";
const DIGEST_MEMO: &str = "millbeck.restored-positions";

/// Where a sink was at the savepoint from which it has been restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Restored {
    /// The old topic's partition count.
    pub partitions: u32,
    digest: i64,
}

impl Restored {
    /// From the old topic's id and offset in each partition. The id does not count where nothing had been written.
    pub fn at(positions: impl ExactSizeIterator<Item = (u128, i64)>) -> Self {
        let partitions = positions.len() as u32;
        let text = |(topic_id, offset)| {
            if offset == 0 { "0 ".into() } else { format!("{topic_id}:{offset} ") }
        };
        Self {
            partitions,
            digest: hash_key(String::from_iter(positions.map(text)).as_bytes()).into(),
        }
    }

    pub(super) fn from_memos(memos: &Remembered) -> Option<Self> {
        let memo = |name: &str| Some(memos.iter().find(|it| *it.0 == *name)?.1);
        Some(Self {
            partitions: memo(PARTITIONS_MEMO)?.try_into().ok()?,
            digest: memo(DIGEST_MEMO)?,
        })
    }

    pub fn memos(self) -> Remembered {
        vec![(PARTITIONS_MEMO.into(), self.partitions.into()), (DIGEST_MEMO.into(), self.digest)]
    }

    /// Whether the new topic's results may be written to a database that has these positions.
    pub(super) fn admits(self, stored: &[Option<StoredPosition>], new_topic_id: u128) -> bool {
        let is_checked_by_another = stored.iter().flatten().any(|it| it.topic_id == new_topic_id);
        // As for a clone, or once the user has removed the rows that will be produced again.
        let is_unused = stored.iter().all(Option::is_none);
        let positions =
            stored.iter().map(|it| it.map_or((0, 0), |it| (it.topic_id, it.next.offset)));
        is_checked_by_another || is_unused || Self::at(positions) == self
    }
}
