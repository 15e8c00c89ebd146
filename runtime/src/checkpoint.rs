//! When a task's committed writes go to its file, and the thread that takes them there.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;

use futures::future::{BoxFuture, MaybeDone, maybe_done};
use millbeck_core::{Error, ErrorKind, TaskId};
use millbeck_stores::{Load, Mark, Saved, StateDirectory, TaskFile, TaskState};
use tempfile::TempDir;
use tokio::time::Instant;

use crate::blocking::{Blocking, thread_gone};
use crate::cluster::Result;
use crate::config::Config;
use crate::instance::Instance;

/// Fields drop in order: the files close before the lock is released.
pub(crate) struct Files {
    open: HashMap<TaskId, TaskFile>,
    directory: StateDirectory,
    _temporary: Option<TempDir>,
}

pub(crate) type Disk = Blocking<Files>;

/// Locks the state directory, on the thread that will own every file in it.
pub(crate) async fn open_disk(config: Arc<Config>) -> Result<Disk> {
    let lock = move || {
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
        let directory = StateDirectory::lock(&path, config.application_id())?;
        Ok(Files { open: HashMap::new(), directory, _temporary: temporary })
    };
    Blocking::spawn("disk", lock).await
}

/// The bounds on one task's writes in memory. A quarter of `limit` in the open epoch asks for a
/// commit, half of it committed starts a checkpoint, and all of it holds input back. So whenever
/// input is held, a commit or a checkpoint is on its way.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    limit: Load,
    cache_bytes: usize,
}

impl Budget {
    pub fn new(config: &Config, stateful_tasks: usize) -> Self {
        let share = |total: usize| total / stateful_tasks.max(1);
        let limit = Load {
            bytes: share(config.budget.layers().min(4 * config.uncommitted_max_bytes)).max(1),
            records: config.max_replay_records,
        };
        Self { limit, cache_bytes: share(config.budget.cache()) }
    }

    #[inline]
    pub fn is_spent(self, state: &TaskState) -> bool {
        state.backlog().total().reaches(self.limit, 1)
    }

    pub fn wants_commit(self, state: &TaskState) -> bool {
        state.backlog().open.reaches(self.limit, 4)
    }
}

/// One task's dealings with its file. It outlives the task's actors, and each of its futures can be
/// dropped without harm.
pub(crate) struct Checkpoints {
    instance: Arc<Instance>,
    task: TaskId,
    opened: bool,
    under_way: MaybeDone<BoxFuture<'static, Result<Vec<Saved>>>>,
    /// When the last checkpoint began, and the marks that it carried.
    last: (Instant, Vec<Option<Mark>>),
}

fn marks(state: &TaskState) -> Vec<Option<Mark>> {
    state.persistent().map(|store| store.mark()).collect()
}

impl Checkpoints {
    pub fn new(instance: Arc<Instance>, task: TaskId) -> Self {
        Self {
            instance,
            task,
            opened: false,
            under_way: MaybeDone::Gone,
            last: (Instant::now(), Vec::new()),
        }
    }

    /// Opens the task's file, if it needs one and that has not been done.
    pub async fn open(&mut self, state: &mut TaskState, budget: Budget) -> Result<()> {
        let (task, names) = (
            self.task,
            state.persistent().map(|store| store.spec().name.clone()).collect::<Vec<_>>(),
        );
        if self.opened || names.is_empty() {
            return Ok(());
        }
        let open = move |files: &mut Files| {
            // An earlier attempt may have opened it after its caller gave up.
            files.open.remove(&task);
            let (file, saved) =
                TaskFile::open(&files.directory.task_file(task), budget.cache_bytes, &names)?;
            files.open.insert(task, file);
            Ok(saved)
        };
        state.load(self.instance.disk.call(open).await?);
        (self.opened, self.last) = (true, (Instant::now(), marks(state)));
        Ok(())
    }

    fn is_behind(&self, state: &TaskState) -> bool {
        self.opened && (!state.backlog().committed.is_empty() || marks(state) != self.last.1)
    }

    pub fn start_if_due(&mut self, state: &mut TaskState, budget: Budget) {
        // Nothing else has the writes of a store with no changelog.
        let unlogged = || {
            state.persistent().any(|store| {
                store.spec().changelog.is_none() && !store.backlog().committed.is_empty()
            })
        };
        let old = || {
            self.last.0.elapsed() >= self.instance.config.checkpoint_interval
                && self.is_behind(state)
        };
        if state.backlog().committed.reaches(budget.limit, 2) || unlogged() || old() {
            self.start(state);
        }
    }

    fn start(&mut self, state: &mut TaskState) {
        let Some(checkpoint) = state.begin_checkpoint() else { return };
        let task = self.task;
        let save = move |files: &mut Files| {
            files.open.get(&task).ok_or_else(thread_gone)?.save(&checkpoint)
        };
        self.under_way = maybe_done(Box::pin(self.instance.disk.call(save)));
        self.last = (Instant::now(), marks(state));
    }

    /// Ends when there is a checkpoint for which [`finish`](Self::finish) will not wait.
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
        let Some(saved) = Pin::new(&mut self.under_way).take_output() else { return Ok(()) };
        state.finish_checkpoint(saved.map_err(|error| error.in_task(self.task))?);
        self.instance.count(|stats| stats.checkpoints += 1);
        Ok(())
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
            // Its snapshots go before their file, and a large store is slow to drop.
            drop(state);
            files.open.remove(&task);
            Ok(())
        };
        self.instance.disk.call(close).await
    }
}
