//! All the stores of one task, and the steps that they take together.
//!
//! A *checkpoint* saves the persistent stores' committed writes to disk. A store's *mark* says how much of
//! its changelog its committed data includes. The *backlog* is the writes that are only in memory.

use std::ops::Add;

use crate::backlog::{Backlog, Load};
use crate::base::Saved;
use crate::checkpoint::Checkpoint;
use crate::mark::Marks;
use crate::spec::StoreSpec;
use crate::store::ByteStore;

/// The stores of one task. They outlive its processors, which a rollback recreates.
#[derive(Default)]
pub struct TaskState {
    /// In the order of the specs that they were made from.
    pub stores: Vec<ByteStore>,
}

impl TaskState {
    /// Empty stores.
    pub fn new(specs: impl IntoIterator<Item = StoreSpec>) -> Self {
        Self { stores: specs.into_iter().map(ByteStore::new).collect() }
    }

    /// The stores that outlive the process.
    pub fn persistent(&self) -> impl Iterator<Item = &ByteStore> {
        self.stores.iter().filter(|store| store.spec().is_persistent())
    }

    fn persistent_mut(&mut self) -> impl Iterator<Item = &mut ByteStore> {
        self.stores.iter_mut().filter(|store| store.spec().is_persistent())
    }

    /// Where the stores stand in their logs.
    pub fn marks(&self) -> Marks {
        marks_of(self.stores.iter())
    }

    /// The marks of the persistent stores alone.
    pub fn persistent_marks(&self) -> Marks {
        marks_of(self.persistent())
    }

    /// The backlog of all stores together.
    #[inline]
    pub fn backlog(&self) -> Backlog {
        self.stores.iter().map(ByteStore::backlog).fold(Backlog::default(), |sum, one| Backlog {
            open: sum.open + one.open,
            sealed: sum.sealed + one.sealed,
            committed: sum.committed + one.committed,
            saving: sum.saving + one.saving,
        })
    }

    /// The backlog's `open` part alone, which is cheap enough to ask for after each record.
    #[inline]
    pub fn open_load(&self) -> Load {
        self.stores.iter().map(ByteStore::open_load).fold(Load::default(), Add::add)
    }

    /// Fits the read caches into what the backlog leaves of `bytes`.
    pub fn fit_in(&mut self, bytes: usize) {
        let room = bytes.saturating_sub(self.backlog().total().bytes);
        while self.cached_bytes() > room {
            let caches = self.stores.iter_mut().map(|it| (it.cache.bytes(), &mut it.cache));
            caches.max_by_key(|it| it.0).into_iter().for_each(|(_, largest)| largest.shrink());
        }
        // Without a margin, every write would drive out what the reads have just brought in.
        let free = (room - self.cached_bytes()).saturating_sub(bytes / 32);
        let each = free / self.persistent().count().max(1);
        self.persistent_mut().for_each(|store| store.cache.allow_more(each));
    }

    fn cached_bytes(&mut self) -> usize {
        self.stores.iter_mut().map(|store| store.cache.bytes()).sum()
    }

    /// Takes up what the storage held when it was opened: one `Saved` per persistent store.
    pub fn load(&mut self, saved: Vec<Saved>) {
        self.persistent_mut().zip(saved).for_each(|(store, saved)| store.load(saved));
    }

    /// Sets the committed writes aside for the disk. Reads and commits go on meanwhile.
    ///
    /// `None` if the previous checkpoint is under way or has failed: this one's marks would then
    /// claim writes that the file may never get.
    pub fn begin_checkpoint(&mut self) -> Option<Checkpoint> {
        if self.stores.iter().any(ByteStore::is_saving) {
            return None;
        }
        Some(Checkpoint(self.persistent_mut().map(ByteStore::begin_checkpoint).collect()))
    }

    /// Ends a checkpoint: each store reads from its `Saved`, which holds the writes that were set aside.
    pub fn finish_checkpoint(&mut self, saved: Vec<Saved>) {
        self.persistent_mut().zip(saved).for_each(|(store, saved)| store.finish_checkpoint(saved));
    }
}

fn marks_of<'a>(stores: impl Iterator<Item = &'a ByteStore>) -> Marks {
    stores
        .filter_map(|store| Some((store.spec().name.to_string(), store.mark()?.clone())))
        .collect()
}
