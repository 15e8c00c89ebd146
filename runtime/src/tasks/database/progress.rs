//! What a database sink's task commits to Kafka: the offset that the database has reached, and the offset
//! before which the sink's topic may be purged.
//!
//! The purge trails the database by at least the sink's `keep_for`, so that a database which has gone back can
//! be given its results again. For that the task notes a *milestone*: an offset, and a time at which the
//! database had it. When the milestone is old enough it becomes the limit of the purge, and a new one is
//! noted. All three numbers are committed as *memos* in the offset's metadata, and so survive a move.

use std::time::Duration;

use millbeck_core::{LogPosition, Timestamp};
use millbeck_processor::task::{Position, Remembered, highest};

use super::restored::{EARLIER_RESULTS_MEMO, Restored};
use crate::commit::purge::KEEP_FROM_MEMO;

const MILESTONE_MEMO: &str = "millbeck.milestone";
const MILESTONE_TIME_MEMO: &str = "millbeck.milestone-time";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Progress {
    /// The first offset that the database lacked when it last answered.
    pub next: LogPosition,
    /// How many records the task has written since it started.
    pub records: u64,
    /// Set from the restore of a savepoint until the database has a position in the new topic.
    pub restored: Option<Restored>,
    /// Whether the database has results from a topic that a restore has replaced.
    pub has_earlier_results: bool,
    keep_from: i64,
    milestone: i64,
    milestone_time: Timestamp,
}

impl Progress {
    /// The progress that was committed with the offset `next`.
    pub fn resume(next: LogPosition, memos: &Remembered) -> Self {
        let memo = |name: &str| highest(memos, name).unwrap_or(0);
        Self {
            next,
            records: 0,
            restored: Restored::from_memos(memos),
            has_earlier_results: memo(EARLIER_RESULTS_MEMO) == 1,
            keep_from: memo(KEEP_FROM_MEMO),
            milestone: memo(MILESTONE_MEMO),
            milestone_time: Timestamp::from_millis(memo(MILESTONE_TIME_MEMO)),
        }
    }

    /// Notes that the database has just shown itself to be at `next`, which may be lower than before. Only
    /// this moves the purge on, so an outage does not use up the time for which results are kept.
    pub fn confirm(&mut self, next: LogPosition, now: Timestamp, keep_for: Duration) {
        (self.next, self.restored) = (next, None);
        self.keep_from = self.keep_from.min(next.offset);
        self.milestone = self.milestone.min(next.offset);
        if self.keep_from < next.offset && now.since(self.milestone_time) >= keep_for {
            (self.keep_from, self.milestone, self.milestone_time) =
                (self.milestone, next.offset, now);
        }
    }

    pub fn position(&self) -> Position {
        let LogPosition { offset, leader_epoch } = self.next;
        Position { offset, leader_epoch, partition_time: None }
    }

    pub fn memos(&self) -> Remembered {
        let mut memos = vec![
            (KEEP_FROM_MEMO.into(), self.keep_from),
            (MILESTONE_MEMO.into(), self.milestone),
            (MILESTONE_TIME_MEMO.into(), self.milestone_time.as_millis()),
        ];
        memos.extend(self.restored.into_iter().flat_map(Restored::memos));
        memos.extend(self.has_earlier_results.then(|| (EARLIER_RESULTS_MEMO.into(), 1)));
        memos
    }
}

#[test]
fn the_purge_trails_the_database_through_moves_and_goes_back_with_it() {
    let mut progress = Progress::resume(0.into(), &Vec::new());
    let kept = [(10, 100), (20, 105), (30, 110), (30, 119), (30, 120), (15, 121), (40, 130)].map(
        |(offset, seconds)| {
            let now = Timestamp::from_millis(seconds * 1000);
            progress = Progress::resume(progress.next, &progress.memos());
            progress.confirm(offset.into(), now, Duration::from_secs(10));
            progress.keep_from
        },
    );
    assert_eq!(kept, [0, 0, 10, 10, 30, 15, 15]);
}
