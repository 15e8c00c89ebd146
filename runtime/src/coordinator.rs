//! An instance's life: it holds a seat in the group, claims tasks, and runs one round after another.
//!
//! Every fault that is not fatal has the same cure. The round ends, what is uncommitted is dropped,
//! and the next round takes the tasks over from what the broker says was committed.

use std::collections::HashMap;
use std::future::Future;
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TaskId};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use crate::actor::Local;
use crate::backoff::Backoff;
use crate::blocking::thread_gone;
use crate::cluster::{Member, Result, evicted, is_transient};
use crate::config::Config;
use crate::globals::Globals;
use crate::instance::Instance;
use crate::layout::control_topic;
use crate::ownership::Ownership;
use crate::round::{Clients, Order, Round, Trouble, crashed};
use crate::topics::{self, Topics};

pub(crate) struct Coordinator {
    instance: Arc<Instance>,
    member: Arc<dyn Member>,
    topics: Arc<Topics>,
    globals: JoinSet<Globals>,
    ownership: Option<Ownership>,
    locals: HashMap<TaskId, Local>,
    /// For the tasks that are restarted, by the error policy or for a damaged file.
    restarts: HashMap<TaskId, Backoff>,
    /// Whether the last round ended with all its work committed.
    clean: bool,
}

/// Ends, with the reason, when the instance stops being `member_id`.
async fn unseated(member: &dyn Member, member_id: &str) -> Error {
    let mut seat = member.seat();
    match seat
        .wait_for(|seat| seat.fault.is_some() || seat.member_id.as_deref() != Some(member_id))
        .await
    {
        Ok(seat) => seat.fault.clone().unwrap_or_else(|| evicted(member_id)),
        Err(_) => thread_gone(),
    }
}

impl Coordinator {
    pub fn new(instance: Arc<Instance>, member: Arc<dyn Member>, topics: Topics) -> Self {
        let (topics, locals, restarts) = (Arc::new(topics), HashMap::new(), HashMap::new());
        let globals = JoinSet::new();
        Self { instance, member, topics, globals, ownership: None, locals, restarts, clean: true }
    }

    /// Runs until the application is closed or fails, and then shuts it down within its timeout.
    pub async fn run(mut self) -> Result<()> {
        let (limit, instance) = (self.instance.config.close_timeout, self.instance.clone());
        let globals = Globals::new(instance.clone(), self.topics.clone());
        self.globals.spawn(globals.run().in_current_span());
        let too_late = || {
            Error::new(
                ErrorKind::Unavailable,
                format!("the application did not close within {limit:?}"),
            )
            .advise("Nothing is lost: what was not committed is processed again at the next start")
        };
        let deadline = async {
            instance.closed().await;
            sleep(limit).await;
        };
        let mut deadline = std::pin::pin!(deadline);
        let outcome = tokio::select! {
            outcome = self.work() => outcome,
            () = &mut deadline => return Err(too_late()),
        };
        if let Err(error) = &outcome {
            tracing::error!("stopping: {error}");
        }
        instance.close();
        let shut_down = tokio::select! {
            shut_down = self.shut_down() => Some(shut_down),
            () = deadline => None,
        };
        outcome.and(shut_down.unwrap_or_else(|| Err(too_late())))
    }

    async fn work(&mut self) -> Result<()> {
        let mut backoff = None;
        loop {
            let outcome = self.round().await;
            match outcome {
                Err(error) if is_transient(&error) && !self.instance.is_closing() => {
                    tracing::warn!("going back to the last commit: {error}");
                    let until =
                        backoff.insert(Backoff::after(backoff, &self.instance.config)).until;
                    if unless_closed(&self.instance, tokio::time::sleep_until(until))
                        .await
                        .is_none()
                    {
                        return Ok(());
                    }
                }
                Ok(()) if !self.instance.is_closing() => {}
                outcome => return outcome,
            }
        }
    }

    /// Gets tasks, and runs them until there is a reason to stop.
    async fn round(&mut self) -> Result<()> {
        let instance = self.instance.clone();
        let Some(clients) = unless_closed(&instance, self.prepare()).await.transpose()?.flatten()
        else {
            return Ok(());
        };
        let Self { instance, member, topics, ownership: Some(ownership), locals, restarts, .. } =
            self
        else {
            return Ok(());
        };
        let (tasks, member_id, wanted) =
            (ownership.held.clone(), ownership.member_id.clone(), topics.layout.tasks());
        tracing::info!(
            "running the tasks {}",
            tasks.iter().map(TaskId::to_string).collect::<Vec<_>>().join(", ")
        );
        let not_before = |task| {
            restarts.get(&task).map(|backoff| backoff.until).filter(|&until| until > Instant::now())
        };
        let mut round = Round::start(instance, topics, ownership, clients, locals, not_before);

        let mut troubles: Vec<Trouble> = Vec::new();
        let planned = async {
            tokio::select! {
                () = instance.closed() => (Order::Finish, Ok(())),
                grown = ownership.grow(&wanted) => (Order::Finish, grown),
                // The change may be fatal, and records read since could be in the wrong place.
                changed = topics.changed(instance) => (Order::Abort, changed),
                never = topics::purge(instance, &tasks) => match never {},
            }
        };
        let (mut planned, mut unseated) =
            (std::pin::pin!(planned), std::pin::pin!(unseated(&**member, &member_id)));
        let mut order = Order::Run;
        loop {
            let (next, outcome) = tokio::select! {
                trouble = round.next_trouble() => match trouble {
                    Some(trouble) => {
                        troubles.push(trouble);
                        (Order::Abort, Ok(()))
                    }
                    None => break,
                },
                error = &mut unseated, if order < Order::Abandon => (Order::Abandon, Err(error)),
                reason = &mut planned, if order == Order::Run => reason,
            };
            troubles.extend(outcome.err().map(|error| (None, error.into())));
            order = order.max(next);
            round.order(order);
        }
        locals.extend(round.into_locals());
        self.clean = order == Order::Finish && troubles.is_empty();
        if !troubles.is_empty() {
            instance.count(|stats| stats.rollbacks += 1);
        }
        for (task, failure) in &mut troubles {
            let local = task.and_then(|task| locals.get_mut(&task));
            if let Some(local) = local.filter(|_| failure.error.kind() == ErrorKind::Storage) {
                failure.restart = local.checkpoints.discard_if_damaged(&mut local.state).await;
            }
        }
        judge(troubles, restarts, &instance.config)
    }

    /// Looks at the topics and the seat, and waits until the instance has tasks. `None` asks to be
    /// called again, because one of those has changed meanwhile.
    async fn prepare(&mut self) -> Result<Option<Clients>> {
        let (instance, member) = (&self.instance, &self.member);
        let topics = Topics::prepare(
            &*instance.cluster,
            &instance.topology,
            &instance.config,
            Some(&self.topics),
        )
        .await?;
        instance.layout.send_replace(topics.layout.clone());
        let control_id = topics.info(&control_topic(&instance.config)).map_or(0, |info| info.id);
        let wanted = topics.layout.tasks();
        self.topics = Arc::new(topics);

        let seat = member
            .seat()
            .wait_for(|seat| seat.member_id.is_some() || seat.fault.is_some())
            .await
            .map(|seat| seat.clone());
        let seat = seat.map_err(|_| thread_gone())?;
        let member_id = seat
            .member_id
            .filter(|_| seat.fault.is_none())
            .ok_or_else(|| seat.fault.unwrap_or_else(thread_gone))?;
        let kept = self.ownership.take().filter(|old| old.member_id == member_id);
        let ownership = self.ownership.insert(kept.unwrap_or_else(|| {
            Ownership::new(instance.clone(), member.clone(), member_id.clone())
        }));
        ownership.use_control_topic(control_id);
        ownership.held.retain(|task| wanted.contains(task));

        let connect = async {
            if ownership.held.is_empty() {
                tokio::select! {
                    grown = ownership.grow(&wanted) => grown?,
                    changed = self.topics.changed(instance) => return changed.map(|()| None),
                }
            }
            Clients::connect(instance, &**member, ownership).await.map(Some)
        };
        let clients = tokio::select! {
            clients = connect => clients?,
            _ = unseated(&**member, &member_id) => None,
        };
        if clients.is_some() {
            let held = self.ownership.as_ref().map(|ownership| &ownership.held);
            let gone: Vec<Local> = self
                .locals
                .extract_if(|task, _| !held.is_some_and(|held| held.contains(task)))
                .map(|(_, local)| local)
                .collect();
            close_all(gone).await?;
        }
        Ok(clients)
    }

    async fn shut_down(mut self) -> Result<()> {
        let saved = close_all(std::mem::take(&mut self.locals).into_values()).await;
        let globals = match self.globals.join_next().await.transpose() {
            Ok(Some(globals)) => globals.close().await,
            ended => ended.map(drop).map_err(crashed),
        };
        self.instance.disk.close().await;
        // After an unclean end the report stays, so that the next owner settles our transaction.
        if let Some(ownership) = self.ownership.take().filter(|_| self.clean) {
            let released =
                tokio::time::timeout(self.instance.config.request_timeout(), ownership.release())
                    .await;
            if !matches!(released, Ok(Ok(()))) {
                tracing::warn!(
                    "could not withdraw from the control topic; the next owner will tidy up"
                );
            }
        }
        self.member.leave().await;
        globals.and(saved)
    }
}

async fn unless_closed<T>(instance: &Instance, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = instance.closed() => None,
        done = work => Some(done),
    }
}

/// Checkpoints and closes every file, even if one fails.
async fn close_all(locals: impl IntoIterator<Item = Local>) -> Result<()> {
    let closing =
        locals.into_iter().map(|Local { state, checkpoints, .. }| checkpoints.close(state));
    futures::future::join_all(closing).await.into_iter().collect()
}

/// The first fatal error, or else the first transient one. A task that is restarted pauses by
/// itself, and is no reason for the others to.
fn judge(
    troubles: Vec<Trouble>,
    restarts: &mut HashMap<TaskId, Backoff>,
    config: &Config,
) -> Result<()> {
    let mut outcome = Ok(());
    for (task, failure) in troubles {
        match task.filter(|_| failure.restart) {
            Some(task) => {
                tracing::warn!("restarting a task: {}", failure.error);
                restarts.insert(task, Backoff::after(restarts.get(&task).copied(), config));
            }
            None if is_transient(&failure.error) => outcome = outcome.and(Err(failure.error)),
            None => return Err(failure.error),
        }
    }
    outcome
}
