//! `ByteStore`, the one mechanism under every kind of store, and how writes move through it.
//!
//! Writes wait in *layers* in memory, and move from each to the next:
//!
//! - `open` takes the current *commit batch*: the writes between two commits.
//! - `sealed` has the batch whose commit is in flight.
//! - `committed` waits for a *checkpoint*, which saves it to disk.
//! - `saving` has what the running checkpoint is writing to the *base*: a redb file or a user's backend.
//!
//! The *log* is the topic that restores the store, and the *mark* is the committed data's position in it. A
//! *watcher* is a processor that forwards the store's changes downstream. A *local key* is a row's key behind
//! the number of its *segment*, the span of time with which it expires, if the store has segments.
//!
//! The submodules add each kind's own reads and writes, and the changelog's bytes.

mod changelog;
mod expiry;
mod history;
mod index;
mod key_value;
mod live_rows;
mod moves;
mod read;
mod read_cache;
mod sample;
mod scan;
mod segments;
mod slots;
mod sources;
mod undo;
mod versioned;
mod warm;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use millbeck_core::{Batch, Error, LogPosition, Timestamp};
use smallvec::SmallVec;

pub use self::changelog::Logged;
pub use self::expiry::TimeBounds;
use self::key_value::Sweep;
use self::read_cache::ReadCache;
pub use self::scan::Scan;
pub(crate) use self::segments::Segments;
pub use self::undo::TrackedWrites;
use self::undo::Undo;
pub use self::versioned::{Placement, RawVersion};
use crate::backlog::{Backlog, Load};
use crate::base::{Base, Saved};
use crate::changes::{Changes, Released, Stamp};
use crate::checkpoint::StoreCheckpoint;
use crate::gaps::Gaps;
use crate::layer::{Hashed, Layer, WARM_RECORDS};
use crate::layout::Progress;
use crate::mark::{Bookmark, Mark, Milestone};
use crate::range::Blob;
use crate::spec::StoreSpec;

/// Which writes a read sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// All of them: what the task's own processors see.
    Latest,
    /// Those that no abort can take back.
    Committed,
}

/// Where a write enters.
#[derive(Clone, Copy)]
enum Entry<'a> {
    /// In the open commit batch.
    Open(&'a Stamp),
    /// In the open commit batch too, but as no change that a watcher should hear of.
    Unwatched(&'a Stamp),
    /// It was read from the log, so it is committed already.
    Restored,
}

impl Entry<'_> {
    /// The same entry, but hidden from the watcher.
    fn unwatched(self) -> Self {
        if let Self::Open(stamp) = self { Self::Unwatched(stamp) } else { self }
    }
}

/// The writes between two commits. To *seal* a batch is to end it and hand it to a commit.
#[derive(Default)]
struct CommitBatch {
    layer: Layer,
    /// The timestamp of each row's last write, by row number.
    timestamps: Vec<Timestamp>,
    /// A versioned store's changelog records, which are not its rows.
    journal: Batch<()>,
    /// Log records behind these writes, where that is not one for each row.
    records: usize,
    /// How many rows `commit_rows` has applied so far.
    applied: usize,
    /// A milestone to add once these writes are committed. It is true only then, because they log the rows
    /// that are later than its time again.
    milestone: Option<Milestone>,
}

impl CommitBatch {
    /// The memory that the batch takes, and the number of log records that it stands for.
    #[inline]
    fn load(&self) -> Load {
        // The changelog's records are a second copy, until the commit is over.
        let bytes = 2 * self.layer.bytes() + self.journal.size();
        Load { bytes, records: self.layer.len().max(self.records) }
    }
}

/// One task's part of one store, as bytes.
pub struct ByteStore {
    spec: StoreSpec,
    open: CommitBatch,
    sealed: CommitBatch,
    /// Stays empty in an in-memory store, which commits straight to its base.
    committed: Layer,
    saving: Option<Arc<Layer>>,
    pub(crate) cache: ReadCache,
    base: Base,
    /// The store's clock and counters as of the latest write, the last seal and the last commit.
    progress: Progress,
    sealed_progress: Progress,
    committed_progress: Progress,
    /// Where the committed data stands. `None` until the store is tied to a log.
    mark: Option<Mark>,
    /// The limits that the task puts on the store's time, by which rows expire.
    bounds: TimeBounds,
    /// Positions in the committed changelog, in order, each with the latest time of the rows before it. They
    /// tell how much of the changelog has expired.
    milestones: VecDeque<Milestone>,
    /// The store's time when the rows that are dated ahead were last logged again.
    relogged_at: Timestamp,
    /// Log records behind `committed`, and behind `saving`: what a crash would replay.
    committed_records: usize,
    saving_records: usize,
    /// The store was emptied, so the next checkpoint must delete all that is saved.
    wiped: bool,
    /// `Some` while a processor watches the store.
    changes: Option<Changes>,
    /// The search for keys that have outlived their TTL.
    sweep: Sweep,
    /// In a store of timers, none is due before this.
    timers_from: Timestamp,
    /// What is needed to take back the writes of a record that the error policy skips.
    undo: Undo,
    /// Long runs of deleted keys in `View::Latest`, which scans jump over.
    gaps: Gaps,
    tombstones_passed: AtomicUsize,
    /// The row of `open` that a read found last. A write usually follows, and then need not look its key up.
    last_read_row: AtomicU32,
    /// How many more calls to `warm` to skip, after one that found no rows to prefetch.
    warm_calls_to_skip: u8,
    /// How many writes were dropped as expired, and how many of those have been reported.
    expired_writes: (u64, u64),
}

impl ByteStore {
    /// An empty store.
    pub fn new(spec: StoreSpec) -> Self {
        Self {
            base: if spec.is_persistent() { Base::Empty } else { Base::Memory(BTreeMap::new()) },
            spec,
            open: CommitBatch::default(),
            sealed: CommitBatch::default(),
            committed: Layer::default(),
            saving: None,
            cache: ReadCache::new(Timestamp::MIN),
            progress: Progress::default(),
            sealed_progress: Progress::default(),
            committed_progress: Progress::default(),
            mark: None,
            bounds: TimeBounds::default(),
            milestones: VecDeque::new(),
            relogged_at: Timestamp::MIN,
            committed_records: 0,
            saving_records: 0,
            wiped: false,
            changes: None,
            sweep: Sweep::default(),
            timers_from: Timestamp::MIN,
            undo: Undo::default(),
            gaps: Gaps::default(),
            tombstones_passed: AtomicUsize::new(0),
            last_read_row: AtomicU32::new(0),
            warm_calls_to_skip: 0,
            expired_writes: (0, 0),
        }
    }

    /// How the store is kept.
    #[inline]
    pub fn spec(&self) -> &StoreSpec {
        &self.spec
    }

    /// Sets what is stored under a local key, or with `None` deletes it.
    #[inline]
    fn write(&mut self, key: &[u8], value: Option<&[u8]>, entry: Entry<'_>) -> Result<(), Error> {
        if self.undo.is_tracking() {
            self.track(key, value)?;
        }
        if self.spec.layout.indexed {
            self.update_index(key, value, entry)?;
        }
        self.write_row(key, value, entry)
    }

    /// As `write`, but without updating the time index or tracking the write for an undo.
    #[inline]
    fn write_row(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        entry: Entry<'_>,
    ) -> Result<(), Error> {
        if value.is_some() {
            self.gaps.split_at(key);
        }
        let (Entry::Open(stamp) | Entry::Unwatched(stamp)) = entry else {
            self.apply(Hashed::new(key), value);
            return Ok(());
        };
        let is_watched = matches!(entry, Entry::Open(_));
        if self.undo.has_savepoint() {
            return self.write_undoably(Hashed::new(key), |store| {
                store.write_open(key, value, stamp, is_watched)
            });
        }
        self.write_open(key, value, stamp, is_watched)
    }

    /// Puts a write in the open layer and, if `is_watched`, records the change for any watcher.
    #[inline(always)]
    fn write_open(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        stamp: &Stamp,
        is_watched: bool,
    ) -> Result<(), Error> {
        let (mut found, mut hashed) = (self.last_read(key), None);
        let mut hashed = || *hashed.get_or_insert_with(|| Hashed::new(key));
        if self.changes.is_some() && is_watched {
            found = found.or_else(|| self.open.layer.find(hashed()));
            self.note_change(key, found, value, stamp)?;
        }
        found.inspect(|&row| self.open.layer.replace(row, key, value));
        let row = found.unwrap_or_else(|| self.open.layer.put(hashed(), value));
        match self.open.timestamps.get_mut(row as usize) {
            Some(timestamp) => *timestamp = stamp.timestamp,
            None => self.open.timestamps.push(stamp.timestamp),
        }
        Ok(())
    }

    /// The key's row in the open layer, if that is the one that was read last.
    #[inline(always)]
    fn last_read(&self, key: &[u8]) -> Option<u32> {
        Some(self.last_read_row.load(Ordering::Relaxed))
            .filter(|&row| self.open.layer.has_at(row, key))
    }

    /// Records a write for the watcher. `row` is the key's number in the open layer, if it has one.
    #[inline]
    fn note_change(
        &mut self,
        key: &[u8],
        row: Option<u32>,
        value: Option<&[u8]>,
        stamp: &Stamp,
    ) -> Result<(), Error> {
        let layout = self.spec.layout;
        let new = value.map(|new| layout.split_value(new).0);
        if row.zip(self.changes.as_mut()).is_some_and(|(row, all)| all.amend(row, new, stamp)) {
            return Ok(());
        }
        let old =
            self.read(View::Latest, key, |old| Blob::from_slice(layout.split_value(old).0))?;
        let cached_row = self.spec.cached.then(|| row.unwrap_or(self.open.layer.len() as u32));
        let key = &key[layout.prefix_length()..];
        self.changes.get_or_insert_default().push(cached_row, key, old, new, stamp);
        Ok(())
    }

    /// Applies a committed write: to the base of an in-memory store, and otherwise to `committed`.
    #[inline]
    fn apply(&mut self, key: Hashed<'_>, value: Option<&[u8]>) {
        match (&mut self.base, value) {
            (Base::Memory(map), Some(value)) => {
                map.insert(Blob::from_slice(key.key()), Blob::from_slice(value));
            }
            (Base::Memory(map), None) => drop(map.remove(key.key())),
            _ => {
                self.committed.put(key, value);
                self.cache.update(key, value);
            }
        }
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

    /// The changes since the last call, in the order of their last writes.
    pub fn take_changes(&mut self) -> Released {
        self.changes.as_mut().map(Changes::take).unwrap_or_default()
    }

    /// Ends the open commit batch, and gives its changelog records. The previous commit batch must have been
    /// committed or rolled back, and the changes taken.
    pub fn seal(&mut self) -> Logged {
        debug_assert!(self.sealed.layer.is_empty() && !self.has_changes(true));
        mem::swap(&mut self.open, &mut self.sealed);
        let logged = self.logged();
        self.sealed_progress = self.progress;
        logged
    }

    /// Does the work of `commit` for up to `rows` rows, and tells whether any are left. Nothing may read the
    /// store from the first call until `commit`.
    pub fn commit_rows(&mut self, rows: usize) -> bool {
        let mut sealed = mem::take(&mut self.sealed);
        let end = sealed.applied.saturating_add(rows).min(sealed.layer.len());
        for first in (mem::replace(&mut sealed.applied, end)..end).step_by(WARM_RECORDS) {
            let rows = (first..end.min(first + WARM_RECORDS)).map(|it| sealed.layer.row(it as u32));
            let rows: SmallVec<[_; WARM_RECORDS]> =
                rows.map(|(key, value)| (Hashed::new(key), value)).collect();
            self.committed.touch_for_puts(rows.iter().map(|it| it.0));
            rows.iter().for_each(|&(key, value)| self.apply(key, value));
        }
        self.sealed = sealed;
        end < self.sealed.layer.len()
    }

    /// Makes the sealed commit batch permanent.
    pub fn commit(&mut self) {
        self.commit_rows(usize::MAX);
        let mut sealed = mem::take(&mut self.sealed);
        self.count_committed(self.sealed_progress, sealed.load().records);
        sealed.milestone.into_iter().for_each(|milestone| self.add_milestone(milestone));
        sealed.layer.clear();
        if !self.spec.is_persistent() {
            self.gaps = Gaps::default();
        }
        self.sealed = CommitBatch { layer: sealed.layer, ..CommitBatch::default() };
    }

    /// Notes that `records` more log records are committed. An in-memory store has no checkpoints, so it
    /// drops its expired segments here instead.
    fn count_committed(&mut self, progress: Progress, records: usize) {
        self.committed_progress = progress;
        let Base::Memory(map) = &mut self.base else {
            self.committed_records += records;
            return;
        };
        let first = self.spec.layout.first_segment(progress);
        let first_key = first.to_be_bytes();
        if first > 0 && map.first_key_value().is_some_and(|(key, _)| key[..] < first_key[..]) {
            *map = map.split_off(&first_key[..]);
        }
    }

    /// Forgets every write that is not committed.
    pub fn roll_back(&mut self) {
        (self.open, self.sealed, self.changes, self.sweep) = Default::default();
        (self.undo, self.gaps) = Default::default();
        (self.progress, self.sealed_progress) = (self.committed_progress, self.committed_progress);
    }

    /// Where the committed data stands in the log.
    pub fn mark(&self) -> Option<&Mark> {
        self.mark.as_ref()
    }

    /// Says where the committed data stands in the log.
    pub fn set_mark(&mut self, mark: Mark) {
        self.mark = Some(mark);
    }

    /// Sets the mark's position at index `place` among its partitions, and its `as_of` time, each if given.
    pub fn advance_mark(
        &mut self,
        place: usize,
        position: Option<LogPosition>,
        as_of: Option<Timestamp>,
    ) {
        let Some(mark) = &mut self.mark else { return };
        if let Some((old, new)) = mark.positions.get_mut(place).zip(position) {
            *old = new.offset;
            match new.leader_epoch {
                Some(epoch) => mark.leader_epochs.insert(place, epoch),
                None => mark.leader_epochs.remove(&place),
            };
        }
        mark.as_of = as_of.map_or(mark.as_of, Timestamp::as_millis);
        self.note_log_end();
    }

    /// Whether the data was saved by a store of another kind, and so cannot be read as this one's.
    pub fn has_other_layout(&self) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.layout != self.spec.layout.to_string())
    }

    /// Empties the store. No checkpoint may be under way.
    pub fn wipe(&mut self) {
        *self = Self { wiped: true, bounds: self.bounds, ..Self::new(self.spec.clone()) };
    }

    /// What the store holds in memory that is not yet in its base.
    #[inline]
    pub fn backlog(&self) -> Backlog {
        let saving = |layer: &Layer| Load { bytes: layer.bytes(), records: self.saving_records };
        Backlog {
            open: self.open_load(),
            sealed: self.load_of(&self.sealed),
            committed: Load { bytes: self.committed.bytes(), records: self.committed_records },
            saving: self.saving.as_deref().map_or(Load::default(), saving),
        }
    }

    /// The part of the backlog that processing adds to.
    #[inline]
    pub(crate) fn open_load(&self) -> Load {
        let cached = Load { bytes: self.changes.as_ref().map_or(0, Changes::bytes), records: 0 };
        self.load_of(&self.open) + cached
    }

    #[inline]
    fn load_of(&self, uncommitted: &CommitBatch) -> Load {
        // Only a persistent store has a bound on replay: the others always start from nothing.
        let load = uncommitted.load();
        Load { records: load.records * usize::from(self.spec.is_persistent()), ..load }
    }

    /// How many tombstones its scans have walked over in long runs, which is work that gives no row.
    pub fn tombstones_passed(&self) -> usize {
        self.tombstones_passed.load(Ordering::Relaxed)
    }

    /// The rows in its base, with those of an index and those that have expired but are not gone.
    pub fn saved_rows(&self) -> Option<u64> {
        self.base.count()
    }

    /// Starts from what the last checkpoint saved, and forgets any uncommitted writes.
    pub(crate) fn load(&mut self, Saved { base, bookmark }: Saved) {
        let Bookmark { mark, progress, milestones } = bookmark;
        (self.base, self.mark, self.committed_progress) = (base, mark, progress);
        self.milestones = milestones;
        self.cache = ReadCache::new(progress.latest);
        self.roll_back();
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    /// Moves the `committed` layer to `saving`, and gives what the checkpoint has to write.
    pub(crate) fn begin_checkpoint(&mut self) -> StoreCheckpoint {
        let next = self.committed.successor();
        self.committed.trim();
        let layer = Arc::new(mem::replace(&mut self.committed, next));
        self.saving = Some(layer.clone());
        self.saving_records = mem::take(&mut self.committed_records);
        let first_segment = self.spec.layout.first_segment(self.committed_progress);
        let (mark, milestones) = (self.mark.clone(), self.milestones.clone());
        StoreCheckpoint {
            store: self.spec.name.clone(),
            prefix_length: self.spec.layout.prefix_length(),
            layer,
            bookmark: Bookmark { mark, progress: self.committed_progress, milestones }.write(),
            wipe: mem::take(&mut self.wiped),
            // Another layout numbers its segments in its own way.
            first_segment: if self.has_other_layout() { 0 } else { first_segment },
        }
    }

    /// Switches to the base that the checkpoint has written, and gives the saved layer to the read cache.
    pub(crate) fn finish_checkpoint(&mut self, saved: Saved) {
        (self.base, self.gaps) = (saved.base, Gaps::default());
        if let Some(layer) = self.saving.take() {
            self.cache.keep_saved(layer, saved.bookmark.progress.latest);
        }
    }
}
