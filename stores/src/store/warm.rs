//! Prefetching, or *warming*: brings the rows that the next records will probably ask for into the CPU's
//! cache.
//!
//! A lookup follows a chain of reads, from a hash table's slot to a row's bytes, and each read can miss that
//! cache. Taking each step for several keys at once lets the misses overlap. The choice of rows is only a
//! guess, and no result depends on it.
//!
//! A *layer* is a hash map of a store's rows in memory. A *group* is a layer's rows of one user key, such as
//! its sessions.

use millbeck_core::{RawRecord, Timestamp};

use super::{ByteStore, View};
use crate::layer::{Few, Hashed};
use crate::layout::{LocalKey, Shape, Slot, escape};

/// How many calls to skip after one that found nothing, since the store may not be keyed as the records are.
const CALLS_TO_SKIP: u8 = 16;

/// The hash under which a layer finds the group of this user key.
#[inline]
fn group_hash(key: &[u8]) -> u32 {
    let mut escaped = LocalKey::new();
    escape(key, &mut escaped);
    Hashed::new(&escaped).hash()
}

impl ByteStore {
    /// Readies the store for `records`, as if each were to be looked up by its key and its time.
    pub fn warm<'a>(&mut self, records: impl Iterator<Item = RawRecord<'a>>) {
        if self.warm_calls_to_skip > 0 {
            self.warm_calls_to_skip -= 1;
            return;
        }
        let found = match self.spec.layout.shape {
            Shape::Window { duplicates: true, .. } | Shape::Session { .. } => {
                self.warm_groups(&records.filter_map(|it| it.key).map(group_hash).collect())
            }
            _ => self.warm_rows(records.filter_map(|it| self.likely_hash(&it)).collect()),
        };
        if !found {
            self.warm_calls_to_skip = CALLS_TO_SKIP;
        }
    }

    /// Readies the store for restoring these `records` of its log.
    pub fn warm_for_restore<'a>(&self, records: impl Iterator<Item = RawRecord<'a>>) {
        let layout = &self.spec.layout;
        let hash = |key| match layout.shape {
            Shape::KeyValue if !layout.indexed => Some(Hashed::new(key).hash()),
            Shape::KeyValue | Shape::Versioned { .. } => None,
            _ => Some(Hashed::new(&layout.local_key(layout.logged_slot(key)?)).hash()),
        };
        self.committed.touch(&mut records.filter_map(|it| hash(it.key?)).collect());
    }

    /// Prefetches the groups with these hashes, and tells whether any was found.
    fn warm_groups(&self, hashes: &Few) -> bool {
        let layers = self.layers(View::Latest).chain(self.cache.saved_layers());
        layers.filter(|layer| layer.touch_groups(hashes)).count() > 0
    }

    /// Prefetches the rows with these hashes, and tells whether any was found.
    fn warm_rows(&mut self, mut hashes: Few) -> bool {
        let asked = hashes.len();
        for layer in self.layers(View::Latest).chain(self.cache.saved_layers()) {
            let rows = layer.touch(&mut hashes);
            // The layer that is being written has a timestamp and a pending change for each row. They are read
            // only to bring them into the cache, and `black_box` keeps the compiler from leaving that out.
            if std::ptr::eq(layer, &self.open.layer) {
                let stamps = rows.iter().filter_map(|&row| self.open.timestamps.get(row as usize));
                std::hint::black_box(stamps.fold(0, |all, it| all ^ it.as_millis()));
                self.changes.iter().for_each(|changes| changes.touch(&rows));
            }
        }
        self.cache.fetched_rows().touch(&mut hashes);
        hashes.len() < asked
    }

    /// The hash of the row that `record` will probably look up. Windows are taken to be tumbling.
    #[inline]
    fn likely_hash(&self, record: &RawRecord<'_>) -> Option<u32> {
        let (layout, key) = (&self.spec.layout, record.key?);
        match layout.shape {
            Shape::KeyValue if !layout.indexed => Some(Hashed::new(key).hash()),
            Shape::Window { size, duplicates: false, .. } => {
                let time = record.timestamp.as_millis();
                let within = time.checked_rem(size.as_millis().try_into().ok()?)?;
                let slot = Slot { key, time: Timestamp::from_millis(time - within), tie: 0 };
                Some(Hashed::new(&layout.local_key(slot)).hash())
            }
            _ => None,
        }
    }
}
