//! A hash table whose entries can be prefetched.
//!
//! A large store misses the CPU's cache on nearly every lookup. Here a hash alone gives the address of its
//! entry, so the misses of many lookups can overlap, and each lookup has just one. `hashbrown` has two, and does
//! not tell where a new entry will go. Collisions go to the next free slot.

use std::hint::black_box;

/// Up to this many entries, the table stays half empty, which shortens searches and costs little memory.
const SMALL: usize = 8192;

/// A value under a hash, which is 0 in a free slot.
#[derive(Clone, Copy, Default)]
struct Slot<T> {
    hash: u32,
    value: T,
}

/// Values by hashes other than 0. Several can have the same hash, so a search also has a test for the value.
#[derive(Default)]
pub(super) struct Table<T> {
    /// At least one is free, unless there are none.
    slots: Vec<Slot<T>>,
    length: usize,
    capacity: usize,
}

impl<T: Copy + Default> Table<T> {
    pub fn with_capacity(capacity: usize) -> Self {
        let spare = if capacity <= SMALL { capacity } else { capacity / 2 };
        Self { slots: vec![Slot::default(); capacity + spare], length: 0, capacity }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Where the search for a hash begins. Higher hashes come later, so growing writes the new table in order.
    #[inline]
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> u32::BITS) as usize
    }

    #[inline]
    fn after(&self, place: usize) -> usize {
        if place + 1 == self.slots.len() { 0 } else { place + 1 }
    }

    /// The place of the entry, or else that of the free slot at which the search has ended.
    #[inline]
    fn search(&self, hash: u32, is_it: impl Fn(T) -> bool) -> Result<usize, usize> {
        let mut place = self.home(hash);
        loop {
            match self.slots.get(place) {
                Some(slot) if slot.hash == hash && is_it(slot.value) => return Ok(place),
                Some(slot) if slot.hash != 0 => place = self.after(place),
                _ => return Err(place),
            }
        }
    }

    #[inline]
    pub fn find(&self, hash: u32, is_it: impl Fn(T) -> bool) -> Option<T> {
        self.search(hash, is_it).ok().map(|place| self.slots[place].value)
    }

    /// The entry, which is added with the value `new` if it is missing.
    #[inline]
    pub fn find_or_add(&mut self, hash: u32, is_it: impl Fn(T) -> bool, new: T) -> &mut T {
        if self.length == self.capacity {
            self.resize((2 * self.capacity).max(4));
        }
        let place = self.search(hash, is_it).unwrap_or_else(|free| {
            (self.slots[free], self.length) = (Slot { hash, value: new }, self.length + 1);
            free
        });
        &mut self.slots[place].value
    }

    pub fn remove(&mut self, hash: u32, is_it: impl Fn(T) -> bool) {
        let Ok(mut hole) = self.search(hash, is_it) else { return };
        // A search ends at a free slot, so each entry that was put beyond this one has to move up.
        let mut place = self.after(hole);
        while self.slots[place].hash != 0 {
            let distance = |from: usize| (place + self.slots.len() - from) % self.slots.len();
            if distance(self.home(self.slots[place].hash)) >= distance(hole) {
                (self.slots[hole], hole) = (self.slots[place], place);
            }
            place = self.after(place);
        }
        (self.slots[hole], self.length) = (Slot::default(), self.length - 1);
    }

    /// Makes room for exactly `capacity` entries, which must be at least as many as it has.
    #[cold]
    pub fn resize(&mut self, capacity: usize) {
        let old = std::mem::replace(self, Self::with_capacity(capacity));
        for slot in old.slots.into_iter().filter(|slot| slot.hash != 0) {
            let (Ok(free) | Err(free)) = self.search(slot.hash, |_| false);
            self.slots[free] = slot;
        }
        self.length = old.length;
    }

    pub fn clear(&mut self) {
        self.slots.fill(Slot::default());
        self.length = 0;
    }

    /// Prefetches the slots at which the searches for these hashes begin.
    #[inline]
    pub fn touch(&self, hashes: &[u32]) {
        let slots = hashes.iter().filter_map(|&hash| self.slots.get(self.home(hash)));
        black_box(slots.fold(0, |all, slot| all ^ slot.hash));
    }
}

#[test]
fn a_table_agrees_with_a_set_when_hashes_collide_at_both_its_ends() {
    use rand::{Rng, SeedableRng};

    for seed in 0..40 {
        let mut random = rand::rngs::StdRng::seed_from_u64(seed);
        let hashes = [1, 2, u32::MAX, u32::MAX - 1, random.random::<u32>() | 1, 7 << 29];
        let hash = |value: usize| hashes[value % hashes.len()];
        let (mut table, mut model) = (Table::default(), std::collections::BTreeSet::new());
        for _ in 0..300 {
            let value = random.random_range(0..seed as usize + 2);
            match random.random_range(0..20) {
                0 => table.resize(table.len()),
                1..9 => {
                    table.remove(hash(value), |it| it == value);
                    model.remove(&value);
                }
                _ => {
                    assert_eq!(*table.find_or_add(hash(value), |it| it == value, value), value);
                    model.insert(value);
                }
            }
            let found = (0..50).filter_map(|value| table.find(hash(value), |it| it == value));
            assert!(found.eq(model.iter().copied()) && table.len() == model.len(), "seed {seed}");
        }
    }
}
