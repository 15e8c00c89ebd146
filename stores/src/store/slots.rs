//! Reads and writes of window and session stores.
//!
//! A *slot* is a row's place: the user's key, a time (a window's start or a session's end) and a *tie* (a
//! duplicate's sequence number or the session's start). It expires when its time falls out of the retention.
//! A write goes to the *open commit batch*: the writes since the last commit began.
//!
//! The retention counts back from the *store's time*, which follows the latest slot written. An *unwatched*
//! write is logged, but is not forwarded downstream.

use std::time::Duration;

use millbeck_core::{Error, Timestamp};

use super::{ByteStore, Entry, View};
use crate::changes::Stamp;
use crate::layout::{Now, Shape, Slot};
use crate::selection::Selection;

/// Java's sequence numbers wrap here.
const SEQUENCE_MASK: u32 = i32::MAX as u32;

impl ByteStore {
    /// Passes the slot's value, if it has one that is retained, to `read`. One point lookup.
    #[inline]
    pub fn get_slot<T>(
        &self,
        view: View,
        slot: Slot<'_>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Error> {
        if !self.retained(view).contains(&slot.time) {
            return Ok(None);
        }
        self.read(view, &self.spec.layout.local_key(slot), read)
    }

    /// Sets a slot's value in the open commit batch, or with `None` deletes it.
    ///
    /// As in Java, a slot that has expired is logged like any other, and is never read. Nor is it forwarded
    /// downstream, except for a session that expired by just 1 ms: with the least retention, an aggregate
    /// still counts that session as open.
    #[inline]
    pub fn put_slot(
        &mut self,
        slot: Slot<'_>,
        value: Option<&[u8]>,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let mut entry = Entry::Open(stamp);
        if slot.time < *self.retained(View::Latest).start() {
            value.inspect(|_| self.note_expired_write(slot.time));
            let is_session = matches!(self.spec.layout.shape, Shape::Session { .. });
            if !is_session
                || slot.time + Duration::from_millis(1) < *self.retained(View::Latest).start()
            {
                entry = entry.unwatched();
            }
        }
        self.write_slot(slot, value, entry)
    }

    /// Adds a value to a window, after those that it has.
    pub fn put_duplicate(
        &mut self,
        key: &[u8],
        start: Timestamp,
        value: Option<&[u8]>,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let sequence = (self.progress.sequence.unwrap_or(0) + 1) & SEQUENCE_MASK;
        self.progress.sequence = Some(sequence);
        let slot = Slot { key, time: start, tie: sequence.into() };
        if value.is_none() {
            // Java logs this, though it deletes nothing.
            return self.write_slot(slot, None, Entry::Unwatched(stamp));
        }
        self.put_slot(slot, value, stamp)
    }

    /// Deletes each of a window's values.
    pub fn delete_duplicates(
        &mut self,
        key: &[u8],
        start: Timestamp,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let rows = self.scan(View::Latest, Selection::of_key(key, start..=start), Now::default());
        let ties = rows.map(|row| Ok(self.spec.layout.times(&row?.0).1));
        let ties: Vec<i64> = ties.collect::<Result<_, Error>>()?;
        ties.into_iter()
            .try_for_each(|tie| self.put_slot(Slot { key, time: start, tie }, None, stamp))
    }

    /// Counts a write that was dropped as expired. Warns at each power of two, so as not to flood the log.
    #[cold]
    pub(super) fn note_expired_write(&mut self, time: Timestamp) {
        self.expired_writes.0 += 1;
        if self.expired_writes.0.is_power_of_two() {
            tracing::warn!(
                store = &*self.spec.name,
                so_far = self.expired_writes.0,
                "dropped a write for the time {time}: the store's time is {}, and it retains from {}",
                self.progress.time,
                self.retained(View::Latest).start()
            );
        }
    }

    /// Counts a write that the store's owner has dropped as expired.
    pub fn count_expired_write(&mut self) {
        self.expired_writes.0 += 1;
    }

    /// The number of writes dropped as expired since the last call.
    pub fn take_expired_writes(&mut self) -> u64 {
        let (all, taken) = &mut self.expired_writes;
        *all - std::mem::replace(taken, *all)
    }

    /// Writes a slot, expired or not, and updates the store's time and the length of its longest session.
    #[inline]
    pub(super) fn write_slot(
        &mut self,
        slot: Slot<'_>,
        value: Option<&[u8]>,
        entry: Entry<'_>,
    ) -> Result<(), Error> {
        self.note_slot_time(slot.time, entry);
        if let Shape::Session { .. } = self.spec.layout.shape {
            let length = slot.time.as_millis().saturating_sub(slot.tie);
            self.progress.longest_session = self.progress.longest_session.max(length);
        }
        self.write(&self.spec.layout.local_key(slot), value, entry)
    }

    /// Notes a restored duplicate's sequence number, so that new duplicates do not reuse it. Java counts from
    /// 1 again at each start, so the highest number need not be the last; one that is far lower has wrapped.
    pub(super) fn note_sequence(&mut self, sequence: u32) {
        let ahead =
            |latest: u32| sequence.wrapping_sub(latest) & SEQUENCE_MASK <= SEQUENCE_MASK / 2;
        if self.progress.sequence.is_none_or(ahead) {
            self.progress.sequence = Some(sequence & SEQUENCE_MASK);
        }
    }
}
