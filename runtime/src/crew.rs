//! Does the instance's duties, in one round after another, and keeps each task's stores in between.
//!
//! Every fault that is not fatal has the same cure. The round ends, what is uncommitted is dropped,
//! and the next round takes the tasks over from what the broker says was committed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::Future;
use std::sync::Arc;

use millbeck_core::{ErrorKind, TaskId};
use millbeck_stores::TaskState;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::actor::Local;
use crate::checkpoint::{Budget, Checkpoints};
use crate::cluster::{Result, evicted, is_transient};
use crate::copies;
use crate::group::{Membership, Term};
use crate::instance::Instance;
use crate::retry::Backoff;
use crate::round::{Event, Order, Role, Round, Trouble, crashed};
use crate::topics::Topics;

pub(crate) struct Crew {
    instance: Arc<Instance>,
    membership: Membership,
    /// The open stores that no actor or standby has at present.
    idle: BTreeMap<TaskId, Local>,
    /// The tasks whose files are being closed, and so cannot be opened yet.
    closing: BTreeSet<TaskId>,
    closers: JoinSet<(TaskId, Result<()>)>,
    /// For the tasks that are restarted, by the error policy or for a damaged file.
    restarts: HashMap<TaskId, Backoff>,
}

impl Crew {
    pub fn new(instance: Arc<Instance>, membership: Membership) -> Self {
        let (idle, closing, closers, restarts) = Default::default();
        Self { instance, membership, idle, closing, closers, restarts }
    }

    /// Works until the application is closing, or an error that does not pass.
    pub async fn work(&mut self) -> Result<()> {
        let mut backoff = Backoff::default();
        while !self.instance.is_closing() {
            match self.round().await {
                Err(error) if is_transient(&error) && !self.instance.is_closing() => {
                    tracing::warn!("going back to the last commit: {error}");
                    let until = backoff.pause(&self.instance.config);
                    unless_closed(&self.instance, sleep_until(until)).await;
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

    /// Looks at the topics, waits for a term unless it is a shadow, and connects. `None` if the term
    /// ends meanwhile.
    async fn start_round(&mut self) -> Result<Option<(Option<Term>, Round)>> {
        let Instance { cluster, topology, config, duties, .. } = &*self.instance;
        // Before the look: a shadow's term comes only once its topics have been created.
        let (shadow, known) = (duties.borrow().shadow, self.instance.topics.borrow().clone());
        let topics = Arc::new(Topics::look(&**cluster, topology, config, Some(&known)).await?);
        self.instance.topics.send_replace(topics.clone());
        if shadow {
            return Ok(Some((None, Round::start(&self.instance, None).await?)));
        }
        topics.expect_all()?;
        let mut duties = duties.subscribe();
        let term = duties.wait_for(|duties| duties.term.is_some()).await.map(|it| it.term.clone());
        let member = self.membership.borrow().clone();
        let (Ok(Some(term)), Some(member)) = (term, member) else { return Ok(None) };
        tokio::select! {
            round = Round::start(&self.instance, Some((&*member, &term))) => Ok(Some((Some(term.clone()), round?))),
            _ = duties.wait_for(|duties| duties.term.as_ref() != Some(&term)) => Ok(None),
        }
    }

    async fn round(&mut self) -> Result<()> {
        let instance = self.instance.clone();
        let started = unless_closed(&instance, self.start_round()).await.transpose()?.flatten();
        let Some((term, mut round)) = started else { return Ok(()) };
        let topics = instance.topics.borrow().clone();
        let mut planned_end = std::pin::pin!(async {
            tokio::select! {
                () = instance.closed() => Ok(()),
                changed = topics.changed(&instance) => changed,
            }
        });
        let (mut order, mut troubles, mut duties) =
            (Order::Run, Vec::new(), instance.duties.subscribe());
        loop {
            if order < Order::Abandon && !duties.borrow_and_update().are_under(term.as_ref()) {
                order = Order::Abandon;
                // With no work in doubt, it has been idle or has handed over.
                let lost = term.iter().filter(|_| !duties.borrow().busy.is_empty());
                troubles.extend(lost.map(|term| (None, evicted(&term.member_id).into())));
            } else if order == Order::Run {
                self.assign(&mut round, term.as_ref());
            }
            round.order(order);
            let trouble = tokio::select! {
                event = round.next() => match event {
                    Event::Trouble(trouble) => Some(trouble),
                    Event::Returned { task, local, settled } => {
                        self.idle.insert(task, *local);
                        order = if settled || order > Order::Run { order } else { Order::Abort };
                        None
                    }
                    Event::Over => break,
                },
                _ = duties.changed(), if order < Order::Abandon => None,
                Some(closed) = self.closers.join_next() => {
                    let closed = closed.map_err(crashed).and_then(|(task, closed)| {
                        self.closing.remove(&task);
                        closed
                    });
                    closed.err().map(|error| (None, error.into()))
                }
                ended = &mut planned_end, if order == Order::Run => {
                    order = Order::Finish;
                    // After a fatal change of the topics, records read since could be in the wrong place.
                    ended.err().map(|error| (None, error.into()))
                }
            };
            if let Some(trouble) = trouble {
                troubles.push(trouble);
                order = order.max(Order::Abort);
            }
        }
        if order == Order::Finish {
            instance.duties.send_modify(|duties| duties.busy.clear());
        } else if !duties.borrow().busy.is_empty() {
            instance.count(|stats| stats.rollbacks += 1);
        }
        self.judge(troubles).await
    }

    /// Starts and stops workers, to match the duties.
    fn assign(&mut self, round: &mut Round, term: Option<&Term>) {
        let (instance, layout) = (self.instance.clone(), self.instance.layout());
        let mut duties = None;
        // In one step, so that no task's lock is let go between our seeing it and its start.
        instance.duties.send_if_modified(|now| {
            if !now.are_under(term) {
                return false;
            }
            // What an earlier round had in doubt was settled by the start of this one.
            let before = now.busy.clone();
            now.busy.retain(|&task| round.role(task) == Some(Role::Active));
            now.busy.extend(&now.active);
            duties.insert(now.clone()).busy != before
        });
        let Some(duties) = duties else { return };
        let wanted = |task| match () {
            () if !layout.has(task) => None,
            () if duties.active.contains(&task) => Some(Role::Active),
            () => duties.standby.contains(&task).then_some(Role::Standby),
        };
        round.dismiss(|task, role| {
            wanted(task) == Some(role) || (role == Role::Standby && duties.coming.contains(&task))
        });
        let here = duties.active.union(&duties.standby).copied().filter(|&task| layout.has(task));
        let budget = Budget::of_task(&instance.config, &instance.topology, &layout, here.clone());
        instance.task_budget.send_replace(budget);
        for (task, role) in here.filter_map(|task| Some((task, wanted(task)?))) {
            if round.role(task).is_none() && !self.closing.contains(&task) {
                let local = self.idle.remove(&task).unwrap_or_else(|| self.new_local(task));
                let pause = self.restarts.get(&task).and_then(|backoff| backoff.until);
                round.hire(task, role, local, pause.filter(|&until| until > Instant::now()));
            }
        }
        if duties.planned && !instance.is_closing() {
            self.close_idle(|task| !duties.coming.contains(&task));
        }
    }

    fn new_local(&self, task: TaskId) -> Local {
        let Instance { topology, config, .. } = &*self.instance;
        let stores = topology.sub_topologies()[task.sub_topology as usize].stores.iter();
        Local {
            state: TaskState::new(stores.map(|store| store.spec(&config.task, task.partition))),
            checkpoints: Checkpoints::new(self.instance.clone(), Some(task)),
            latest: HashMap::new(),
        }
    }

    fn close_idle(&mut self, unwanted: impl Fn(TaskId) -> bool) {
        for task in Vec::from_iter(self.idle.keys().copied().filter(|&it| unwanted(it))) {
            let Some(Local { state, checkpoints, .. }) = self.idle.remove(&task) else { continue };
            copies::park(&self.instance, task, &state);
            self.closing.insert(task);
            self.closers
                .spawn(async move { (task, checkpoints.close(state).await) }.in_current_span());
        }
    }

    /// The first fatal error, or else the first transient one. A task that is restarted pauses by
    /// itself, and is no reason for the others to.
    async fn judge(&mut self, troubles: Vec<Trouble>) -> Result<()> {
        let mut outcome = Ok(());
        for (task, mut failure) in troubles {
            let local = task.and_then(|task| self.idle.get_mut(&task));
            if let Some(local) = local.filter(|_| failure.error.kind() == ErrorKind::Storage) {
                failure.restart = local.checkpoints.discard_if_damaged(&mut local.state).await;
            }
            match task.filter(|_| failure.restart) {
                Some(task) => {
                    tracing::warn!("restarting a task: {}", failure.error);
                    self.restarts.entry(task).or_default().pause(&self.instance.config);
                }
                None if is_transient(&failure.error) => outcome = outcome.and(Err(failure.error)),
                None => return Err(failure.error),
            }
        }
        outcome
    }
}

async fn unless_closed<T>(instance: &Instance, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = instance.closed() => None,
        done = work => Some(done),
    }
}
