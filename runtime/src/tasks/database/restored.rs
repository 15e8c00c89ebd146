//! Lets a database sink go on after a savepoint has been restored, if its database is where it was at the savepoint.
//!
//! A restore makes the sink's topic anew, with the results that the database lacked, and perhaps with another
//! partition count. The database's *positions* are then those of the old topic. So the restore commits a digest of the
//! positions that go with its results, as *memos*: named numbers in the offsets' metadata. Results can have changed
//! their partition, so no task writes until it has checked the positions of all the old ones.

use millbeck_core::partitioner::hash_key;
use millbeck_processor::database::StoredPosition;
use millbeck_processor::task::{Remembered, highest};

use crate::cluster::{CommittedOffset, offsets};
use crate::commit::purge::KEEP_FROM_MEMO;

const PARTITIONS_MEMO: &str = "millbeck.restored-partitions";
const DIGEST_MEMO: &str = "millbeck.restored-positions";
const CLONE_MEMO: &str = "millbeck.restored-clone";
/// Present for good once the database has results from an earlier topic. An offset of 0 then no longer means that
/// an empty database would do.
pub(super) const EARLIER_RESULTS_MEMO: &str = "millbeck.earlier-results";

/// Where a sink was at the savepoint from which it has been restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Restored {
    /// The old topic's partition count.
    pub partitions: u32,
    digest: i64,
    /// Whether the savepoint is another application's, so that the database need not have what came before it.
    is_clone: bool,
}

/// How a database compares with a savepoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// The new topic's results may be written to the database.
    Fits,
    /// The database has no position, though the sink had written to its own.
    Empty,
    /// The database has other positions than at the savepoint.
    Elsewhere,
}

/// A hash of a topic id and an offset for each partition. Unless it is `strict`, an offset of 0 hashes alike with any id,
/// and so like no position at all.
fn digest(positions: &[(u128, i64)], strict: bool) -> i64 {
    let text = |&(topic_id, offset): &(u128, i64)| {
        if offset == 0 && !strict { "0 ".into() } else { format!("{topic_id}:{offset} ") }
    };
    hash_key(String::from_iter(positions.iter().map(text)).as_bytes()).into()
}

/// The memos with which a sink's tasks start after a restore, from its topic's id and offsets in the savepoint. `None`
/// if the offsets are not a sink's.
pub(crate) fn memos_after_restore(
    topic_id: u128,
    committed: &[Option<CommittedOffset>],
    is_clone: bool,
) -> Option<Remembered> {
    let memos = Vec::from_iter(committed.iter().map(|it| it.as_ref().map(offsets::memos)));
    let has_memo = |name| memos.iter().flatten().any(|it| highest(it, name).is_some());
    if !has_memo(KEEP_FROM_MEMO) && !has_memo(PARTITIONS_MEMO) {
        return None;
    }
    let position = |it: &Option<CommittedOffset>| (topic_id, it.as_ref().map_or(0, |it| it.offset));
    let positions = Vec::from_iter(committed.iter().map(position));
    let has_offsets = positions.iter().any(|&(_, offset)| offset > 0);
    let had_earlier_results = has_memo(EARLIER_RESULTS_MEMO);
    let unchecked = memos.iter().map(|it| Restored::from_memos(it.as_ref()?));
    let restored = match unchecked.collect::<Option<Vec<_>>>().as_deref() {
        // No task has reached the database since an earlier restore, so it must still fit that one's savepoint.
        Some(&[earlier, ..]) => Restored { is_clone: is_clone || earlier.is_clone, ..earlier },
        _ => Restored {
            partitions: positions.len() as u32,
            digest: digest(&positions, had_earlier_results && !has_offsets),
            is_clone,
        },
    };
    let mut memos = restored.memos();
    if (has_offsets || had_earlier_results) && !restored.is_clone {
        memos.push((EARLIER_RESULTS_MEMO.into(), 1));
    }
    Some(memos)
}

impl Restored {
    pub fn from_memos(memos: &Remembered) -> Option<Self> {
        Some(Self {
            partitions: highest(memos, PARTITIONS_MEMO)?.try_into().ok()?,
            digest: highest(memos, DIGEST_MEMO)?,
            is_clone: highest(memos, CLONE_MEMO).is_some(),
        })
    }

    pub fn memos(self) -> Remembered {
        let mut memos = vec![
            (PARTITIONS_MEMO.into(), self.partitions.into()),
            (DIGEST_MEMO.into(), self.digest),
        ];
        memos.extend(self.is_clone.then(|| (CLONE_MEMO.into(), 1)));
        memos
    }

    /// Compares the positions that a database has for the old topic's partitions with the savepoint.
    pub fn fit(self, stored: &[Option<StoredPosition>], new_topic_id: u128) -> Fit {
        // Another task has found that the database fits, or the user has stored such a position to say so.
        let is_vouched_for = stored.iter().flatten().any(|it| it.topic_id == new_topic_id);
        let positions = Vec::from_iter(
            stored.iter().map(|it| it.map_or((0, 0), |it| (it.topic_id, it.next.offset))),
        );
        let is_same = [false, true].into_iter().any(|it| digest(&positions, it) == self.digest);
        let is_empty = stored.iter().all(Option::is_none);
        if is_vouched_for || is_same || (is_empty && self.is_clone) {
            Fit::Fits
        } else if is_empty {
            Fit::Empty
        } else {
            Fit::Elsewhere
        }
    }
}

#[test]
fn an_empty_database_fits_only_a_clone_or_a_sink_that_had_written_nothing() {
    let fit = |offset, earlier: bool, is_clone, stored_id: Option<u128>| {
        let mut memos = vec![(KEEP_FROM_MEMO.into(), 0)];
        memos.extend(earlier.then(|| (EARLIER_RESULTS_MEMO.into(), 1)));
        let position = millbeck_processor::task::Position { offset, ..Default::default() };
        let memos = memos_after_restore(1, &[Some(offsets::encode(position, &memos))], is_clone);
        let stored =
            stored_id.map(|topic_id| StoredPosition { topic_id, next: offset.into(), writer: 7 });
        Restored::from_memos(&memos.unwrap()).unwrap().fit(&[stored], 2)
    };
    assert_eq!(fit(0, false, false, None), Fit::Fits);
    for (offset, earlier) in [(5, false), (0, true)] {
        assert_eq!(fit(offset, earlier, true, None), Fit::Fits);
        assert_eq!(fit(offset, earlier, false, None), Fit::Empty);
        assert_eq!(fit(offset, earlier, false, Some(1)), Fit::Fits);
        assert_eq!(fit(offset, earlier, false, Some(3)), Fit::Elsewhere);
    }
}
