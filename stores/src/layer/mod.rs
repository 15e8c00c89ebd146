//! A *layer*: the writes to a store that are at one stage on their way to disk, such as uncommitted or
//! committed. A store reads its layers from the newest to the oldest.
//!
//! A layer is a hash map with one *row* for each key, numbered in the order of first writes. Scans build more
//! indexes on demand: the rows in key order (`order`), the *groups* of rows that are one user key's
//! windows, sessions or versions (`groups`), and the *segments*, or spans of time, that have rows.

mod groups;
mod order;
mod rows;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hasher};
use std::sync::{LazyLock, OnceLock};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use smallvec::SmallVec;

use self::groups::{Group, Groups};
use self::order::Order;
use self::rows::Rows;
use crate::layout::Layout;
use crate::range::{KeyRange, compare};
use crate::row::split_segment;

/// What a row costs in the hash table and in the order.
const INDEX_BYTES: usize = 20;

/// All layers hash alike, so that a read hashes its key once.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// A key with its hash.
#[derive(Clone, Copy)]
pub(crate) struct Hashed<'a>(&'a [u8], u32);

impl<'a> Hashed<'a> {
    #[inline]
    pub fn new(key: &'a [u8]) -> Self {
        let mut hasher = HASHER.build_hasher();
        hasher.write(key);
        Self(key, hasher.finish() as u32)
    }

    #[inline]
    pub fn key(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn hash(self) -> u32 {
        self.1
    }
}

/// Spreads a 32-bit hash over 64 bits, since the table takes a bucket from the low bits and a tag from the
/// high ones.
#[inline]
fn widened(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A key and its value. `None` is a tombstone, which hides the key in the layers below.
pub(crate) type Write<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Default)]
pub(crate) struct Layer {
    rows: Rows,
    /// Each row's number and hash. Without the hash, growing would read every key, and stall its task.
    table: HashTable<(u32, u32)>,
    /// Built by the first scan, so that a store that is never scanned pays only for hashing.
    order: OnceLock<Order>,
    /// Built by the first scan of one user key's group.
    groups: OnceLock<Groups>,
    /// The numbers of the segments that have had a row. Built by the first scan of a long span of time.
    segments: OnceLock<BTreeSet<u64>>,
}

/// A layer's rows of one user key, in order.
pub(crate) enum Slots<'a> {
    Few(SmallVec<[u32; 4]>),
    /// Sorted runs that have no key in common.
    Many([&'a [u32]; 2]),
}

fn segment_of(key: &[u8]) -> u64 {
    split_segment(key, size_of::<u64>()).0
}

/// Whether two keys are equal. Keys are short, and calling `memcmp` costs more than comparing them.
#[inline]
fn same(a: &[u8], b: &[u8]) -> bool {
    let (words, others) = (a.as_chunks::<8>().0, b.as_chunks::<8>().0);
    match (a.last_chunk::<8>(), b.last_chunk::<8>()) {
        (Some(end), Some(other)) if a.len() == b.len() && a.len() <= 64 => {
            end == other && words.iter().zip(others).all(|(word, other)| word == other)
        }
        _ => a == b,
    }
}

impl Layer {
    /// The number of the key's row.
    #[inline]
    pub fn find(&self, Hashed(key, hash): Hashed<'_>) -> Option<u32> {
        self.table
            .find(widened(hash), |&(id, it)| it == hash && same(self.rows.key(id), key))
            .map(|it| it.0)
    }

    /// Whether there is a row `id`, and it has this key.
    #[inline]
    pub fn has_at(&self, id: u32, key: &[u8]) -> bool {
        (id as usize) < self.len() && same(self.rows.key(id), key)
    }

    #[inline]
    pub fn value(&self, id: u32) -> Option<&[u8]> {
        self.rows.value(id)
    }

    /// The number of a row whose key has this hash. Keys are not compared, so it serves only to prefetch.
    #[inline]
    pub fn guess(&self, hash: u32) -> Option<u32> {
        self.table.find(widened(hash), |it| it.1 == hash).map(|it| it.0)
    }

    /// Prefetches rows into the CPU's cache.
    #[inline]
    pub fn touch(&self, ids: &[u32]) {
        self.rows.touch(ids);
    }

    /// Prefetches the latest two rows of each group with one of these hashes. Tells whether there were any.
    #[inline]
    pub fn touch_groups(&self, hashes: &[u32]) -> bool {
        let Some(groups) = self.groups.get() else { return false };
        let mut ids: SmallVec<[u32; 32]> =
            hashes.iter().flat_map(|&it| groups.latest(it)).collect();
        for index in 0..ids.len() {
            let before = groups.before(ids[index]);
            ids.extend(before);
        }
        self.touch(&ids);
        !ids.is_empty()
    }

    /// `Some(None)` if the key is deleted here, `None` if this layer says nothing of it.
    #[inline]
    pub fn get(&self, key: Hashed<'_>) -> Option<Option<&[u8]>> {
        self.find(key).map(|id| self.rows.value(id))
    }

    /// Records a write, and gives the number of its row. A new key gets the next number.
    #[inline]
    pub fn put(&mut self, Hashed(key, hash): Hashed<'_>, value: Option<&[u8]>) -> u32 {
        let rows = &mut self.rows;
        let fits = |&(id, it): &(u32, u32)| it == hash && same(rows.key(id), key);
        match self.table.entry(widened(hash), fits, |&(_, it)| widened(it)) {
            Entry::Occupied(found) => {
                rows.replace(found.get().0, key, value);
                found.get().0
            }
            Entry::Vacant(vacant) => {
                let id = vacant.insert((rows.push(key, value), hash)).get().0;
                if let Some(order) = self.order.get_mut() {
                    order.insert(rows, id);
                }
                if let Some(groups) = self.groups.get_mut() {
                    groups.push(rows, id);
                }
                if let Some(segments) = self.segments.get_mut() {
                    segments.insert(segment_of(key));
                }
                id
            }
        }
    }

    /// As `put`, for a key whose row has been found.
    #[inline]
    pub fn replace(&mut self, id: u32, key: &[u8], value: Option<&[u8]>) {
        self.rows.replace(id, key, value);
    }

    /// Moves row `id` from the key `old` to `new`. That must be as long, be in the same group, and have no row.
    pub fn rekey(&mut self, id: u32, old: Hashed<'_>, new: Hashed<'_>) {
        self.unlist(id, old.hash());
        self.table.insert_unique(widened(new.hash()), (id, new.hash()), |&(_, it)| widened(it));
        let in_group = self.groups.get_mut().and_then(|groups| groups.order_of(&self.rows, id));
        let mut orders = [self.order.get_mut(), in_group];
        orders.iter_mut().flatten().for_each(|order| order.remove(&self.rows, id));
        self.rows.rekey(id, new.key());
        orders.iter_mut().flatten().for_each(|order| order.insert(&self.rows, id));
        if let Some(segments) = self.segments.get_mut() {
            segments.insert(segment_of(new.key()));
        }
    }

    /// Takes a row out of the hash table.
    fn unlist(&mut self, id: u32, hash: u32) {
        if let Ok(entry) = self.table.find_entry(widened(hash), |it| it.0 == id) {
            entry.remove();
        }
    }

    /// Removes the row that was added last.
    pub fn pop(&mut self) {
        let Some(id) = (self.len() as u32).checked_sub(1) else { return };
        self.unlist(id, Hashed::new(self.rows.key(id)).hash());
        self.order.get_mut().into_iter().for_each(|order| order.remove(&self.rows, id));
        self.groups.get_mut().into_iter().for_each(|groups| groups.pop(&self.rows, id));
        self.rows.pop();
    }

    /// An empty layer with room for as many keys: growing a large one would stall its task.
    pub fn successor(&self) -> Self {
        let (rows, table) = (Rows::for_as_many(&self.rows), HashTable::with_capacity(self.len()));
        Self { rows, table, ..Self::default() }
    }

    /// Frees the spare capacity if most of it is unused, since `bytes` does not count it.
    pub fn trim(&mut self) {
        if self.table.capacity() > 4 * self.len() {
            self.table.shrink_to_fit(|&(_, hash)| widened(hash));
            self.rows.trim();
        }
    }

    /// Empties the layer, and keeps room for about as many keys as it had.
    pub fn clear(&mut self) {
        if self.table.capacity() > 4 * self.len() {
            self.table = HashTable::with_capacity(self.len());
        }
        self.table.clear();
        self.rows = Rows::for_as_many(&self.rows);
        (self.order, self.groups, self.segments) = Default::default();
    }

    #[inline]
    pub fn row(&self, id: u32) -> Write<'_> {
        (self.rows.key(id), self.rows.value(id))
    }

    /// In the order in which keys were first written.
    pub fn iter(&self) -> impl Iterator<Item = Write<'_>> {
        (0..self.len() as u32).map(|id| self.row(id))
    }

    /// The rows' numbers, in key order.
    pub fn sorted(&self) -> Vec<u32> {
        order::sorted(&self.rows, 0..self.len() as u32, 0)
    }

    /// The rows with these numbers. They lie far apart in memory, so they are prefetched in chunks.
    pub fn rows<'a>(&'a self, ids: &'a [u32]) -> impl Iterator<Item = Write<'a>> {
        ids.chunks(32).inspect(|ids| self.touch(ids)).flatten().map(|&id| self.row(id))
    }

    /// The rows in `range`, as sorted runs that have no key in common.
    pub fn runs(&self, range: &KeyRange) -> [&[u32]; 2] {
        let sort = || Order::new(&self.rows, 0..self.len() as u32, 0);
        self.order.get_or_init(sort).runs(&self.rows, range)
    }

    /// The rows in `range`, whose keys lack the segment's number and all begin with the escaped user's `key`.
    #[inline]
    pub fn slots(&self, key: Hashed<'_>, range: &KeyRange, layout: &Layout) -> Option<Slots<'_>> {
        let groups = self.groups.get_or_init(|| Groups::new(&self.rows, *layout));
        Some(match groups.get(&self.rows, key.hash())? {
            Group::Long(order) => Slots::Many(order.runs(&self.rows, range)),
            Group::Short(ids) => {
                let row_key = |id: u32| &self.rows.key(id)[layout.prefix_length()..];
                let mut few = SmallVec::new();
                ids.filter(|&id| range.contains(row_key(id))).for_each(|id| few.push(id));
                few.sort_unstable_by(|&a, &b| compare(row_key(a), row_key(b)));
                Slots::Few(few)
            }
        })
    }

    /// The first segment from this one on that may have a row. The keys must begin with segments' numbers.
    pub fn next_segment(&self, from: u64) -> Option<u64> {
        let find = || {
            let mut segments = BTreeSet::new();
            segments.extend(self.iter().map(|(key, _)| segment_of(key)));
            segments
        };
        self.segments.get_or_init(find).range(from..).next().copied()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of its keys and values.
    pub fn content_bytes(&self) -> usize {
        self.rows.content_bytes()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.len() * INDEX_BYTES + self.groups.get().map_or(0, Groups::bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_layer_agrees_with_a_map_through_merges_and_packing() {
        let (mut random, mut layer) = (StdRng::seed_from_u64(1), Layer::default());
        let mut model = BTreeMap::new();
        for step in 0..40_000_u32 {
            let key = random.random_range(0..5000).to_string().into_bytes();
            let length = random.random_range(0..200);
            let value = random.random_bool(0.8).then(|| vec![step as u8; length]);
            layer.put(Hashed::new(&key), value.as_deref());
            model.insert(key, value);
            if step % 997 == 0 {
                let expected = model.iter().map(|(key, value)| (&key[..], value.as_deref()));
                let order = layer.sorted();
                assert!(layer.rows(&order).eq(expected.clone()));
                let runs = layer.runs(&KeyRange::prefix(b"1"));
                assert!(runs.iter().all(|run| run.is_sorted_by_key(|&id| layer.row(id).0)));
                let mut found: Vec<_> = runs.concat().iter().map(|&id| layer.row(id)).collect();
                found.sort();
                assert!(found.into_iter().eq(expected.filter(|(key, _)| key.starts_with(b"1"))));
            }
        }
    }

    #[test]
    fn long_keys_that_differ_anywhere_are_told_apart_and_sorted() {
        let (mut layer, mut model) = (Layer::default(), BTreeMap::new());
        for (length, place) in
            (1..80).flat_map(|length| (0..length).map(move |place| (length, place)))
        {
            let (zeros, mut key) = (vec![0; length], vec![0; length]);
            key[place] = 1;
            assert!(!same(&key, &zeros) && same(&key, &key.clone()) && !same(&zeros, &zeros[1..]));
            for key in [key, zeros] {
                let key = [b"common", &key[..]].concat();
                layer.put(Hashed::new(&key), None);
                model.insert(key, ());
            }
        }
        assert!(layer.rows(&layer.sorted()).map(|(key, _)| key).eq(model.keys()));
    }

    #[test]
    fn a_value_that_keeps_growing_costs_about_its_last_size() {
        let mut layer = Layer::default();
        for length in (0..100_000).step_by(50) {
            layer.put(Hashed::new(b"list"), Some(&vec![0; length]));
            assert!(layer.bytes() < 3 * length + (64 << 10), "{} at {length}", layer.bytes());
        }
    }
}
