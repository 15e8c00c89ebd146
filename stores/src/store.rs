use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, RawRecord, Timestamp, TopicPartition};

use crate::base::{Base, Snapshot};
use crate::changes::{PendingChange, Stamp};
use crate::file::{Mark, StoreCheckpoint};
use crate::layer::{Blob, Layer};
use crate::scan::{KeyRange, Rows, Scan};
use crate::state::{Backlog, Load};

/// How one task's part of a store is kept.
#[derive(Clone, Debug)]
pub struct StoreSpec {
    /// The store's name.
    pub name: Arc<str>,
    /// On redb, rather than in memory.
    pub persistent: bool,
    /// Where its changes are logged, if they are.
    pub changelog: Option<TopicPartition>,
    /// Whether a watcher sees a key's changes within an epoch as one.
    pub cached: bool,
}

/// Which writes a read sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// All of them: what the task's own processors see.
    Latest,
    /// Those that no abort can take back.
    Committed,
}

/// One task's part of one store, as bytes.
pub struct ByteStore {
    spec: StoreSpec,
    open: Layer,
    sealed: Layer,
    /// Stays empty in an in-memory store, which commits straight to its base.
    committed: Layer,
    saving: Option<Arc<Layer>>,
    base: Base,
    /// Where the committed data stands. `None` until the store is tied to a changelog.
    mark: Option<Mark>,
    /// Changelog records behind `committed`, and behind `saving`: what a crash would replay.
    committed_records: usize,
    saving_records: usize,
    /// The file's table is of no use, and the next checkpoint replaces it.
    wiped: bool,
    /// `Some` while a processor watches the store.
    changes: Option<Vec<PendingChange>>,
    change_bytes: usize,
    writes: u64,
}

impl ByteStore {
    /// An empty store.
    pub fn new(spec: StoreSpec) -> Self {
        Self {
            base: if spec.persistent { Base::Disk(None) } else { Base::Memory(BTreeMap::new()) },
            spec,
            open: Layer::default(),
            sealed: Layer::default(),
            committed: Layer::default(),
            saving: None,
            mark: None,
            committed_records: 0,
            saving_records: 0,
            wiped: false,
            changes: None,
            change_bytes: 0,
            writes: 0,
        }
    }

    /// How the store is kept.
    pub fn spec(&self) -> &StoreSpec {
        &self.spec
    }

    #[inline]
    fn layers(&self, view: View) -> impl Iterator<Item = &Layer> {
        let uncommitted = if view == View::Latest { 0 } else { 2 };
        let layers = [&self.open, &self.sealed, &self.committed].into_iter().skip(uncommitted);
        layers.chain(self.saving.as_deref()).filter(|layer| !layer.is_empty())
    }

    /// Passes the key's value, if it has one, to `read`.
    #[inline]
    pub fn get<T>(
        &self,
        view: View,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Error> {
        match self.layers(view).find_map(|layer| layer.get(key)) {
            Some(value) => Ok(value.map(read)),
            None => self.base.get(key, read).map_err(|cause| self.unreadable(cause)),
        }
    }

    /// The keys in `range` and their values.
    pub fn scan(&self, view: View, range: KeyRange) -> Scan<'_> {
        Scan::new(self, view, range)
    }

    pub(crate) fn rows(&self, view: View, range: &KeyRange) -> anyhow::Result<Vec<Rows<'_>>> {
        let copy = |(key, value): (&Blob, &Option<Blob>)| Ok((key.clone(), value.clone()));
        let layers =
            self.layers(view).map(|layer| Box::new(layer.range(range).map(copy)) as Rows<'_>);
        Ok(layers.chain([self.base.range(range)?]).collect())
    }

    pub(crate) fn unreadable(&self, cause: anyhow::Error) -> Error {
        Error::new(ErrorKind::Storage, format!("cannot read the store {:?}", self.spec.name))
            .caused_by(cause)
            .advise("Check the disk, or delete the task's file to rebuild it from the changelog")
    }

    /// Sets a key's value in the open epoch, or with `None` deletes it.
    #[inline]
    pub fn put(&mut self, key: &[u8], value: Option<&[u8]>, stamp: &Stamp) -> Result<(), Error> {
        if self.changes.is_some() {
            return self.put_watched(key, value, stamp);
        }
        self.open.put(key, value.map(Blob::from_slice), stamp.timestamp);
        Ok(())
    }

    fn put_watched(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let new = value.map(Blob::from_slice);
        self.writes += 1;
        let pending = self.open.pending_change(key);
        let old =
            if pending.is_none() { self.get(View::Latest, key, Blob::from_slice)? } else { None };
        let changes = self.changes.get_or_insert_default();
        let (entry, written) = self.open.put(key, new.clone(), stamp.timestamp);
        let (stamp, sequence) = (stamp.clone(), self.writes);
        if let Some(index) = pending {
            let change = &mut changes[index as usize];
            self.change_bytes -= change.size();
            (change.new, change.stamp, change.sequence) = (new, stamp, sequence);
            self.change_bytes += change.size();
        } else {
            written.change = self.spec.cached.then_some(changes.len() as u32);
            let change =
                PendingChange { key: Blob::from_slice(key), old, new, stamp, entry, sequence };
            self.change_bytes += change.size();
            changes.push(change);
        }
        Ok(())
    }

    /// Starts to keep changes for [`take_changes`](Self::take_changes), until the next rollback.
    /// Tells whether it had not started already.
    pub fn watch(&mut self) -> bool {
        let first = self.changes.is_none();
        self.changes.get_or_insert_default();
        first
    }

    /// Whether there are changes to hand on: cached ones count only when `committing`.
    #[inline]
    pub fn has_changes(&self, committing: bool) -> bool {
        (committing || !self.spec.cached)
            && self.changes.as_ref().is_some_and(|all| !all.is_empty())
    }

    /// The changes since the last call, in the order of their last writes. As in Java, the cache
    /// leaves out a key that came and went.
    pub fn take_changes(&mut self) -> Vec<PendingChange> {
        let mut changes = self.changes.as_mut().map(mem::take).unwrap_or_default();
        self.change_bytes = 0;
        if self.spec.cached {
            changes.retain(|change| {
                self.open.entry_mut(change.entry).change = None;
                change.old.is_some() || change.new.is_some()
            });
            changes.sort_by_cached_key(|change| change.sequence);
        }
        changes
    }

    /// Ends the open epoch, and passes each key that it changed to `log` once. The previous epoch
    /// must have been committed or rolled back, and the changes taken.
    pub fn seal(&mut self, mut log: impl FnMut(RawRecord<'_>)) {
        debug_assert!(self.sealed.is_empty() && !self.has_changes(true));
        mem::swap(&mut self.open, &mut self.sealed);
        if self.spec.changelog.is_some() {
            for (key, entry) in self.sealed.iter() {
                let (value, timestamp) = (entry.value.as_deref(), entry.timestamp);
                let mut record =
                    RawRecord { key: Some(key), value, timestamp, ..RawRecord::default() };
                record.escape_timestamp(true);
                log(record);
            }
        }
    }

    /// Makes the sealed epoch permanent.
    pub fn commit(&mut self) {
        let mut sealed = mem::take(&mut self.sealed);
        sealed.drain(|key, entry| self.apply(&key, entry.value));
        self.sealed = sealed;
    }

    /// Forgets every write that is not committed.
    pub fn roll_back(&mut self) {
        (self.open, self.sealed) = Default::default();
        (self.changes, self.change_bytes) = (None, 0);
    }

    /// Applies a committed write, such as a record read from the changelog.
    pub fn apply(&mut self, key: &[u8], value: Option<Blob>) {
        match (&mut self.base, value) {
            (Base::Disk(_), value) => {
                self.committed.put(key, value, Timestamp::EPOCH);
                self.committed_records += 1;
            }
            (Base::Memory(map), Some(value)) => drop(map.insert(Blob::from_slice(key), value)),
            (Base::Memory(map), None) => drop(map.remove(key)),
        }
    }

    /// Where the committed data stands in the changelog.
    pub fn mark(&self) -> Option<Mark> {
        self.mark
    }

    /// Says where the committed data stands in the changelog.
    pub fn set_mark(&mut self, mark: Mark) {
        self.mark = Some(mark);
    }

    /// Empties the store. No checkpoint may be under way.
    pub fn wipe(&mut self) {
        *self = Self { wiped: true, ..Self::new(self.spec.clone()) };
    }

    /// What the store holds in memory that is not yet in its base.
    #[inline]
    pub fn backlog(&self) -> Backlog {
        // Only a store with a file has a bound on replay: the others always start from nothing.
        let replayed = usize::from(self.spec.persistent);
        let load = |layer: &Layer, records: usize| Load {
            bytes: layer.bytes(),
            records: records * replayed,
        };
        Backlog {
            open: load(&self.open, self.open.len()) + Load { bytes: self.change_bytes, records: 0 },
            sealed: load(&self.sealed, self.sealed.len()),
            committed: load(&self.committed, self.committed_records),
            saving: self
                .saving
                .as_ref()
                .map_or(Load::default(), |layer| load(layer, self.saving_records)),
        }
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    pub(crate) fn begin_checkpoint(&mut self) -> StoreCheckpoint {
        let layer = Arc::new(mem::take(&mut self.committed));
        self.saving = Some(layer.clone());
        self.saving_records = mem::take(&mut self.committed_records);
        let wipe = mem::take(&mut self.wiped);
        StoreCheckpoint { name: self.spec.name.clone(), layer, mark: self.mark, wipe }
    }

    pub(crate) fn read_from(&mut self, snapshot: Option<Snapshot>) {
        self.base = Base::Disk(snapshot);
        self.saving = None;
    }
}
