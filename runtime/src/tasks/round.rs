//! A round: the time from one start or fault to the next. A round has one committer and one set of Kafka
//! clients, while actors and standbys (its *workers*) come and go.
//!
//! - The *committer* owns the producer, and commits the work of all tasks. An *actor* runs one active task.
//! - A `Term` has the member id and the transactional id that the instance works under.
//! - A *shadow* is an instance outside the consumer group, which only keeps standbys.
//! - The *roster* has an entry for each instance in the group.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use futures::FutureExt;
use millbeck_core::TaskId;
use millbeck_processor::store::Backing;
use millbeck_processor::task::Failure;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use crate::base::blocking::crashed;
use crate::base::stop::{StopMode, request_stop, stop_requested};
use crate::cluster::{Member, ProducerSpec, Purpose, Result};
use crate::commit::committer::Committer;
use crate::group::Term;
use crate::state::live_tasks::Role;
use crate::state::local_state;
use crate::tasks::actor::{OpenStores, RoundResources};
use crate::tasks::event_time::Looks;
use crate::tasks::{TaskContext, actor, standby};

const COMMITTER_INBOX: usize = 2;

/// A failure during a round, with the task that it occurred in, if any.
pub(crate) type RoundFailure = (Option<TaskId>, Failure);

pub(crate) enum Event {
    Failed(RoundFailure),
    /// An actor or a standby has ended, and gives its stores back. `settled` is false if some of its work
    /// is not known to be committed, and then the round must end.
    Returned {
        task: TaskId,
        local: Box<OpenStores>,
        settled: bool,
    },
    /// The committer and all workers have ended.
    Over,
}

/// The running parts of one round. Dropping it cancels them.
pub(crate) struct Round {
    resources: Arc<RoundResources>,
    stop_mode: watch::Sender<StopMode>,
    committer: JoinSet<Result<()>>,
    /// Runs `Looks::serve`, which asks the broker how far event time has got. Ends only if it panics.
    looker: JoinSet<Infallible>,
    workers: JoinSet<Event>,
    /// Each worker's role, and the channel that stops that worker alone.
    roles: BTreeMap<TaskId, (Role, watch::Sender<StopMode>)>,
    failures: mpsc::UnboundedReceiver<(TaskId, Failure)>,
}

impl Round {
    /// Creates the Kafka clients and starts the committer. A shadow passes no `membership_state`, and
    /// gets no committer. The clients are new each time, so that nothing of an earlier round lingers.
    pub async fn start(
        context: &Arc<TaskContext>,
        membership_state: Option<(&dyn Member, &Term)>,
    ) -> Result<Self> {
        let (cluster, topics) = (&context.app.cluster, context.app.topics.borrow().clone());
        let mut stores = context.app.topology.sub_topologies().iter().flat_map(|sub| &sub.stores);
        let tracks = stores.any(|store| matches!(store.backing, Backing::Changelog(_)));
        let (to_committer, inbox) = mpsc::channel(COMMITTER_INBOX);
        let started = async {
            let Some((member, term)) = membership_state else { return Ok(None) };
            cluster.confirm_member(&term.member_id).await?;
            let transactional_id = term.transactional_id.clone();
            let max_batch_bytes = topics.max_batch_bytes(&context.app.topology);
            let internal_topics =
                topics.plan.internal.iter().map(|it| it.spec.name.clone()).collect();
            let spec = ProducerSpec {
                transactional_id,
                tracks,
                control: false,
                max_batch_bytes,
                internal_topics,
            };
            // Initializing the producer settles the previous round's transaction. That must happen before
            // any task fetches its committed offsets.
            let producer = member.producer(spec).await?;
            Ok(Some(Committer::new(
                context.group.clone(),
                context.commit_wanted.clone(),
                producer,
                term.member_id.clone(),
                inbox,
            )))
        };
        // Size the consumers for twice this instance's even share of the partitions. If they get more,
        // they still keep within their memory budget.
        let (tasks, peers) = (topics.plan.tasks(), context.group.roster.borrow().len());
        let likely = |all: usize| all.min((2 * all).div_ceil(peers.max(1)));
        let inputs = tasks.iter().flat_map(|&task| topics.plan.inputs_of(task)).count();
        let abreast = topics.plan.reads_abreast(&context.app.topology);
        let (started, input, changelogs) = tokio::try_join!(
            started,
            cluster.consumer(Purpose::Input { abreast }, likely(inputs)),
            cluster.consumer(Purpose::Restore, likely(tasks.len())),
        )?;

        let (stop_mode, mut committer) = (watch::Sender::new(StopMode::Run), JoinSet::new());
        match started {
            Some(started) => committer.spawn(started.run(stop_mode.subscribe()).in_current_span()),
            // A round lasts at least as long as its committer, so a shadow needs a stand-in for one.
            None => {
                committer.spawn(stop_requested(stop_mode.subscribe(), StopMode::Finish).map(Ok))
            }
        };
        let (reporter, failures) = mpsc::unbounded_channel();
        let (context, looks, mut looker) = (context.clone(), Looks::default(), JoinSet::new());
        looker.spawn(looks.clone().serve(context.clone(), topics.plan.clone()).in_current_span());
        let resources = RoundResources {
            writers: topics.writers_hash(&context.app.topology),
            member_id: membership_state.map(|it| it.1.member_id.clone()).unwrap_or_default(),
            context,
            topics,
            input,
            changelogs,
            looks,
            committer: to_committer,
            failures: reporter,
        };
        let (resources, workers, roles) = (Arc::new(resources), JoinSet::new(), BTreeMap::new());
        Ok(Self { resources, stop_mode, committer, looker, workers, roles, failures })
    }

    pub fn role(&self, task: TaskId) -> Option<Role> {
        self.roles.get(&task).map(|&(role, _)| role)
    }

    /// Starts an actor or a standby for a task that has neither.
    pub fn spawn(
        &mut self,
        task: TaskId,
        role: Role,
        mut local: OpenStores,
        not_before: Option<Instant>,
    ) {
        let (resources, (sender, stop_mode)) =
            (self.resources.clone(), watch::channel(StopMode::Run));
        self.roles.insert(task, (role, sender));
        let work = async move {
            tracing::info!("starting as {role:?}");
            let (local, settled) = match role {
                Role::Active => {
                    actor::run(resources.clone(), task, local, stop_mode, not_before).await
                }
                Role::Standby => {
                    standby::run(&resources, task, &mut local, stop_mode).await;
                    (local, true)
                }
            };
            local_state::note(&resources.context.stores, task, &local.state, false);
            Event::Returned { task, local: Box::new(local), settled }
        };
        self.workers.spawn(work.instrument(tracing::info_span!("task", id = %task)));
    }

    /// Asks the workers that are not `wanted` to finish, while the others go on.
    pub fn dismiss(&self, wanted: impl Fn(TaskId, Role) -> bool) {
        let unwanted = self.roles.iter().filter(|&(&task, &(role, _))| !wanted(task, role));
        unwanted.for_each(|(_, (_, stop_mode))| request_stop(stop_mode, StopMode::Finish));
    }

    pub fn request_stop(&self, mode: StopMode) {
        request_stop(&self.stop_mode, mode);
        self.roles.values().for_each(|(_, stop_mode)| request_stop(stop_mode, mode));
    }

    pub async fn next(&mut self) -> Event {
        loop {
            let over = self.committer.is_empty() && self.workers.is_empty();
            tokio::select! {
                biased;
                Some((task, failure)) = self.failures.recv() => return Event::Failed((Some(task), failure)),
                Some(ended) = self.committer.join_next() => if let Err(error) = ended.map_err(crashed).flatten() {
                    return Event::Failed((None, error.into()));
                },
                Some(Err(cause)) = self.looker.join_next() => return Event::Failed((None, crashed(cause).into())),
                Some(ended) = self.workers.join_next() => {
                    if let Ok(Event::Returned { task, .. }) = &ended {
                        self.roles.remove(task);
                    }
                    return ended.unwrap_or_else(|cause| Event::Failed((None, crashed(cause).into())));
                }
                () = std::future::ready(()), if over => return Event::Over,
            }
        }
    }
}
