//! Which keys and times a scan asks for.
//!
//! A *slot* is a row of a window, session or versioned store. Its key is the user's key, a time, and in some
//! stores a *tie*: a duplicate's sequence number or a session's start. An *indexed* store also keeps its rows
//! in the order of their times.

use std::ops::RangeInclusive;

use millbeck_core::Timestamp;

use crate::layout::{ordered, rows_of_key, rows_of_keys, rows_of_times};
use crate::range::{Blob, KeyRange};

/// The rows that a scan is to give.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The range of stored keys to read.
    pub(crate) rows: KeyRange,
    pub(crate) times: RangeInclusive<Timestamp>,
    pub(crate) highest_tie: i64,
    /// Whether `rows` is a range of the time index, rather than of the store's own keys.
    pub(crate) by_time: bool,
    /// If the scan is of one user key, the length of that key, escaped, at the start of each row's key.
    key_length: Option<usize>,
}

impl Selection {
    /// These keys of a key-value store. The default range selects all of a store of any kind.
    pub fn plain(rows: KeyRange) -> Self {
        Self {
            rows,
            times: Timestamp::MIN..=Timestamp::MAX,
            highest_tie: i64::MAX,
            by_time: false,
            key_length: None,
        }
    }

    /// The slots of one key whose times lie in `times`.
    pub fn of_key(key: &[u8], times: RangeInclusive<Timestamp>) -> Self {
        let rows = rows_of_key(key, *times.start(), *times.end());
        Self { times, key_length: Some(rows.start.len() - size_of::<i64>()), ..Self::plain(rows) }
    }

    /// The escaped user key, if the scan is of just one.
    #[inline]
    pub(crate) fn key(&self) -> Option<&[u8]> {
        self.rows.start.get(..self.key_length?)
    }

    /// Selects only `times`, which must be among those selected so far.
    #[inline]
    pub(crate) fn narrow_to(&mut self, times: RangeInclusive<Timestamp>) {
        // A scan of one key then never meets a row at another time.
        if let Some(length) = self.key_length.filter(|&it| it <= self.rows.start.len()) {
            let row_at = |time: i64| {
                let mut row = Blob::from_slice(&self.rows.start[..length]);
                row.extend_from_slice(&ordered(time));
                row
            };
            let (first, last) = (times.start().as_millis(), times.end().as_millis());
            let start = (times.start() != self.times.start()).then(|| row_at(first));
            let end = (times.end() < self.times.end()).then(|| row_at(last + 1));
            self.rows.narrow(start, end);
        }
        self.times = times;
    }

    /// The slots of a range of keys whose times lie in `times`.
    pub fn of_keys(keys: &KeyRange, times: RangeInclusive<Timestamp>) -> Self {
        Self { times, ..Self::plain(rows_of_keys(keys)) }
    }

    /// The rows of an indexed store whose times lie in `times`, by time, tie and key.
    pub fn by_time(times: RangeInclusive<Timestamp>) -> Self {
        let rows = rows_of_times(*times.start(), *times.end());
        Self { times, by_time: true, ..Self::plain(rows) }
    }

    /// The keys of a key-value store from `key` on.
    pub fn from_key(key: &[u8]) -> Self {
        Self::plain(KeyRange { start: Blob::from_slice(key), end: None })
    }

    /// Whether the scan is in time order, and so needs an indexed store.
    pub fn is_by_time(&self) -> bool {
        self.by_time
    }

    /// Leaves out the slots with a higher tie.
    pub fn up_to_tie(self, highest_tie: i64) -> Self {
        Self { highest_tie, ..self }
    }
}
