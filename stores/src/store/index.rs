//! The time index: a second order of a store's rows, for scans by time and for timers.
//!
//! A store is cut into numbered *segments*, and a *local key* is a segment's number and then a row's key. In
//! an indexed store the rows have the even segments, and each one's index has the next odd one. An index row
//! has no value. Its key is a time, a *tie* that orders equal times, and the row's key. A restore builds the
//! index again from the rows, so the changelog does not have it.
//!
//! A *timer* is a row of an indexed key-value store, and is indexed by its due time. A window is indexed by
//! its start, and a session by its end.

use millbeck_core::{Error, Timestamp};

use super::{ByteStore, Entry, View};
use crate::layout::{LocalKey, Shape, ordered};
use crate::range::Blob;
use crate::row::split_segment;

/// The length of the time and the tie at the start of an index row's key.
const TIMES_BYTES: usize = 16;

/// The local key of the index row for a row in `segment`.
pub(super) fn index_key(segment: u64, (time, tie): (Timestamp, i64), row_key: &[u8]) -> LocalKey {
    let numbers = [(segment + 1).to_be_bytes(), ordered(time.as_millis()), ordered(tie)];
    let mut key = LocalKey::from_slice(numbers.as_flattened());
    key.extend_from_slice(row_key);
    key
}

/// The time and tie of a timer in a key-value store. Its value ends with the time at which it is due.
fn due(value: &[u8]) -> (Timestamp, i64) {
    (Timestamp::from_millis(value.last_chunk().map_or(0, |&time| i64::from_be_bytes(time))), 0)
}

impl ByteStore {
    /// A time before which no timer of this store is due. Each write lowers it as needed, so that a task
    /// can tell without a scan that it has no timer to fire.
    #[inline]
    pub fn timers_from(&self) -> Timestamp {
        self.timers_from
    }

    /// Sets [`timers_from`](Self::timers_from) to what a scan has found.
    pub fn set_timers_from(&mut self, time: Timestamp) {
        self.timers_from = time;
    }

    /// Updates the index for a write. Call it before the write, since it may read the old value.
    pub(super) fn update_index(
        &mut self,
        local_key: &[u8],
        value: Option<&[u8]>,
        entry: Entry<'_>,
    ) -> Result<(), Error> {
        let (segment, row_key) = split_segment(local_key, self.spec.layout.prefix_length());
        let (old, new) = if self.spec.layout.shape == Shape::KeyValue {
            self.timers_from = value.map_or(self.timers_from, |it| due(it).0.min(self.timers_from));
            (self.read(View::Latest, local_key, due)?, value.map(due))
        } else {
            let times = self.spec.layout.times(row_key);
            // A slot that is there has its index row already.
            let is_there =
                self.last_read(local_key).is_some_and(|row| self.open.layer.value(row).is_some());
            ((is_there || value.is_none()).then_some(times), value.map(|_| times))
        };
        for (times, value) in [(old, None), (new, Some(&[][..]))] {
            if let Some(times) = times.filter(|_| old != new) {
                self.write_row(&index_key(segment, times, row_key), value, entry.unwatched())?;
            }
        }
        Ok(())
    }

    /// The row that a row of the index stands for.
    pub(crate) fn indexed_row(
        &self,
        view: View,
        key: &[u8],
    ) -> Result<Option<(Blob, Blob)>, Error> {
        let (layout, row_key) = (&self.spec.layout, key.get(TIMES_BYTES..).unwrap_or_default());
        let mut local =
            LocalKey::from_slice(&layout.segment(layout.times(row_key).0).to_be_bytes());
        local.extend_from_slice(row_key);
        self.read(view, &local, |value| (Blob::from_slice(row_key), Blob::from_slice(value)))
    }
}
