//! The record cache: the changes to a store that have not been forwarded downstream yet.
//!
//! A store is *watched* when a processor forwards its changes, as for a table. With caching on, all writes to
//! a key between two commits fold into one change. That change is found by `row`: the key's number in the
//! *open layer*, which holds the store's writes since the last commit began. A *savepoint* lets the writes of
//! a skipped record be undone.

use std::hint::black_box;

use millbeck_core::{Headers, Timestamp};

use crate::range::Blob;

/// What a write inherits from the record or the punctuation that made it.
#[derive(Clone, Debug, Default)]
pub struct Stamp {
    /// The timestamp of the write's changelog record.
    pub timestamp: Timestamp,
    /// The headers of the record being processed.
    pub headers: Headers,
    /// The number of the task's input from which that record came, and its offset there.
    pub origin: Option<(usize, i64)>,
}

/// A change to one key.
#[derive(Clone)]
pub struct PendingChange {
    /// The key, as a scan gives it.
    pub key: Blob,
    /// The value before, unless the key was absent.
    pub old: Option<Blob>,
    /// The value now, unless the key is deleted.
    pub new: Option<Blob>,
    /// The timestamp, headers and origin of the key's last write.
    pub stamp: Stamp,
}

/// The bytes that a blob has on the heap. A short one is stored inline, and has none.
fn spilled(blob: Option<&Blob>) -> usize {
    blob.filter(|blob| blob.spilled()).map_or(0, Blob::capacity)
}

impl PendingChange {
    /// The heap bytes of the new value and the headers, which are what a later write replaces.
    #[inline]
    fn latest_size(&self) -> usize {
        // Headers outlive their record here, and are kept as a vector of separate allocations.
        let headers = self.stamp.headers.iter();
        let headers = headers.map(|(name, value)| 96 + name.len() + value.map_or(0, <[u8]>::len));
        spilled(self.new.as_ref()) + headers.sum::<usize>()
    }
}

/// The sequence number of a change's last write, and the change if there is one. Changes are large, and boxed
/// so that growing or sorting thousands does not stall their task.
pub(crate) type Place = (u64, Option<Box<PendingChange>>);

#[derive(Default)]
pub(crate) struct Changes {
    /// With caching on, these are indexed by row of the open layer. Otherwise there is one for each write.
    places: Vec<Place>,
    cached: bool,
    bytes: usize,
    /// Counts the writes, to give each its sequence number.
    writes: u64,
}

/// `Changes` at a savepoint. Cached changes are not copied: `put_back` restores them row by row.
#[derive(Default)]
pub(crate) struct SavedChanges {
    uncached: Vec<Place>,
    length: usize,
    bytes: usize,
}

impl Changes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Prefetches the cached changes to these rows into the CPU's cache.
    #[inline]
    pub fn touch(&self, rows: &[u32]) {
        let places = || rows.iter().filter_map(|&row| self.places.get(row as usize));
        black_box(places().fold(0, |all, place| all ^ place.0));
        black_box(places().filter_map(|place| place.1.as_ref()).fold(0, |all, it| {
            all ^ it.stamp.headers.len() ^ it.new.as_ref().map_or(0, Blob::len)
        }));
    }

    /// Folds a write into the row's cached change, and tells whether it had one.
    #[inline]
    pub fn amend(&mut self, row: u32, new: Option<&[u8]>, stamp: &Stamp) -> bool {
        let place = self.places.get_mut(row as usize).filter(|_| self.cached);
        let Some((sequence, Some(change))) = place else { return false };
        self.writes += 1;
        self.bytes -= change.latest_size();
        match (&mut change.new, new) {
            (Some(held), Some(new)) if held.len() == new.len() => held.copy_from_slice(new),
            (held, new) => *held = new.map(Blob::from_slice),
        }
        (change.stamp, *sequence) = (stamp.clone(), self.writes);
        self.bytes += change.latest_size();
        true
    }

    /// Adds a change. With a `cached_row`, later writes to that row can amend the change.
    pub fn push(
        &mut self,
        cached_row: Option<u32>,
        key: &[u8],
        old: Option<Blob>,
        new: Option<&[u8]>,
        stamp: &Stamp,
    ) {
        (self.writes, self.cached) = (self.writes + 1, cached_row.is_some());
        let (key, new, stamp) = (Blob::from_slice(key), new.map(Blob::from_slice), stamp.clone());
        let change = Box::new(PendingChange { key, old, new, stamp });
        let first = spilled(Some(&change.key)) + spilled(change.old.as_ref());
        self.bytes += size_of::<(Place, PendingChange)>() + first + change.latest_size();
        let place = cached_row.map_or(self.places.len(), |row| row as usize);
        self.places.resize_with(self.places.len().max(place + 1), Place::default);
        self.places[place] = (self.writes, Some(change));
    }

    /// Whether the row has a cached change, and nothing downstream has its key yet.
    pub fn adds_row(&self, row: u32) -> bool {
        let change = self.places.get(row as usize).and_then(|place| place.1.as_ref());
        self.cached && change.is_some_and(|it| it.old.is_none())
    }

    /// Gives the row's cached change another key of the same length.
    pub fn rekey(&mut self, row: u32, key: &[u8]) {
        if let Some((_, Some(change))) = self.places.get_mut(row as usize) {
            change.key.copy_from_slice(key);
        }
    }

    /// The cached change to a row, to [`put_back`](Self::put_back) after a write is undone.
    pub fn of_row(&self, row: u32) -> Place {
        self.places.get(row as usize).filter(|_| self.cached).cloned().unwrap_or_default()
    }

    pub fn put_back(&mut self, row: u32, place: Place) {
        if let Some(own) = self.places.get_mut(row as usize).filter(|_| self.cached) {
            *own = place;
        }
    }

    /// Takes a savepoint. Uncached changes may be forwarded before an undo, so they are copied. There are
    /// rarely any.
    pub fn save(&self) -> SavedChanges {
        let uncached = if self.cached { Vec::new() } else { self.places.clone() };
        SavedChanges { uncached, length: self.places.len(), bytes: self.bytes }
    }

    pub fn go_back_to(&mut self, SavedChanges { uncached, length, bytes }: SavedChanges) {
        if self.cached {
            self.places.truncate(length)
        } else {
            self.places = uncached
        }
        self.bytes = bytes;
    }

    /// Takes all the changes, in the order of their last writes.
    pub fn take(&mut self) -> Released {
        let Self { mut places, cached, .. } = std::mem::take(self);
        places.sort_unstable_by_key(|place| place.0);
        Released { places: places.into_iter(), cached }
    }
}

/// Changes on their way downstream. As in Java, the cache leaves out a key that was both added and deleted
/// since the last commit.
#[derive(Default)]
pub struct Released {
    places: std::vec::IntoIter<Place>,
    cached: bool,
}

impl Released {
    /// Whether it is known that none are left.
    pub fn is_empty(&self) -> bool {
        self.places.len() == 0
    }
}

impl Iterator for Released {
    type Item = PendingChange;

    #[inline]
    fn next(&mut self) -> Option<PendingChange> {
        let mut changes = self.places.by_ref().filter_map(|place| place.1);
        changes.find(|it| !self.cached || it.old.is_some() || it.new.is_some()).map(|it| *it)
    }
}
