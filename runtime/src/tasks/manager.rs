//! The `TaskManager`, which runs the instance's `Assignment` in one round after another, and keeps each
//! task's stores open between rounds.
//!
//! Every fault that is not fatal is handled in the same way. The round ends, uncommitted work is dropped,
//! and the next round takes the tasks over from what the broker says was committed.
//!
//! - A *round* is the life of one set of Kafka clients and of the tasks that use them. In it, an *actor* (a
//!   tokio task) runs each active task.
//! - The `Assignment` lists the tasks that this instance should run or keep standbys of. A task that is
//!   *busy* may have work whose outcome is unknown, so no other instance may take it yet.
//! - A *term* is the time for which the instance keeps one member id in the consumer group.
//! - A *shadow* is an instance outside the group, which only keeps standbys.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::Future;
use std::sync::Arc;

use millbeck_core::{ErrorKind, TaskId};
use millbeck_stores::TaskState;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::base::blocking::crashed;
use crate::base::stop::StopMode;
use crate::clients::retry::Restarts;
use crate::cluster::{Result, evicted, is_transient};
use crate::group::{Membership, Term};
use crate::state::checkpoint::{Budget, Checkpoints};
use crate::state::live_tasks::Role;
use crate::state::local_state;
use crate::tasks::TaskContext;
use crate::tasks::actor::OpenStores;
use crate::tasks::round::{Event, Round, RoundFailure};
use crate::topics::{AppContext, Topics, partitioning};

pub(crate) struct TaskManager {
    context: Arc<TaskContext>,
    membership: Membership,
    /// The open stores that no actor or standby has at present.
    idle: BTreeMap<TaskId, OpenStores>,
    /// The tasks whose files are being closed, and so cannot be opened yet.
    closing: BTreeSet<TaskId>,
    closers: JoinSet<(TaskId, Result<()>)>,
    /// The backoff of each task that has been restarted, by the error policy or because of a damaged
    /// file.
    restarts: HashMap<TaskId, Restarts>,
}

impl TaskManager {
    pub fn new(context: Arc<TaskContext>, membership: Membership) -> Self {
        let (idle, closing, closers, restarts) = Default::default();
        Self { context, membership, idle, closing, closers, restarts }
    }

    /// Runs rounds until the application begins to close or a fatal error occurs.
    pub async fn work(&mut self) -> Result<()> {
        let mut restarts = Restarts::default();
        while !self.context.app.shutdown.has_begun() {
            match self.round().await {
                Err(error) if is_transient(&error) && !self.context.app.shutdown.has_begun() => {
                    tracing::warn!("going back to the last commit: {error}");
                    let until = restarts.schedule(&self.context.app.config);
                    unless_closed(&self.context, sleep_until(until)).await;
                }
                // Instances that close together start rebalances, which can refuse a last commit.
                Err(error) if error.kind() == ErrorKind::Fenced => {
                    tracing::warn!("leaving what is uncommitted to the next owner: {error}");
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Checkpoints and closes every file, even if one fails.
    pub async fn close(&mut self) -> Result<()> {
        self.close_idle(|_| true);
        let mut outcome = Ok(());
        while let Some(closed) = self.closers.join_next().await {
            outcome = outcome.and(closed.map_err(crashed).and_then(|(_, closed)| closed));
        }
        outcome
    }

    /// Refreshes the topics' metadata, waits for a `Term` (a membership of the group) unless the instance
    /// is a shadow, and starts a round. Returns `None` if the term ends meanwhile.
    async fn start_round(&mut self) -> Result<Option<(Option<Term>, Round)>> {
        let (AppContext { cluster, topology, config, .. }, assignment) =
            (&*self.context.app, &self.context.group.assignment);
        // Read `shadow` before the topics. A shadow gets its term only after its topics have been
        // created, so if it is no longer a shadow here, the metadata will include them.
        let (shadow, known) =
            (assignment.borrow().shadow, self.context.app.topics.borrow().clone());
        let topics = Arc::new(Topics::look(&**cluster, topology, config, Some(&known)).await?);
        self.context.app.topics.send_replace(topics.clone());
        if shadow {
            return Ok(Some((None, Round::start(&self.context, None).await?)));
        }
        topics.expect_all()?;
        let mut assignment = assignment.subscribe();
        let term = assignment
            .wait_for(|assignment| assignment.term.is_some())
            .await
            .map(|it| it.term.clone());
        let member = self.membership.borrow().clone();
        let (Ok(Some(term)), Some(member)) = (term, member) else { return Ok(None) };
        tokio::select! {
            round = Round::start(&self.context, Some((&*member, &term))) => Ok(Some((Some(term.clone()), round?))),
            _ = assignment.wait_for(|assignment| assignment.term.as_ref() != Some(&term)) => Ok(None),
        }
    }

    /// Runs one round, until the instance closes, the topics change, the term ends or something fails.
    async fn round(&mut self) -> Result<()> {
        let context = self.context.clone();
        let started = unless_closed(&context, self.start_round()).await.transpose()?.flatten();
        let Some((term, mut round)) = started else { return Ok(()) };
        let topics = context.app.topics.borrow().clone();
        let mut planned_end = std::pin::pin!(async {
            tokio::select! {
                () = context.app.shutdown.begun() => Ok(()),
                changed = topics.changed(&context.app) => changed,
            }
        });
        let (mut stop_mode, mut failures, mut assignment) =
            (StopMode::Run, Vec::new(), context.group.assignment.subscribe());
        loop {
            if stop_mode < StopMode::Abandon
                && !assignment.borrow_and_update().is_for(term.as_ref())
            {
                stop_mode = StopMode::Abandon;
                // Losing the term is an error only if some task has work whose outcome is unknown.
                // Otherwise the instance was idle or had handed its tasks over.
                let lost = term.iter().filter(|_| !assignment.borrow().busy.is_empty());
                failures.extend(lost.map(|term| (None, evicted(&term.member_id).into())));
            } else if stop_mode == StopMode::Run {
                self.assign(&mut round, term.as_ref());
            }
            round.request_stop(stop_mode);
            let failure = tokio::select! {
                event = round.next() => match event {
                    Event::Failed(failure) => Some(failure),
                    Event::Returned { task, local, settled } => {
                        self.idle.insert(task, *local);
                        stop_mode = if settled || stop_mode > StopMode::Run { stop_mode } else { StopMode::Abort };
                        None
                    }
                    Event::Over => break,
                },
                _ = assignment.changed(), if stop_mode < StopMode::Abandon => None,
                Some(closed) = self.closers.join_next() => {
                    let closed = closed.map_err(crashed).and_then(|(task, closed)| {
                        self.closing.remove(&task);
                        closed
                    });
                    closed.err().map(|error| (None, error.into()))
                }
                ended = &mut planned_end, if stop_mode == StopMode::Run => {
                    stop_mode = StopMode::Finish;
                    // A fatal change of the topics aborts instead of committing: records read since the
                    // change could be in the wrong place.
                    ended.err().map(|error| (None, error.into()))
                }
            };
            if let Some(failure) = failure {
                failures.push(failure);
                stop_mode = stop_mode.max(StopMode::Abort);
            }
        }
        if stop_mode == StopMode::Finish {
            context.group.assignment.send_modify(|assignment| assignment.busy.clear());
        } else if !assignment.borrow().busy.is_empty() {
            context.app.counters.update(|stats| stats.rollbacks += 1);
        }
        self.outcome_of(failures).await
    }

    /// Starts and stops actors and standbys to match the assignment.
    fn assign(&mut self, round: &mut Round, term: Option<&Term>) {
        let (context, topic_plan) = (self.context.clone(), self.context.app.topic_plan());
        let mut assignment = None;
        // Read the active tasks and mark them busy in one step, so that the group cannot release a task's
        // lock between our seeing the task and starting it.
        context.group.assignment.send_if_modified(|now| {
            if !now.is_for(term) {
                return false;
            }
            // Starting this round settled any transaction of an earlier one, so only tasks that are
            // active now stay busy.
            let before = now.busy.clone();
            now.busy.retain(|&task| round.role(task) == Some(Role::Active));
            now.busy.extend(&now.active);
            assignment.insert(now.clone()).busy != before
        });
        let Some(assignment) = assignment else { return };
        let wanted = |task| match () {
            () if !topic_plan.has(task) => None,
            () if assignment.active.contains(&task) => Some(Role::Active),
            () => assignment.standby.contains(&task).then_some(Role::Standby),
        };
        round.dismiss(|task, role| {
            wanted(task) == Some(role)
                || (role == Role::Standby && assignment.coming.contains(&task))
        });
        let here = assignment
            .active
            .union(&assignment.standby)
            .copied()
            .filter(|&task| topic_plan.has(task));
        let budget =
            Budget::of_task(&context.app.config, &context.app.topology, &topic_plan, here.clone());
        context.stores.task_budget.send_replace(budget);
        for (task, role) in here.filter_map(|task| Some((task, wanted(task)?))) {
            if round.role(task).is_none() && !self.closing.contains(&task) {
                let local = self.idle.remove(&task).unwrap_or_else(|| self.new_local(task));
                let pause = self.restarts.get(&task).and_then(|it| it.not_before);
                round.spawn(task, role, local, pause.filter(|&until| until > Instant::now()));
            }
        }
        if assignment.planned && !context.app.shutdown.has_begun() {
            self.close_idle(|task| !assignment.coming.contains(&task));
        }
    }

    fn new_local(&self, task: TaskId) -> OpenStores {
        let AppContext { topology, config, .. } = &*self.context.app;
        let stores = topology.sub_topologies()[task.sub_topology as usize].stores.iter();
        OpenStores {
            state: TaskState::new(stores.map(|store| store.spec(&config.task, task.partition))),
            checkpoints: Checkpoints::new(self.context.stores.clone(), Some(task)),
            latest: HashMap::new(),
        }
    }

    fn close_idle(&mut self, unwanted: impl Fn(TaskId) -> bool) {
        for task in Vec::from_iter(self.idle.keys().copied().filter(|&it| unwanted(it))) {
            let Some(OpenStores { state, checkpoints, .. }) = self.idle.remove(&task) else {
                continue;
            };
            local_state::park(&self.context.stores, task, &state);
            self.closing.insert(task);
            self.closers
                .spawn(async move { (task, checkpoints.close(state).await) }.in_current_span());
        }
    }

    /// Turns a round's failures into its result: the first fatal error, or else the first transient one.
    /// A failure that restarts a task does not count, because that task backs off alone and the others
    /// need not wait.
    async fn outcome_of(&mut self, failures: Vec<RoundFailure>) -> Result<()> {
        let mut outcome = Ok(());
        for (task, mut failure) in failures {
            let local = task.and_then(|task| self.idle.get_mut(&task));
            if let Some(local) = local.filter(|_| failure.error.kind() == ErrorKind::Storage) {
                failure.restart = local.checkpoints.discard_if_damaged(&mut local.state).await;
            }
            match task.filter(|_| failure.restart) {
                Some(task) => {
                    tracing::warn!("restarting a task: {}", failure.error);
                    self.restarts.entry(task).or_default().schedule(&self.context.app.config);
                }
                None if is_transient(&failure.error) => outcome = outcome.and(Err(failure.error)),
                None if task.is_none() => return Err(failure.error),
                None => {
                    return Err(partitioning::root_cause(&self.context.app, failure.error).await);
                }
            }
        }
        outcome
    }
}

async fn unless_closed<T>(context: &TaskContext, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = context.app.shutdown.begun() => None,
        done = work => Some(done),
    }
}
