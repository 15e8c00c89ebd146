//! Runs the tasks of database sinks. Such a task reads one partition of its sink's internal topic, which has
//! committed results only, and writes it to the user's database.
//!
//! The database holds the truth: a *position*, which it stores with each batch. The task also commits an
//! offset to Kafka, which follows that position. The offset serves to show the lag, to purge the topic, and
//! to notice a database that has lost its position.
//!
//! Two loops run side by side, so that a commit never waits for the database. This file has the one that
//! answers the *committer*, which owns the producer, and starts a commit by sending each task a *barrier*.
//!
//! - `delivery` is the other loop. It writes batches, and waits outages out.
//! - `claim` makes this task the partition's only writer, and finds where it goes on.
//! - `calls` puts a time limit on each call of the database, and tells the health check about outages.
//! - `records` reads the partition, a batch's worth at a time.
//! - `restored` tells whether the database fits a savepoint that has been restored.
//! - `progress` is what the task commits to Kafka.
//! - `backlog` holds the input upstream back while too many results wait.

pub(crate) mod backlog;
mod calls;
mod claim;
mod delivery;
mod progress;
mod records;
mod restored;

use std::convert::Infallible;
use std::time::Duration;

use millbeck_core::{Error, TaskId, TopicPartition};
use millbeck_processor::database::DatabasePlan;
use millbeck_processor::task::CommitBatch;
use millbeck_stores::{Now, TaskState};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

pub(crate) use self::calls::Waits;
use self::delivery::Delivery;
use self::progress::Progress;
pub(crate) use self::restored::memos_after_restore;
use crate::base::stop::{StopMode, request_stop, stop_requested};
use crate::cluster::Ends;
use crate::commit::committer::{ToCommitter, ToTask};
use crate::state::live_tasks::{Role, TaskView};
use crate::tasks::actor::RoundResources;
use crate::tasks::takeover::Start;

/// How long a task that is stopping waits for its write in flight. Dropping that write is safe, and only
/// leaves the committed offset behind the database's position.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);

/// What the parts of one task share.
struct SinkTask<'a> {
    resources: &'a RoundResources,
    id: TaskId,
    plan: &'a DatabasePlan,
    input: TopicPartition,
    progress: watch::Sender<Progress>,
    /// The offset that the task last committed to Kafka.
    committed: watch::Sender<i64>,
    /// Tells the delivery to start no further batch.
    stop_mode: watch::Sender<StopMode>,
    /// Set once the delivery has ended, after which `progress` is final.
    has_stopped: watch::Sender<bool>,
}

/// Runs a database sink's task until it is dismissed, the committer ends, or the task fails. Returns whether
/// its last commit is known to have succeeded.
pub(crate) async fn run(
    resources: &RoundResources,
    (id, plan): (TaskId, &DatabasePlan),
    start: &Start,
    dismissal: watch::Receiver<StopMode>,
) -> bool {
    let task = SinkTask {
        resources,
        id,
        plan,
        input: start.partition.clone(),
        progress: watch::Sender::new(Progress::resume(start.position.in_log(), &start.memos)),
        committed: watch::Sender::new(start.position.offset),
        stop_mode: watch::Sender::new(StopMode::Run),
        has_stopped: watch::Sender::new(false),
    };
    tokio::select! {
        biased;
        is_settled = task.answer_barriers() => is_settled.is_some(),
        never = task.answer_visits() => match never {},
        error = task.deliver(dismissal) => {
            let _ = resources.failures.send((id, error.in_task(id).into()));
            false
        }
    }
}

impl SinkTask<'_> {
    /// Runs the delivery until it is to stop. Returns only if the delivery fails.
    async fn deliver(&self, dismissal: watch::Receiver<StopMode>) -> Error {
        let patience = WRITE_PATIENCE.min(self.resources.context.app.config.close_timeout / 3);
        let given_up = async {
            tokio::select! {
                biased;
                () = stop_requested(dismissal, StopMode::Finish) => {}
                () = self.stop_requested() => {}
            }
            request_stop(&self.stop_mode, StopMode::Finish);
            sleep(patience).await;
        };
        tokio::select! {
            biased;
            () = given_up => {}
            ended = Delivery::new(self).run() => if let Err(error) = ended {
                return error;
            },
        }
        self.has_stopped.send_replace(true);
        std::future::pending().await
    }

    async fn stop_requested(&self) {
        stop_requested(self.stop_mode.subscribe(), StopMode::Finish).await;
    }

    /// Commits the task's progress at each barrier. Returns `Some` after the last commit, and `None` if the
    /// committer ends before that.
    async fn answer_barriers(&self) -> Option<()> {
        let (task, committer) = (self.id, &self.resources.committer);
        let (link, mut commands) = mpsc::unbounded_channel();
        let changelogs = Ends::new();
        let attach =
            ToCommitter::Attach { task, commands: link, has_timed_readers: false, changelogs };
        committer.send(attach).await.ok()?;
        let (mut has_stopped, mut has_asked) = (self.has_stopped.subscribe(), false);
        loop {
            let command = tokio::select! {
                biased;
                command = commands.recv() => Some(command?),
                _ = has_stopped.wait_for(|stopped| *stopped), if !has_asked => None,
            };
            let Some(command) = command else {
                committer.send(ToCommitter::CommitWanted).await.ok()?;
                has_asked = true;
                continue;
            };
            if matches!(command, ToTask::Barrier { last: true }) {
                request_stop(&self.stop_mode, StopMode::Finish);
            }
            let (last, progress) = (*self.has_stopped.borrow(), *self.progress.borrow());
            let batch = Some(CommitBatch {
                positions: vec![(self.input.clone(), progress.position())],
                memos: progress.memos(),
                output: Vec::new(),
                changelogs: Vec::new(),
            });
            committer.send(ToCommitter::Sealed { task, batch, last }).await.ok()?;
            // The committer's next message to a task that has sealed is that the commit is done.
            commands.recv().await?;
            self.committed.send_replace(progress.position().offset);
            if last {
                return Some(());
            }
        }
    }

    /// Shows the task to the status page, the metrics and `drain`. While this runs, the task counts as live.
    async fn answer_visits(&self) -> Infallible {
        let context = &self.resources.context;
        let mut visits = context.stores.live_tasks.register(self.id, Role::Active);
        while let Some(visit) = visits.waiting.recv().await {
            let (written, committed) = (self.progress.borrow().records, *self.committed.borrow());
            // The sub-topology has two nodes: the source, and the one that stands for the database.
            visit(TaskView {
                state: &TaskState::default(),
                now: Now { stream: None, seen: None, wall: context.app.now() },
                inputs: &[(self.input.clone(), committed)],
                unfinished: false,
                received: &[written; 2],
                busy_nanos: &[0; 2],
                time: Default::default(),
            });
        }
        std::future::pending().await
    }
}
