//! Checkpoints, which save a task's committed writes from memory to its file. This module decides when
//! one is due, runs it on the disk thread, and sets each task's memory budget.
//!
//! A task's file is a redb database. Each store is saved with its *mark*: the offsets in its changelog or
//! source topic that the data reflects, from which a restore goes on. A store's *backlog* is its writes in
//! memory, which are *open* (no commit has begun), *sealed* (their commit is in flight) or *committed*.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use millbeck_core::{Error, ErrorKind, TaskId};
use millbeck_processor::topology::Topology;
use millbeck_stores::{
    Backlog, ByteStore, FileOptions, Load, Log, Marks, Saved, StateDirectory, Storage, TaskState,
};
use tempfile::TempDir;
use tokio::time::Instant;

use crate::base::blocking::thread_gone;
use crate::base::disk::{Disk, Files};
use crate::cluster::Result;
use crate::config::{Config, MemoryBudget};
use crate::state::StateContext;
use crate::state::cache_share::CacheShare;
use crate::topics::plan::TopicPlan;

/// Locks the state directory, on the thread that will own every file in it.
pub(crate) async fn open_disk(config: Arc<Config>) -> Result<Disk> {
    let environment = config.environment.clone();
    let lock = move |gate| {
        let (temporary, path) = match &config.state_dir {
            Some(path) => (None, path.clone()),
            None => {
                let failed = |cause| {
                    Error::new(ErrorKind::Storage, "cannot create a temporary state directory")
                        .caused_by(cause)
                };
                let temporary =
                    TempDir::new().map_err(|cause| failed(cause).advise("Set state.dir"))?;
                let path = temporary.path().to_owned();
                (Some(temporary), path)
            }
        };
        let directory = StateDirectory::lock(&path, config.application_id())?.gated(gate);
        Ok(Files { open: BTreeMap::new(), directory, _temporary: temporary })
    };
    environment.open_disk(Box::new(lock)).await
}

/// The tasks that have files in the state directory, with the marks (log positions) of their stores.
pub(crate) async fn saved_tasks(disk: &Disk) -> Result<BTreeMap<TaskId, Marks>> {
    disk.call(|files| Ok(files.directory.tasks())).await
}

/// Deletes a task's files unless they are open, and returns whether it did.
pub(crate) async fn delete_files(context: &StateContext, task: TaskId) -> Result<bool> {
    let delete = move |files: &mut Files| {
        if files.open.contains_key(&Some(task)) {
            Ok(false)
        } else {
            files.directory.delete(task).map(|()| true)
        }
    };
    context.disk.call(delete).await
}

/// The size in bytes of each task file that is open.
#[cfg(feature = "metrics")]
pub(crate) async fn file_sizes(context: &StateContext) -> Result<Vec<(TaskId, u64)>> {
    let measure = |files: &mut Files| {
        let size = |&task: &Option<TaskId>| {
            Some((task?, files.directory.file(task).metadata().ok()?.len()))
        };
        Ok(files.open.keys().filter_map(size).collect())
    };
    context.disk.call(measure).await
}

/// The limits on one task's writes in memory.
///
/// - When the writes since the last commit began reach a quarter of `limit`, the task asks for a commit.
/// - When committed writes reach half of `limit`, a checkpoint starts.
/// - When all writes together reach `limit`, input is held back.
///
/// So whenever input is held back, a commit or a checkpoint is on its way to free memory.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    limit: Load,
    cache: CacheShare,
    /// The bytes of output, and of records queued behind async calls, that a task may hold before its
    /// input is held back.
    pub output_bytes: usize,
}

impl Budget {
    /// The stores' memory is divided into this many parts. The global stores, if there are any, get one.
    const PARTS: usize = 4;

    fn new(config: &Config, parts: usize, writers: usize, files: usize) -> Self {
        let share = |total: usize, among: usize| total / Self::PARTS * parts / among.max(1);
        let layers = config.budget.layers().min(config.uncommitted_max_bytes.saturating_mul(4));
        let limit =
            Load { bytes: share(layers, writers).max(1), records: config.max_replay_records };
        let cache = CacheShare::new(share(config.budget.cache(), 1), writers, files);
        Self { limit, cache, output_bytes: 0 }
    }

    /// The budget for each of the tasks `here`, standbys included.
    pub fn of_task(
        config: &Config,
        topology: &Topology,
        topic_plan: &TopicPlan,
        here: impl IntoIterator<Item = TaskId, IntoIter: Clone>,
    ) -> Self {
        let has_stores = |task: &TaskId| {
            !topology.sub_topologies()[task.sub_topology as usize].stores.is_empty()
        };
        let (here, files) =
            (here.into_iter(), topic_plan.tasks().into_iter().filter(has_stores).count());
        let parts = Self::PARTS - usize::from(!topology.global_stores().is_empty());
        let output = config.budget.held_output() / here.clone().count().max(1);
        Self {
            output_bytes: output.max(1),
            ..Self::new(config, parts, here.filter(has_stores).count(), files)
        }
    }

    #[inline]
    pub fn is_spent(self, state: &TaskState) -> bool {
        state.backlog().total().reaches(self.limit, 1)
    }

    /// What the writes that have been sealed leave of the limit for those of the open commit batch.
    pub fn left_for_open(self, state: &TaskState) -> Load {
        let Backlog { sealed, committed, saving, .. } = state.backlog();
        let (limit, taken) = (self.limit, sealed + committed + saving);
        Load {
            bytes: limit.bytes.saturating_sub(taken.bytes),
            records: limit.records.saturating_sub(taken.records),
        }
    }

    pub fn wants_commit(self, state: &TaskState) -> bool {
        state.backlog().open.reaches(self.limit, 4)
    }
}

/// Opens, checkpoints and closes one task's file. It outlives the task's actors, and all its async
/// methods are cancel safe.
pub(crate) struct Checkpoints {
    context: Arc<StateContext>,
    /// `None` for the global stores.
    task: Option<TaskId>,
    opened: bool,
    /// Whether a damaged file has already been set aside while in use. That is done only once, because a
    /// second time means that the disk is at fault.
    discarded: bool,
    under_way: MaybeDone<BoxFuture<'static, Result<Vec<Saved>>>>,
    /// When the last checkpoint began, and the marks that it carried.
    last: (Instant, Marks),
}

impl Checkpoints {
    pub fn new(context: Arc<StateContext>, task: Option<TaskId>) -> Self {
        Self {
            context,
            task,
            opened: false,
            discarded: false,
            under_way: MaybeDone::Gone,
            last: (Instant::now(), Marks::new()),
        }
    }

    pub fn budget(&self) -> Budget {
        match self.task {
            Some(_) => *self.context.task_budget.borrow(),
            None => Budget::new(&self.context.app.config, 1, 1, 1),
        }
    }

    /// Opens the task's file, unless it is open already or the task has no persistent store.
    pub async fn open(&mut self, state: &mut TaskState) -> Result<()> {
        let stores: Vec<_> = state.persistent().map(|store| store.spec().clone()).collect();
        if self.opened || stores.is_empty() {
            return Ok(());
        }
        let (task, verify) = (self.task, self.context.app.config.verify_state);
        let cache = self.budget().cache;
        let open = move |files: &mut Files| {
            // An earlier call may have opened the file after its caller was cancelled.
            files.open.remove(&task);
            // The global stores have a part of the memory to themselves.
            let others = files.open.iter().filter(|(other, _)| other.is_some() && task.is_some());
            let cache_bytes = cache.beside(others.map(|(_, storage)| storage.cache_bytes()));
            let options = FileOptions { cache_bytes, verify };
            let (storage, saved) = Storage::open(&files.directory, task, options, &stores)?;
            files.open.insert(task, storage);
            Ok(saved)
        };
        state.load(self.context.disk.call(open).await?);
        (self.opened, self.last) = (true, (Instant::now(), state.persistent_marks()));
        Ok(())
    }

    fn is_behind(&self, state: &TaskState) -> bool {
        self.opened
            && (!state.backlog().committed.is_empty() || state.persistent_marks() != self.last.1)
    }

    pub fn start_if_due(&mut self, state: &mut TaskState) {
        self.start_at(2, state);
    }

    /// Trims the stores' read caches, and starts a checkpoint if one is due: when committed writes fill
    /// `1 / parts` of the budget, when a store without a changelog has any, or when the checkpoint
    /// interval is over.
    fn start_at(&mut self, parts: usize, state: &mut TaskState) {
        let (limit, backlog) = (self.budget().limit.bytes, state.backlog());
        let releasable = (backlog.open + backlog.sealed).bytes;
        state.fit_in(limit + MemoryBudget::for_releases(limit).saturating_sub(releasable));
        // A store without a changelog is saved after every commit, because its writes have no other copy.
        let unlogged = || {
            state
                .persistent()
                .any(|store| store.spec().log == Log::None && !store.backlog().committed.is_empty())
        };
        let old = || {
            self.last.0.elapsed() >= self.context.app.config.checkpoint_interval
                && self.is_behind(state)
        };
        if state.backlog().committed.reaches(self.budget().limit, parts) || unlogged() || old() {
            self.start(state);
        }
    }

    /// How often an otherwise idle caller should call [`start_if_due`](Self::start_if_due).
    pub fn idle_check(&self) -> Duration {
        self.context.app.config.checkpoint_interval.max(Duration::from_millis(100))
    }

    /// For restores: waits for a checkpoint if the restored writes fill the budget. A restore may use the
    /// whole budget before it checkpoints, because its speed depends on how often the file is rewritten,
    /// and other tasks can read their logs during the wait.
    pub async fn keep_within(&mut self, state: &mut TaskState) -> Result<()> {
        self.start_at(1, state);
        if self.budget().is_spent(state) || self.written().now_or_never().is_some() {
            self.finish(state).await?;
        }
        Ok(())
    }

    fn start(&mut self, state: &mut TaskState) {
        let Some(checkpoint) = state.begin_checkpoint() else { return };
        self.last = (Instant::now(), state.persistent_marks());
        let (task, marks) = (self.task, self.last.1.clone());
        let save = move |files: &mut Files| {
            let saved = files.open.get(&task).ok_or_else(thread_gone)?.save(&checkpoint)?;
            task.inspect(|&task| files.directory.note_marks(task, &marks));
            Ok(saved)
        };
        self.under_way = maybe_done(Box::pin(self.context.disk.call(save)));
    }

    /// Waits until a checkpoint has been written, so that [`finish`](Self::finish) will not wait. Never
    /// completes if none is under way, which suits a `select!`.
    pub async fn written(&mut self) {
        match self.under_way {
            MaybeDone::Gone => std::future::pending().await,
            _ => (&mut self.under_way).await,
        }
    }

    /// Waits for the checkpoint that is under way, if there is one.
    pub async fn finish(&mut self, state: &mut TaskState) -> Result<()> {
        if !matches!(self.under_way, MaybeDone::Gone) {
            self.written().await;
        }
        self.finish_if_written(state)
    }

    /// Applies a checkpoint's result to `state`, if [`written`](Self::written) has completed for it.
    pub fn finish_if_written(&mut self, state: &mut TaskState) -> Result<()> {
        let Some(saved) = Pin::new(&mut self.under_way).take_output() else { return Ok(()) };
        let locate = |error: Error| self.task.into_iter().fold(error, Error::in_task);
        state.finish_checkpoint(saved.map_err(locate)?);
        self.context.app.counters.update(|stats| stats.checkpoints += 1);
        Ok(())
    }

    /// If the file has been found damaged, sets it aside and empties the persistent stores, so that the
    /// next takeover rebuilds them. Returns whether it did.
    pub async fn discard_if_damaged(&mut self, state: &mut TaskState) -> bool {
        let task = self.task;
        let discard = move |files: &mut Files| {
            let damaged = files.open.get(&task).is_some_and(Storage::is_damaged);
            Ok(damaged && files.open.remove(&task).is_some())
        };
        if self.discarded || !self.context.disk.call(discard).await.unwrap_or(false) {
            return false;
        }
        let rebuilt = state.persistent().count() as u64;
        self.context.app.counters.update(|stats| stats.rebuilt_stores += rebuilt);
        let persistent = state.stores.iter_mut().filter(|store| store.spec().is_persistent());
        persistent.for_each(|store| *store = ByteStore::new(store.spec().clone()));
        *self = Self { discarded: true, ..Self::new(self.context.clone(), task) };
        true
    }

    /// Writes all that is committed, and closes the file.
    pub async fn close(mut self, mut state: TaskState) -> Result<()> {
        self.finish(&mut state).await?;
        if self.is_behind(&state) {
            self.start(&mut state);
            self.finish(&mut state).await?;
        }
        let task = self.task;
        let close = move |files: &mut Files| {
            // Drop the stores here: their snapshots must go before their file, and a large store is too
            // slow to drop on a tokio worker.
            drop(state);
            files.open.remove(&task);
            Ok(())
        };
        self.context.disk.call(close).await
    }
}
