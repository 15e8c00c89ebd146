//! Membership of the consumer group, and which instance runs which task.
//!
//! librdkafka takes no custom assignor (confluentinc/librdkafka#2284), so the consumer group provides only
//! membership and fencing. The rest goes through the application's control topic: each member writes a report
//! of its tasks and lags, the leader turns the reports into a plan, and each member locks the tasks that the
//! plan gives it. The outcome for this instance is its [`Assignment`].
//!
//! - `member` is the loop that does all this, and `peers` is its view of the other members.
//! - `control_topic` reads and writes the topic, and `records` defines the records.
//! - `leader` writes the plans that `placement` computes.
//! - `lock` ensures that a task has at most one owner.
//! - `signature` tells whether two instances run compatible topologies.
//! - `losses` detects lost offsets and deleted internal topics.
//! - `hold`, `outsider` and `wiring` serve savepoints: a pause in writing, the records that ask for it and that bar
//!   instances during a restore, and how keys find their tasks.
//! - `metadata` is the public view of the instances and their tasks.
//!
//! Here *placement* means assigning tasks to instances. A *shadow* is an instance that stays outside the
//! group and only keeps standbys, until it is told to *go live*.

mod control_topic;
#[cfg(feature = "harness")]
pub(crate) mod fuzz;
mod hold;
mod leader;
mod lock;
pub(crate) mod losses;
mod member;
pub(crate) mod metadata;
mod outsider;
mod peers;
pub mod placement;
mod records;
mod signature;
pub(crate) mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, TaskId};
use tokio::sync::watch;
use tokio::time::timeout;

pub(crate) use self::control_topic::{check_not_restoring, inputs_read, read_reports};
use self::hold::Hold;
use self::losses::offsets::ReadBefore;
use self::member::GroupMember;
pub(crate) use self::outsider::Outsider;
pub(crate) use self::records::{QueryToken, Report};
pub(crate) use self::signature::TopologySignature;
use crate::base::blocking::thread_gone;
use crate::cluster::{Member, MembershipState, Result};
use crate::state::{StateContext, local_state};
use crate::topics::AppContext;

/// What this instance knows of its group.
pub(crate) struct GroupContext {
    pub app: Arc<AppContext>,
    /// The instance's local state, whose lags decide where tasks go.
    pub stores: Arc<StateContext>,
    pub assignment: watch::Sender<Assignment>,
    pub roster: watch::Sender<Roster>,
    /// The secret that other instances must send to query this one. `None` without `application.server`.
    pub query_token: Option<QueryToken>,
    pub hold: Hold,
    /// Whether a member runs a version that has no watermarks. The tasks must then commit only what that
    /// version can take over.
    pub has_old_version: watch::Sender<bool>,
    /// The input partitions that are known to have had a committed offset.
    read_before: watch::Sender<ReadBefore>,
    /// The entries of `read_before` that have been seen in the control topic.
    read_announced: watch::Sender<ReadBefore>,
}

impl GroupContext {
    /// With `shadow`, the instance starts outside the group, with a standby of every task whose state can
    /// be copied.
    pub fn new(stores: Arc<StateContext>, shadow: bool) -> Self {
        let app = stores.app.clone();
        let (subs, mut standby) = (app.topology.sub_topologies(), app.topic_plan().tasks());
        standby
            .retain(|task| shadow && local_state::can_be_copied(&subs[task.sub_topology as usize]));
        let assignment =
            watch::Sender::new(Assignment { shadow, standby, ..Assignment::default() });
        let query_token = app
            .config
            .server
            .as_ref()
            .map(|_| QueryToken(app.config.environment.fresh_uuid().to_string()));
        let (roster, hold, has_old_version, read_before, read_announced) = Default::default();
        Self {
            app,
            stores,
            assignment,
            roster,
            query_token,
            hold,
            has_old_version,
            read_before,
            read_announced,
        }
    }

    /// Whether another instance runs the task, and this one has no use for its state.
    pub fn has_moved_away(&self, task: TaskId) -> bool {
        let is_elsewhere = self.roster.borrow().values().any(|report| report.tasks.contains(&task));
        let Assignment { active, coming, standby, .. } = &*self.assignment.borrow();
        is_elsewhere && [active, coming, standby].iter().all(|tasks| !tasks.contains(&task))
    }
}

/// The ids that an instance works under. A term lasts as long as the instance keeps one member id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Term {
    pub member_id: String,
    pub transactional_id: Option<String>,
}

/// The tasks that this instance should run or follow. The `TaskManager` writes `busy`, and this module
/// writes the other fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// The current term, or `None` while the instance is not a member of the group.
    pub term: Option<Term>,
    /// Whether the instance started as a shadow and has not joined the group yet. A shadow has only
    /// standbys.
    pub shadow: bool,
    /// Whether a plan has named the instance in this term. Until one does, it keeps its state files open.
    pub planned: bool,
    /// The tasks that the instance has locked and should run.
    pub active: BTreeSet<TaskId>,
    /// The tasks that the plan gives the instance, but that it has not locked yet.
    pub coming: BTreeSet<TaskId>,
    /// The tasks to keep standbys of, warm-ups included.
    pub standby: BTreeSet<TaskId>,
    /// The tasks that may have work whose outcome is not known yet, and so must stay locked.
    pub busy: BTreeSet<TaskId>,
}

impl Assignment {
    /// Whether this assignment belongs to `term` or, given `None`, to a shadow.
    pub fn is_for(&self, term: Option<&Term>) -> bool {
        self.term.as_ref() == term && self.shadow == term.is_none()
    }
}

/// The instance's group member. A shadow has `None` until it goes live.
pub(crate) type Membership = watch::Receiver<Option<Arc<dyn Member>>>;

/// The reports of the group's members, by member id.
pub(crate) type Roster = BTreeMap<String, Arc<Report>>;

/// Keeps the instance's `Assignment` current, starting a new term whenever the member id changes. Returns
/// when the instance is closing and has handed its tasks over.
pub(crate) async fn attend(context: Arc<GroupContext>, mut membership: Membership) -> Result<()> {
    /// Clears the assignment on drop, so that the tasks stop however the term ends.
    struct Dismiss<'a>(&'a GroupContext);
    impl Drop for Dismiss<'_> {
        fn drop(&mut self) {
            self.0.roster.send_replace(Roster::new());
            self.0.assignment.send_modify(|assignment| {
                *assignment = Assignment {
                    busy: std::mem::take(&mut assignment.busy),
                    ..Assignment::default()
                }
            });
        }
    }
    let member = membership.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
    let Some(member) = member else { return Ok(()) };
    while !context.app.shutdown.has_begun() {
        let member_id = await_member_id(&context, &*member).await?;
        let _dismiss = Dismiss(&context);
        let mut tenure = GroupMember::new(&context, &*member, member_id.clone());
        tokio::select! {
            biased;
            evicted = await_membership(&*member, |membership_state| membership_state.member_id.as_ref() != Some(&member_id)) => evicted?,
            outcome = tenure.serve() => return outcome,
        };
    }
    Ok(())
}

/// Waits until the member's state satisfies `ready`. Fails if the client reports a fault first.
async fn await_membership(
    member: &dyn Member,
    mut ready: impl FnMut(&MembershipState) -> bool,
) -> Result<MembershipState> {
    let mut states = member.membership_state();
    let membership_state = states
        .wait_for(|membership_state| membership_state.fault.is_some() || ready(membership_state))
        .await;
    let membership_state = membership_state.map_err(|_| thread_gone())?.clone();
    membership_state.fault.clone().map_or(Ok(membership_state), Err)
}

/// Waits for a member id. The broker refuses the join while Kafka Streams members are in the group, and
/// they stay for a session timeout after they stop. So a refusal is an error only if it lasts.
async fn await_member_id(context: &GroupContext, member: &dyn Member) -> Result<String> {
    let membership_state = await_membership(member, |membership_state| {
        membership_state.member_id.is_some() || membership_state.refused
    })
    .await?;
    if let Some(member_id) = membership_state.member_id {
        return Ok(member_id);
    }
    let strangers = context.app.cluster.group().await.unwrap_or_default().members;
    let (group, patience) = (context.app.config.application_id(), context.app.config.join_timeout);
    let problem = format!(
        "the group {group:?} has members that speak another protocol than Millbeck, as those of \
         Kafka Streams do: {strangers:?}"
    );
    tracing::warn!("{problem}. Waiting up to {patience:?} for them to go");
    match timeout(
        patience,
        await_membership(member, |membership_state| membership_state.member_id.is_some()),
    )
    .await
    {
        Ok(membership_state) => membership_state?.member_id.ok_or_else(thread_gone),
        Err(_) => Err(Error::new(ErrorKind::Config, problem)
            .advise("Stop them all first, or use another application.id")),
    }
}
