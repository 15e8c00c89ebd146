//! Moves a session to other bounds, as each record that extends it does.
//!
//! That is a deletion and a put. But a session that was written since the last commit began is only a row of the
//! *open layer*, which holds the writes since then. Such a row is given its new key in place, so that neither scans
//! nor the changelog get a tombstone for each record.
//!
//! A *slot* is a session's place: its key, its end (`time`) and its start (`tie`). A *local key* is a slot as the
//! layers have it. A *watcher* is a processor that forwards the store's changes downstream.

use millbeck_core::Error;

use super::index::index_key;
use super::{ByteStore, View};
use crate::changes::Stamp;
use crate::layer::Hashed;
use crate::layout::Slot;

impl ByteStore {
    /// Deletes the slot `from`, and then sets `to`, which must have the same user's key.
    pub fn move_slot(
        &mut self,
        from: Slot<'_>,
        to: Slot<'_>,
        value: Option<&[u8]>,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let tells_of_each_write = self.changes.is_some() && !self.spec.cached;
        // A restore takes the store's time from the changelog, which must therefore have the later slot.
        let is_plain = !tells_of_each_write
            && value.is_some()
            && (*self.retained(View::Latest).start()..=to.time).contains(&from.time);
        if !(is_plain && (from == to || self.rekey_open_row(from, to)?)) {
            self.put_slot(from, None, stamp)?;
        }
        self.put_slot(to, value, stamp)
    }

    /// Gives the row of `from` the key of `to`, if nothing else knows of either slot. Tells whether it did.
    fn rekey_open_row(&mut self, from: Slot<'_>, to: Slot<'_>) -> Result<bool, Error> {
        let layout = self.spec.layout;
        let (old, new) = (layout.local_key(from), layout.local_key(to));
        let (old, new, open) = (Hashed::new(&old), Hashed::new(&new), &self.open.layer);
        let Some(row) = open.find(old).filter(|&row| open.value(row).is_some()) else {
            return Ok(false);
        };
        let is_known_below =
            |key| self.read_below_open(View::Latest, key, |_| ()).map(|it| it.is_some());
        if self.undo.has_savepoint()
            || self.undo.is_tracking()
            || open.find(new).is_some()
            || self.changes.as_ref().is_some_and(|changes| !changes.adds_row(row))
            || is_known_below(old)?
            || is_known_below(new)?
        {
            return Ok(false);
        }
        let prefix_length = layout.prefix_length();
        if layout.indexed {
            let key = |slot: Slot<'_>, local: Hashed<'_>| {
                let row_key = &local.key()[prefix_length..];
                index_key(layout.segment(slot.time), (slot.time, slot.tie), row_key)
            };
            let (old, new) = (key(from, old), key(to, new));
            let (old, new) = (Hashed::new(&old), Hashed::new(&new));
            let Some(row) = open.find(old).filter(|_| open.find(new).is_none()) else {
                return Ok(false);
            };
            self.open.layer.rekey(row, old, new);
            self.gaps.split_at(new.key());
        }
        self.open.layer.rekey(row, old, new);
        self.changes.iter_mut().for_each(|changes| changes.rekey(row, &new.key()[prefix_length..]));
        *self.last_read_row.get_mut() = row;
        Ok(true)
    }
}
