//! The `Supervisor`, which runs an instance's long-lived parts (the task manager, group membership, the
//! global stores and housekeeping) and shuts them down in order.
//!
//! In a *handover*, a closing instance gives its tasks up and stays in the group until others have them. A
//! static member normally skips that, and keeps its tasks for its next process.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::maybe_done;
use millbeck_core::{Error, ErrorKind};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::app::handle::Handle;
use crate::app::lifecycle;
use crate::base::blocking::crashed;
use crate::cluster::Result;
use crate::commit::purge::purge;
use crate::group;
use crate::group::Membership;
use crate::observe::State;
use crate::state::globals::Globals;
use crate::state::local_state;
use crate::tasks::database::backlog;
use crate::tasks::manager::TaskManager;

/// Leaving the group starts a rebalance, during which no member can lock a task. So a closing instance
/// stays until the others have taken its tasks, but at most this long.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(3);

/// How long a close that has timed out still waits for the files to be closed.
const UNLOCK_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Supervisor {
    handle: Handle,
    membership: Membership,
    manager: TaskManager,
    globals: JoinSet<Globals>,
}

impl Supervisor {
    pub fn new(handle: Handle, membership: Membership) -> Self {
        let manager = TaskManager::new(handle.tasks.clone(), membership.clone());
        Self { handle, membership, manager, globals: JoinSet::new() }
    }

    /// Runs until the application is closed or fails, and then shuts it down within its timeout.
    pub async fn run(self) -> Result<()> {
        let (limit, handle) = (self.handle.app.config.close_timeout, self.handle.clone());
        let deadline = async {
            handle.app.shutdown.begun().await;
            sleep(limit).await;
        };
        let mut fault = None;
        let ended = tokio::select! {
            biased;
            never = lifecycle::track(&handle) => match never {},
            ended = self.live(&mut fault) => ended,
            () = deadline => {
                let message = format!("the application did not close within {limit:?}");
                Err(Error::new(ErrorKind::Unavailable, message)
                    .advise("Nothing is lost: what was not committed is processed again at the next start"))
            }
        };
        // Unlock the state directory for the next start, even if the close has timed out.
        let _ = timeout(UNLOCK_PATIENCE, handle.stores.disk.close()).await;
        let outcome = fault.map_or(ended, Err);
        lifecycle::enter(&handle, State::Closing);
        lifecycle::enter(&handle, if outcome.is_ok() { State::Closed } else { State::Failed });
        outcome
    }

    /// Runs the parts and then shuts them down. The error that stopped them is stored in `fault`, so that
    /// it survives if this future is dropped at the close timeout.
    async fn live(mut self, fault: &mut Option<Error>) -> Result<()> {
        let (handle, membership) = (self.handle.clone(), self.membership.clone());
        self.globals.spawn(Globals::new(handle.stores.clone()).run().in_current_span());
        let mut attending = Box::pin(maybe_done(async {
            let _closer = handle.app.shutdown.begin_on_drop();
            group::attend(handle.group.clone(), membership).await
        }));
        let attend = async {
            attending.as_mut().await;
            std::future::pending::<Infallible>().await
        };
        let mut purging = Box::pin(maybe_done(purge(&handle.stores)));
        let keep_purging = async {
            purging.as_mut().await;
            std::future::pending::<Infallible>().await
        };
        let worked = tokio::select! {
            worked = self.manager.work() => worked,
            never = attend => match never {},
            never = local_state::tend(&handle.stores, |task| handle.group.has_moved_away(task)) => match never {},
            never = publish_metrics(&handle) => match never {},
            never = keep_purging => match never {},
            never = backlog::hold_input_back(&handle.tasks) => match never {},
        };
        handle.app.shutdown.begin();
        let attended = attending.as_mut().output_mut().map_or(Ok(()), |outcome| outcome.clone());
        // If the group's loop has failed, as when this instance does not match the others, even a static
        // member must leave: it may be the leader.
        handle.app.shutdown.hands_over.fetch_or(attended.is_err(), Ordering::Relaxed);
        *fault = attended.and(worked).err().inspect(|error| tracing::error!("stopping: {error}"));
        // Wait for a handover only after a clean end. Otherwise this instance's report in the control
        // topic keeps naming its tasks, so that their next owner settles its open transaction.
        let assignment = handle.group.assignment.borrow().clone();
        if handle.app.shutdown.is_leaving()
            && assignment.term.is_some()
            && assignment.busy.is_empty()
            && timeout(HANDOVER_PATIENCE, attending.as_mut()).await.is_err()
        {
            tracing::warn!("leaving the group before the others have taken the tasks");
        }
        drop(attending);
        // A purge that is under way must end while this instance is still in the group.
        purging.await;
        self.shut_down().await
    }

    async fn shut_down(mut self) -> Result<()> {
        let save = async {
            let saved = self.manager.close().await;
            let globals = match self.globals.join_next().await.transpose() {
                Ok(Some(globals)) => globals.close().await,
                ended => ended.map(drop).map_err(crashed),
            };
            self.handle.stores.disk.close().await;
            globals.and(saved)
        };
        let member = self.membership.borrow().clone();
        let Some(member) = member else { return save.await };
        // An instance that hands its tasks over leaves while it saves. One that keeps them saves first,
        // so that its session does not expire meanwhile.
        if self.handle.app.shutdown.is_leaving() {
            return tokio::join!(save, member.leave(true)).0;
        }
        let saved = save.await;
        member.leave(false).await;
        saved
    }
}

#[cfg(feature = "metrics")]
use super::gauges::sample as publish_metrics;

#[cfg(not(feature = "metrics"))]
async fn publish_metrics(_: &Handle) -> Infallible {
    std::future::pending().await
}
