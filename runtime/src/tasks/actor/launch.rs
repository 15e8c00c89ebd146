//! Starts the *actor*, the tokio task that runs one active task, and defines the resources that it is
//! given.
//!
//! The actor first *takes the task over*: it finds the start offsets and restores the stores. Actors live
//! within a *round*, the life of one set of Kafka clients. A fault ends the round, and the next one starts
//! from the last commit.

use std::sync::Arc;

use millbeck_core::TaskId;
use millbeck_processor::task::Failure;
use millbeck_stores::TaskState;
use tokio::sync::{mpsc, watch};

use super::Actor;
use crate::base::stop::{StopMode, stop_requested};
use crate::cluster::Consumer;
use crate::commit::committer::ToCommitter;
use crate::state::checkpoint::Checkpoints;
use crate::state::restore::Restore;
use crate::tasks::event_time::Looks;
use crate::tasks::takeover::{Latest, Takeover};
use crate::tasks::{TaskContext, database};
use crate::topics::Topics;

/// A task's stores and file, which stay with the instance from one round to the next.
pub(crate) struct OpenStores {
    pub state: TaskState,
    pub checkpoints: Checkpoints,
    /// The start offsets that `auto.offset.reset=latest` chose, kept until they are committed.
    pub latest: Latest,
}

/// What the actors and standbys of one round have in common.
pub(crate) struct RoundResources {
    pub context: Arc<TaskContext>,
    pub topics: Arc<Topics>,
    /// The member id under which the instance was given its tasks. Empty for a shadow, which is no member.
    pub member_id: String,
    /// A hash that changes when a repartition topic may have got another writer. See
    /// [`Topics::writers_hash`].
    pub writers: u32,
    pub input: Arc<dyn Consumer>,
    pub changelogs: Arc<dyn Consumer>,
    /// Where a task asks how far in event time the writers of its inputs have got.
    pub looks: Looks,
    pub committer: mpsc::Sender<ToCommitter>,
    /// Where actors and standbys report a failure. Unbounded, because each reports at most once.
    pub failures: mpsc::UnboundedSender<(TaskId, Failure)>,
}

/// Takes the task over and runs it, until a stop is requested, the committer ends, or the task fails. A
/// task that is being restarted first waits until `not_before`.
///
/// Returns the stores, and whether all of the task's work is known to be committed.
pub(crate) async fn run(
    resources: Arc<RoundResources>,
    id: TaskId,
    mut local: OpenStores,
    stop_mode: watch::Receiver<StopMode>,
    not_before: Option<tokio::time::Instant>,
) -> (OpenStores, bool) {
    let OpenStores { state, checkpoints, latest } = &mut local;
    let (context, topics) = (&*resources.context, &*resources.topics);
    let takeover = async {
        if let Some(restart) = not_before {
            tokio::time::sleep_until(restart).await;
            // Commit the other tasks' work now, so that less is rolled back if this task fails again.
            context.commit_wanted.notify_one();
        }
        let restore =
            Restore { context: &context.stores, topics, task: Some(id), state, checkpoints };
        let (changelogs, inputs) = (&*resources.changelogs, &*resources.input);
        let (group, moved_stores) = (&*context.group, &context.moved_stores);
        Takeover { task: id, group, moved_stores, restore, changelogs, inputs, latest }.run().await
    };
    let starts = tokio::select! {
        biased;
        () = stop_requested(stop_mode.clone(), StopMode::Finish) => return (local, true),
        starts = takeover => starts,
    };
    let sink = context.app.topology.sub_topologies()[id.sub_topology as usize].database.clone();
    match (starts, sink) {
        (Ok(starts), Some(sink)) => {
            (local, database::run(&resources, (id, &sink), &starts[0], stop_mode).await)
        }
        (Ok(starts), None) => Actor::run(resources, id, local, starts, stop_mode).await,
        (Err(error), _) => {
            let _ = resources.failures.send((id, error.in_task(id).into()));
            (local, false)
        }
    }
}
