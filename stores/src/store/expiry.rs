//! The *store's time*, by which its windows, sessions and versions (its *slots*) expire, and the part of its
//! changelog that has expired with them.
//!
//! A broker expires records by the wall clock, and so would delete rows of old data that the store still
//! needs. The store therefore notes *milestones*, and says from them what may be deleted. A milestone is a
//! changelog position and a time that no row before that position exceeds. An *outlier* is a row dated far
//! ahead of the wall clock. The *open commit batch* is the writes since the last commit began.
//!
//! `progress.time` is the store's time, and `progress.latest` is the latest time of any slot written. The
//! *horizon* is the earliest time that is still retained. A versioned store's *copies of history* are extra,
//! numbered changelog records for its past versions (see `history.rs`).

use std::time::Duration;

use millbeck_core::{CLOCK_TOLERANCE, Error, Timestamp, push_sample};

use super::scan::Scan;
use super::{ByteStore, Entry, View};
use crate::changes::Stamp;
use crate::layout::{LocalKey, Shape};
use crate::mark::Milestone;
use crate::range::KeyRange;
use crate::selection::Selection;

const MOST_MILESTONES: usize = 32;
/// With more rows than this dated ahead, they are not outliers, and are not logged again.
const MOST_OUTLIERS: usize = 10_000;

/// What a store's owner tells it about time.
#[derive(Clone, Copy, Debug)]
pub struct TimeBounds {
    /// The store's time goes no further, since earlier records may still be on their way.
    pub watermark: Timestamp,
    /// The wall clock's time, or the greatest time if future timestamps are trusted. A slot dated later does
    /// not move the store's time.
    pub present: Timestamp,
    /// A task drops input that is dated later than this, since a broker would refuse its results. A store
    /// that is restored from that input topic must leave such a record out too.
    pub refused_after: Timestamp,
    /// How much longer than the store its changelog keeps a window or a session, in the store's time.
    pub changelog_margin: Duration,
}

impl Default for TimeBounds {
    fn default() -> Self {
        let [watermark, present, refused_after] = [Timestamp::MAX; 3];
        Self { watermark, present, refused_after, changelog_margin: Duration::ZERO }
    }
}

impl ByteStore {
    /// The bounds on the store's time, to change them.
    #[inline]
    pub fn bounds_mut(&mut self) -> &mut TimeBounds {
        &mut self.bounds
    }

    /// The time from which its retention counts back, with the writes that `view` sees.
    pub fn time(&self, view: View) -> Timestamp {
        self.progress_in(view).time
    }

    /// Whether the store's time is behind its latest slot.
    pub fn is_held_back(&self) -> bool {
        self.progress.time < self.progress.latest
    }

    /// Whether it has a slot that is dated ahead of the wall clock.
    pub fn has_slot_ahead(&self) -> bool {
        self.progress.latest > self.bounds.present
    }

    /// Moves its time on in the open commit batch, to `time` or to its latest slot if that is earlier.
    pub fn advance_time(&mut self, time: Timestamp) {
        self.progress.time = self.progress.time.max(time.min(self.progress.latest));
    }

    /// As `advance_time`, for a store that is being restored, and so has no open commit batch.
    pub fn advance_restored_time(&mut self, time: Timestamp) {
        self.advance_time(time);
        self.count_time_as_committed();
    }

    /// Whether a record with a wrong date has moved its saved time ahead of the wall clock.
    pub fn has_time_ahead(&self) -> bool {
        self.committed_progress.time > self.bounds.present + CLOCK_TOLERANCE
    }

    /// Lets the next writes set the store's time afresh. The open commit batch must be empty.
    pub fn forget_time(&mut self) {
        self.progress.time = Timestamp::MIN;
        // The bound on sessions' lengths covered only those that end after the old time.
        self.progress.longest_session = i64::MAX;
        self.count_time_as_committed();
    }

    /// Makes a change of `progress` hold at once, with no commit.
    fn count_time_as_committed(&mut self) {
        self.count_restored(0);
    }

    /// Moves the store's time on for a write to a slot at `time`, as far as the bounds allow.
    #[inline]
    pub(super) fn note_slot_time(&mut self, time: Timestamp, entry: Entry<'_>) {
        self.progress.latest = self.progress.latest.max(time);
        // A record that is dated ahead can fall in a window that has begun already, so its own timestamp is
        // checked too. Only a processor's write has one: a restored row does not.
        let written = if let Entry::Open(stamp) | Entry::Unwatched(stamp) = entry {
            stamp.timestamp
        } else {
            time
        };
        if time.max(written) <= self.bounds.present {
            self.progress.time = self.progress.time.max(time.min(self.bounds.watermark));
        }
    }

    /// The offset before which the committed changelog has only windows or sessions that expired
    /// at least the margin ago.
    pub fn expired_log_end(&self) -> Option<i64> {
        self.expired_position().filter(|_| self.has_windows())
    }

    /// Whether its rows are windows or sessions.
    pub fn has_windows(&self) -> bool {
        self.spec.layout.has_windows()
    }

    /// The position of the last milestone before which everything has expired.
    pub(super) fn expired_position(&self) -> Option<i64> {
        let margin = if self.has_windows() { self.bounds.changelog_margin } else { Duration::ZERO };
        let horizon = self.spec.layout.horizon(self.committed_progress) - margin;
        self.milestones.iter().rfind(|&&(_, time)| time < horizon).map(|&(position, _)| position)
    }

    /// Where the committed changelog ends, as milestones count: in offsets, or for a versioned store
    /// in copies of its history.
    fn log_end(&self) -> Option<i64> {
        self.spec.changelog()?;
        match self.spec.layout.shape {
            Shape::KeyValue => None,
            Shape::Versioned { .. } => Some(self.committed_progress.next_copy),
            Shape::Window { .. } | Shape::Session { .. } => {
                self.mark.as_ref()?.positions.first().copied()
            }
        }
    }

    /// Adds a milestone at the committed changelog's end, if that has moved.
    pub(super) fn note_log_end(&mut self) {
        let is_new = |&end: &i64| self.milestones.back().is_none_or(|&(last, _)| last < end);
        if let Some(end) = self.log_end().filter(|&end| end > 0).filter(is_new) {
            self.add_milestone((end, self.committed_progress.latest));
        }
    }

    /// Adds a milestone, and thins the list out so that it stays within `MOST_MILESTONES`.
    pub(super) fn add_milestone(&mut self, milestone: Milestone) {
        // Drop the milestones before the last expired one, and those whose time is no earlier than the new
        // one's.
        let expired = self.expired_position().unwrap_or(0);
        self.milestones.retain(|&(position, time)| position >= expired && time < milestone.1);
        push_sample(&mut self.milestones, milestone, MOST_MILESTONES, |it| it.1.as_millis());
    }

    /// Logs the rows that are dated far ahead once more, now and then. Otherwise one of them would
    /// keep all that follows it in the changelog until its date has come.
    pub(super) fn relog_outliers(&mut self) -> Result<(), Error> {
        let (layout, far) = (self.spec.layout, self.bounds.present + CLOCK_TOLERANCE);
        let Some(retention) = layout.retention().filter(|_| self.progress.latest > far) else {
            return Ok(());
        };
        let interval = retention.max(CLOCK_TOLERANCE);
        let is_due = self.progress.time > self.relogged_at + interval;
        let Some(end) = self.log_end().filter(|_| is_due) else { return Ok(()) };
        self.relogged_at = self.progress.time;
        // While old data is processed, a row can be far ahead of the store's time and yet behind the wall
        // clock. It holds the changelog back just as long, so it is logged again too.
        let far = far.min(self.progress.time + interval);
        let ahead = Selection::of_keys(&KeyRange::default(), far..=self.progress.latest);
        let rows = Scan::new(self, View::Latest, ahead, None).take(MOST_OUTLIERS + 1);
        let rows = rows.collect::<Result<Vec<_>, Error>>()?;
        if rows.len() > MOST_OUTLIERS {
            return Ok(());
        }
        let stamp = Stamp { timestamp: self.progress.time, ..Stamp::default() };
        for (key, value) in rows {
            let mut local =
                LocalKey::from_slice(&layout.segment(layout.times(&key).0).to_be_bytes());
            local.extend_from_slice(&key);
            self.write_row(&local, Some(&value), Entry::Unwatched(&stamp))?;
        }
        // Every row later than `far` now has a copy after `end`, so none before `end` has to outlive `far`.
        self.open.milestone = Some((end, far));
        Ok(())
    }
}
