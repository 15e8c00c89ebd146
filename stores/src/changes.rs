//! The changes to a watched store that have not been handed downstream yet: the record cache.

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
pub struct PendingChange {
    /// The key, as a scan gives it.
    pub key: Blob,
    /// The value before, unless the key was absent.
    pub old: Option<Blob>,
    /// The value now, unless the key is deleted.
    pub new: Option<Blob>,
    /// That of the last write.
    pub stamp: Stamp,
    /// The last write's place among the store's writes.
    sequence: u64,
}

fn spilled(blob: Option<&Blob>) -> usize {
    blob.filter(|blob| blob.spilled()).map_or(0, Blob::capacity)
}

impl PendingChange {
    /// The memory behind what a later write replaces.
    #[inline]
    fn latest_size(&self) -> usize {
        // Headers outlive their record here, and are kept as a vector of separate allocations.
        let headers = self.stamp.headers.iter();
        let headers = headers.map(|(name, value)| 96 + name.len() + value.map_or(0, <[u8]>::len));
        spilled(self.new.as_ref()) + headers.sum::<usize>()
    }
}

#[derive(Default)]
pub(crate) struct Changes {
    pending: Vec<PendingChange>,
    /// With the cache on, where `pending` has the change to each row of the open layer.
    by_row: Vec<Option<u32>>,
    bytes: usize,
    writes: u64,
}

impl Changes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Folds a write into the row's cached change, and tells whether it had one.
    #[inline]
    pub fn amend(&mut self, row: u32, new: Option<&[u8]>, stamp: &Stamp) -> bool {
        let Some(&Some(index)) = self.by_row.get(row as usize) else { return false };
        let change = &mut self.pending[index as usize];
        self.writes += 1;
        self.bytes -= change.latest_size();
        match (&mut change.new, new) {
            (Some(held), Some(new)) if held.len() == new.len() => held.copy_from_slice(new),
            (held, new) => *held = new.map(Blob::from_slice),
        }
        (change.stamp, change.sequence) = (stamp.clone(), self.writes);
        self.bytes += change.latest_size();
        true
    }

    /// With a `cached_row`, later writes to that row can amend this change.
    pub fn push(
        &mut self,
        cached_row: Option<u32>,
        key: &[u8],
        old: Option<Blob>,
        new: Option<&[u8]>,
        stamp: &Stamp,
    ) {
        if let Some(row) = cached_row.map(|row| row as usize) {
            self.by_row.resize(self.by_row.len().max(row + 1), None);
            self.by_row[row] = Some(self.pending.len() as u32);
        }
        self.writes += 1;
        let (key, new, stamp) = (Blob::from_slice(key), new.map(Blob::from_slice), stamp.clone());
        let change = PendingChange { key, old, new, stamp, sequence: self.writes };
        let first = spilled(Some(&change.key)) + spilled(change.old.as_ref());
        self.bytes += size_of::<PendingChange>() + first + change.latest_size();
        self.pending.push(change);
    }

    /// In the order of their last writes. As in Java, the cache leaves out a key that came and went.
    pub fn take(&mut self) -> Vec<PendingChange> {
        let Self { mut pending, by_row, .. } = std::mem::take(self);
        if !by_row.is_empty() {
            pending.retain(|change| change.old.is_some() || change.new.is_some());
            pending.sort_by_cached_key(|change| change.sequence);
        }
        pending
    }
}
