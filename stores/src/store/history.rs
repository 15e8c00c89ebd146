//! Copies of a versioned store's history in its changelog.
//!
//! Compaction leaves only a key's latest version, and the broker starts on a record once its timestamp
//! is old by the wall clock. So each row of history is also logged under a key of its own, which is
//! deleted when the row has expired by the store's time. Kafka Streams restores these copies as keys
//! that nobody asks for.
//!
//! A *row of history* is a past version. It lies in a `Slot`: its key and the time at which it ended. A
//! *copy* is its extra changelog record, and copies are numbered in the order of writing.
//!
//! The changelog holds the copies from the number `progress.first_copy` up to `progress.next_copy`. The
//! *sealed* layer has the rows that are being committed. Those in `LASTING_SEGMENT` are the keys' latest
//! versions, and get no copy.

use millbeck_core::{Batch, Error, RawRecord, Timestamp};

use super::{ByteStore, Entry};
use crate::layout::{LASTING_SEGMENT, Layout, Slot};
use crate::row::split_segment;

/// A copy's key is this and its number.
const COPY_PREFIX: &[u8] = b"\0millbeck.history\0";
/// A commit deletes at most this many more copies than twice those that it adds.
const SPARE_DELETIONS: i64 = 1000;

fn copy_key(number: i64) -> Vec<u8> {
    [COPY_PREFIX, &number.to_be_bytes()].concat()
}

/// The number of the copy that `record` adds or deletes. `None` for any other record of the changelog.
pub(super) fn copy_number(record: &RawRecord<'_>) -> Option<i64> {
    record.key?.strip_prefix(COPY_PREFIX)?.try_into().ok().map(i64::from_be_bytes)
}

/// A copy's value has the slot's time, the length of its key, that key, and what the slot holds.
fn parse_copy(copy: &[u8]) -> Option<(Slot<'_>, &[u8])> {
    let (&time, rest) = copy.split_first_chunk()?;
    let (&length, rest) = rest.split_first_chunk()?;
    let (key, stored) = rest.split_at_checked(u32::from_be_bytes(length) as usize)?;
    Some((Slot { key, time: Timestamp::from_millis(i64::from_be_bytes(time)), tie: 0 }, stored))
}

impl ByteStore {
    /// Adds to `records` a copy of each row of history that is being committed, and a tombstone for copies
    /// that have expired.
    pub(super) fn log_history(&mut self, records: &mut Batch<()>) {
        // The broker compares timestamps with its clock, and the slot's own may be far ahead.
        let (layout, timestamp) = (self.spec.layout, self.progress.time.max(Timestamp::EPOCH));
        let mut push = |number, value: Option<&[u8]>| {
            let key = copy_key(number);
            records
                .push(RawRecord { key: Some(&key), value, timestamp, ..RawRecord::default() }, ());
        };
        let before = self.progress.next_copy;
        for (local_key, stored) in self.sealed.layer.iter() {
            let (segment, row_key) = split_segment(local_key, layout.prefix_length());
            let Some(stored) = stored.filter(|_| segment != LASTING_SEGMENT) else { continue };
            let (time, key) = (layout.times(row_key).0.as_millis(), Layout::user_key(row_key));
            let length = key.len() as u32;
            let copy = [&time.to_be_bytes()[..], &length.to_be_bytes(), &key, stored].concat();
            push(self.progress.next_copy, Some(&copy));
            self.progress.next_copy += 1;
        }
        let (first, added) = (self.progress.first_copy, self.progress.next_copy - before);
        let expired = self.expired_position().unwrap_or(first);
        self.progress.first_copy = expired.clamp(first, first + 2 * added + SPARE_DELETIONS);
        (first..self.progress.first_copy).for_each(|number| push(number, None));
    }

    /// Applies the record for the copy with this `number`. Copies are added and deleted in order.
    pub(super) fn restore_copy(&mut self, number: i64, copy: Option<&[u8]>) -> Result<(), Error> {
        let progress = &mut self.progress;
        if copy.is_none() || progress.first_copy == progress.next_copy {
            let first = number.saturating_add(copy.is_none().into());
            progress.first_copy = progress.first_copy.max(first);
        }
        progress.next_copy = progress.next_copy.max(number.saturating_add(1));
        let Some(copy) = copy else { return Ok(()) };
        let (slot, stored) =
            parse_copy(copy).ok_or_else(|| self.not_its_log("a copy of history", copy))?;
        self.write_slot(slot, Some(stored), Entry::Restored)
    }
}
