use std::collections::BTreeMap;
use std::sync::OnceLock;

use indexmap::IndexMap;
use indexmap::map::raw_entry_v1::{RawEntryApiV1, RawEntryMut};
use millbeck_core::Timestamp;
use smallvec::SmallVec;

use crate::scan::KeyRange;

/// A key or a value. Short ones need no allocation.
pub type Blob = SmallVec<[u8; 24]>;

/// What a key costs beyond its bytes: its entry, its hash and its place in the table.
const ENTRY_OVERHEAD: usize = size_of::<(Blob, Entry)>() + 24;

/// The latest write to a key.
pub(crate) struct Entry {
    /// `None` is a tombstone, which hides the key in the layers below.
    pub value: Option<Blob>,
    pub timestamp: Timestamp,
    /// Where the record cache holds this key's pending change.
    pub change: Option<u32>,
}

/// The writes of one or more epochs, one entry per key.
#[derive(Default)]
pub(crate) struct Layer {
    entries: IndexMap<Blob, Entry, foldhash::fast::RandomState>,
    /// Built by the first scan, so that a store that is never scanned pays only for hashing.
    order: OnceLock<BTreeMap<Blob, usize>>,
    bytes: usize,
}

impl Layer {
    /// `Some(None)` if the key is deleted here, `None` if this layer says nothing of it.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        self.entries.get(key).map(|entry| entry.value.as_deref())
    }

    /// Records a write, and gives its entry with that entry's index.
    #[inline]
    pub fn put(
        &mut self,
        key: &[u8],
        value: Option<Blob>,
        timestamp: Timestamp,
    ) -> (usize, &mut Entry) {
        let length = |value: &Option<Blob>| value.as_ref().map_or(0, Blob::len);
        self.bytes += length(&value);
        match self.entries.raw_entry_mut_v1().from_key(key) {
            RawEntryMut::Occupied(found) => {
                let (index, entry) = (found.index(), found.into_mut());
                self.bytes -= length(&entry.value);
                (entry.value, entry.timestamp) = (value, timestamp);
                (index, entry)
            }
            RawEntryMut::Vacant(vacant) => {
                let index = vacant.index();
                self.bytes += key.len() + ENTRY_OVERHEAD;
                if let Some(order) = self.order.get_mut() {
                    order.insert(Blob::from_slice(key), index);
                }
                let entry = Entry { value, timestamp, change: None };
                (index, vacant.insert(Blob::from_slice(key), entry).1)
            }
        }
    }

    pub fn pending_change(&self, key: &[u8]) -> Option<u32> {
        self.entries.get(key)?.change
    }

    pub fn entry_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.entries[index]
    }

    /// Empties the layer, and keeps room for about as many keys as it had.
    pub fn drain(&mut self, mut take: impl FnMut(Blob, Entry)) {
        let keys = self.entries.len();
        self.entries.drain(..).for_each(|(key, entry)| take(key, entry));
        if self.entries.capacity() > 4 * keys {
            self.entries.shrink_to(keys);
        }
        (self.order, self.bytes) = (OnceLock::new(), 0);
    }

    /// In the order in which keys were first written.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &Entry)> {
        self.entries.iter().map(|(key, entry)| (key.as_slice(), entry))
    }

    /// In key order, tombstones included. The range must not be inverted.
    pub fn range<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = (&'a Blob, &'a Option<Blob>)> + use<'a> {
        let order = self.order.get_or_init(|| self.entries.keys().cloned().zip(0..).collect());
        order
            .range::<[u8], _>(range.bounds())
            .map(|(key, &index)| (key, &self.entries[index].value))
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
