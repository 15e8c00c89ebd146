//! An instance's work in the group under one member id: it writes reports, follows the leader's plan, and
//! locks and releases tasks.
//!
//! The members coordinate through the *control topic*, whose one partition they all read.
//!
//! - A *report* is a member's record there, with its tasks and the lags of its copies of their state. The
//!   *roster* is the reports of the current members whose topologies are compatible.
//! - The *plan* is the leader's record. It gives each member a *share* of the tasks, but no ownership.
//! - To own a task, a member *claims* it in a report, and then checks that no other member names it
//!   (`lock`).
//! - The `Assignment` tells the rest of this instance what to run. Its *coming* tasks are planned but not
//!   locked yet, and its *busy* tasks may have work whose outcome is unknown.
//! - `config.placement` has the settings for assigning tasks to instances. `stores.placements` is
//!   unrelated: it records which partitions the stores' keys were seen in.
//! - A `Term` is this member's id and its transactional id. A new member id starts a new term.
//! - A *shadow* is an instance that keeps standbys outside the group. Joining ends that.
//! - `read_before` lists the input partitions that have had a committed offset, so that a lost offset is not
//!   mistaken for a first start. The `GroupContext` has this instance's list, and `control.contents` has the
//!   control topic's. `newly_read` is the part of the topic's list that has yet to be copied to the context,
//!   and `read_announced` is the part of the context's list that has been seen in the topic.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::TaskId;
use tokio::time::{Instant, sleep, sleep_until};

use super::Term;
use super::control_topic::ControlTopic;
use super::leader::Leader;
use super::lock::{Lock, Step};
use super::peers::Peers;
use super::records::{InputRead, Report};
use super::wiring::Wiring;
use crate::clients::retry::Restarts;
use crate::cluster::{Member, ProducerSpec, Result, is_transient};
use crate::config::Guarantee;
use crate::group::GroupContext;
use crate::group::placement::Share;
use crate::state::local_state;

/// How often the group's members are listed during a rebalance.
const REBALANCE_INTERVAL: Duration = Duration::from_millis(100);
/// The longest wait between two calls of `turn` while the group is stable.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A report that changes only lags, in a way that cannot change the plan, waits this long times the number
/// of members. That keeps the control topic's write rate from growing with the group.
const LAG_INTERVAL: Duration = Duration::from_millis(250);

/// The state of this instance's group work, for one term.
pub(super) struct GroupMember<'a> {
    context: &'a Arc<GroupContext>,
    /// The Kafka client that is the member of the consumer group.
    member: &'a dyn Member,
    term: Term,
    /// The tasks that this member holds or claims.
    lock: Lock<String>,
    /// The group's members, as the broker last listed them.
    peers: Peers,
    /// The planner, which is used only while this member is the group's leader.
    leader: Leader,
    /// This member's share of the latest plan that named it.
    share: Option<Share>,
    /// The report that this member last sent, whether or not it was delivered.
    own: Report,
    /// When `own` was sent.
    reported: Instant,
    /// The tasks that this member held when it began to leave. `None` until then.
    held_when_leaving: Option<BTreeSet<TaskId>>,
}

impl<'a> GroupMember<'a> {
    pub fn new(context: &'a Arc<GroupContext>, member: &'a dyn Member, member_id: String) -> Self {
        let (config, peers) = (&context.app.config, Peers::new(&context.app));
        let transactional_id = (config.guarantee == Guarantee::ExactlyOnce)
            .then(|| format!("{}-{}", config.application_id(), config.environment.fresh_uuid()));
        let own = Report {
            // `joined` tells who joined first. `follow_control_topic` lowers it to the control topic's end
            // offset when it first opens that topic.
            joined: i64::MAX,
            instance_id: config.group_instance_id.clone(),
            transactional_id: transactional_id.clone(),
            server: config.server.clone(),
            query_token: context.query_token.clone(),
            tags: config.tags.clone(),
            topology: peers.signature.clone(),
            wiring: Some(Wiring::of(&context.app.topology, config)),
            ..Report::default()
        };
        Self {
            context,
            member,
            lock: Lock::new(member_id.clone()),
            term: Term { member_id, transactional_id },
            peers,
            leader: Leader::default(),
            share: None,
            own,
            reported: Instant::now(),
            held_when_leaving: None,
        }
    }

    /// Runs until the instance is leaving and other members have taken its tasks. Its tasks keep running
    /// while the control topic is unreachable or is being created again.
    pub async fn serve(&mut self) -> Result<()> {
        // Measure the lags afresh: another instance may have advanced any task whose state is on disk here.
        local_state::measure_all(&self.context.stores).await;
        let mut restarts = Restarts::default();
        loop {
            match self.follow_control_topic().await {
                Err(error) if is_transient(&error) => {
                    tracing::warn!("will read the control topic again: {error}")
                }
                outcome => return outcome,
            }
            self.lock.withdraw();
            sleep_until(restarts.schedule(&self.context.app.config)).await;
        }
    }

    /// Opens the control topic, and calls `turn` whenever something changes, until the tasks are handed over.
    async fn follow_control_topic(&mut self) -> Result<()> {
        let context = self.context;
        let mut control = ControlTopic::open(&context.app, self.member).await?;
        self.own.joined = self.own.joined.min(control.position);
        let (mut membership_state, mut assignment) =
            (self.member.membership_state(), context.assignment.subscribe());
        let (mut local_state, mut topics) =
            (context.stores.local_state.subscribe(), context.app.topics.subscribe());
        let (mut closing, mut read) =
            (context.app.shutdown.closing.subscribe(), context.read_before.subscribe());
        loop {
            let position = control.position;
            if self.turn(&mut control).await? {
                return Ok(());
            }
            let steady = self.peers.group.stable && self.own.sequence > 0;
            tokio::select! {
                () = std::future::ready(()), if control.position != position => {}
                followed = control.follow() => followed?,
                Ok(()) = membership_state.changed() => {}
                _ = assignment.changed() => {}
                _ = local_state.changed() => {}
                _ = topics.changed() => {}
                _ = closing.changed() => {}
                _ = read.changed() => {}
                () = sleep(if steady { IDLE_INTERVAL } else { REBALANCE_INTERVAL }) => {}
            }
        }
    }

    /// Reacts once to the current state of the control topic, the group and this instance. Returns whether
    /// the instance is leaving and has handed over all its tasks.
    async fn turn(&mut self, control: &mut ControlTopic) -> Result<bool> {
        let (context, membership_state) =
            (self.context, self.member.membership_state().borrow().clone());
        // The check at startup is not enough: a restore may have begun between that and the join.
        control.contents.check_whole(context.app.config.application_id())?;
        if let Some(span) = control.contents.new_hold.take() {
            context.hold.set(span);
        }
        let max_age = context.app.config.topic_check_interval;
        let listed = self.peers.group.has(&self.term.member_id);
        if !listed
            || !self.peers.is_current(&control.contents, membership_state.generation, max_age)
        {
            control.confirm_topic().await?;
            self.peers.list(&context.app, &control.contents, membership_state.generation).await?;
        }
        // The client learns its member id before the broker lists it. A report written in that gap could be
        // taken for a departed member's, and deleted.
        if !self.peers.group.has(&self.term.member_id) {
            return Ok(false);
        }
        let own = (self.term.member_id.as_str(), &self.own);
        // Tasks may be planned and claimed only if the group is stable and every member has a readable
        // report.
        let ready = self.peers.are_ready(&context.app, &control.contents, own)?;
        self.share_inputs_read(control).await?;
        self.follow_plan(control);
        self.report(control).await?;
        let roster = self.peers.roster(&control.contents);
        if ready && membership_state.leader {
            self.leader.plan(&context.app, control, &roster).await?;
            self.follow_plan(control);
        }
        let gained = ready && self.claim(control).await?;
        if gained || membership_state.leader {
            self.fence_departed(control).await?;
        }
        // The heirs are the members that stay, and so can take this member's tasks.
        let heirs = || roster.values().filter(|report| !report.leaving);
        let handed_over = self.own.tasks.is_empty()
            && self.held_when_leaving.as_ref().is_some_and(|tasks| {
                heirs().next().is_none()
                    || tasks.iter().all(|task| heirs().any(|heir| heir.tasks.contains(task)))
            });
        context.roster.send_if_modified(|old| std::mem::replace(old, roster) != *old);
        Ok(handed_over)
    }

    /// Updates the `Assignment` from this member's share of the plan, and unlocks the tasks that are
    /// neither active nor busy any more.
    fn follow_plan(&mut self, control: &mut ControlTopic) {
        // Before the plan takes a task away, so that the task's last commit suits its next owner.
        let has_old_version = self.peers.has_old_version(&control.contents);
        if self.context.has_old_version.send_replace(has_old_version) != has_old_version {
            tracing::info!(
                has_old_version,
                "the group's versions have changed, and with them how tasks keep time"
            );
        }
        // Before a task starts, it must know which of its inputs had offsets under its previous owner.
        let mut read = std::mem::take(&mut control.contents.newly_read);
        // Returning `false` wakes no watcher. This member watches `read_before` for entries to write to the
        // control topic, and these came from there.
        self.context.read_before.send_if_modified(|known| {
            known.extend(read.clone());
            false
        });
        if !read.is_empty() {
            self.context.read_announced.send_modify(|announced| announced.append(&mut read));
        }
        let name = self.own.name(&self.term.member_id);
        if self.context.app.shutdown.is_leaving() {
            self.held_when_leaving.get_or_insert_with(|| self.lock.held().clone());
            self.share = Some(Share::default());
        } else if let Some(share) =
            control.contents.plan.as_ref().and_then(|it| it.shares.get(name))
        {
            self.share = Some(share.clone());
        }
        self.context.assignment.send_if_modified(|assignment| {
            let before = assignment.clone();
            (assignment.term, assignment.shadow) = (Some(self.term.clone()), false);
            if let Some(Share { active, standby, warmup }) = &self.share {
                assignment.planned = true;
                assignment.active = active & self.lock.held();
                assignment.coming = active - self.lock.held();
                assignment.standby = standby | warmup;
            }
            self.lock
                .keep(|task| assignment.active.contains(task) || assignment.busy.contains(task));
            *assignment != before
        });
    }

    /// Records in the control topic which inputs of the held tasks have committed offsets. This must happen
    /// before those tasks are released.
    async fn share_inputs_read(&mut self, control: &mut ControlTopic) -> Result<()> {
        let topic_plan = self.context.app.topic_plan();
        let tasks = self.lock.held().iter().filter(|&&task| topic_plan.has(task));
        let unknown = |(_, at)| {
            let id = *self.context.read_before.borrow().get(&at)?;
            let is_new = control.contents.read_before.get(&at) != Some(&id);
            is_new.then(|| (InputRead::key(&at), InputRead::new(id)))
        };
        let news =
            Vec::from_iter(tasks.flat_map(|&task| topic_plan.inputs_of(task)).filter_map(unknown));
        let records = Vec::from_iter(news.iter().map(|(key, read)| (key.as_str(), Some(read))));
        if records.is_empty() { Ok(()) } else { control.post(&records).await }
    }

    /// Writes a report, unless the one in the control topic is current, or is recent and differs only in
    /// lags that cannot change the plan.
    async fn report(&mut self, control: &mut ControlTopic) -> Result<()> {
        // The `short` tasks have changelogs so small that a full restore is within the acceptable lag.
        let (lags, short) = local_state::lags(&self.context.stores);
        let next = Report {
            leaving: self.held_when_leaving.is_some(),
            tasks: self.lock.held().clone(),
            claims: &self.lock.named() - self.lock.held(),
            standbys: self.context.assignment.borrow().standby.clone(),
            lags,
            short,
            // These stores have a key in another partition than Java's partitioner would choose.
            irregular_stores: self.context.stores.placements.irregular_stores(),
            ..self.own.clone()
        };
        let (me, acceptable) =
            (&self.term.member_id, self.context.app.config.placement.acceptable_lag);
        // Report at once when a copy has caught up, since a task may now move. Other changes of lag can
        // wait.
        let same_gist = |posted: &Report| {
            let mut lags = posted.lags.values().zip(next.lags.values());
            posted.lags.keys().eq(next.lags.keys())
                && lags.all(|(&then, &now)| then <= acceptable || now > acceptable)
                && Report { lags: next.lags.clone(), ..posted.clone() } == next
        };
        let interval = LAG_INTERVAL * self.peers.group.members.len() as u32;
        let recent = self.reported.elapsed() < interval.max(IDLE_INTERVAL);
        // A report is `overtaken` if an outdated one landed after it. Compaction would keep the outdated one,
        // so the report must be written again.
        let posted =
            control.contents.report(me).filter(|_| !control.contents.overtaken.contains(me));
        if posted.is_some_and(|posted| **posted == next || (recent && same_gist(posted))) {
            return Ok(());
        }
        self.own = Report { sequence: next.sequence + 1, ..next };
        self.reported = Instant::now();
        control.post(&[(me, Some(&self.own))]).await
    }

    /// Tries to lock the tasks that the plan gives this member and that no other member names. Returns
    /// whether it gained any.
    async fn claim(&mut self, control: &mut ControlTopic) -> Result<bool> {
        let mut free = self.context.assignment.borrow().coming.clone();
        if free.is_empty() {
            return Ok(false);
        }
        let (holdings, topic_plan) =
            (self.peers.holdings(&control.contents), self.context.app.topic_plan());
        for other in self.peers.group.members.iter().filter(|it| **it != self.term.member_id) {
            free.retain(|task| holdings.get(other).is_some_and(|named| !named.contains(task)));
        }
        free.retain(|&task| topic_plan.has(task));
        if free.is_empty() {
            return Ok(false);
        }
        let before = self.lock.held().len();
        self.lock.claim(free);
        while let Some(step) = self.lock.step() {
            match step {
                Step::Write => {
                    self.report(control).await?;
                    self.lock.written();
                }
                Step::Read => {
                    control.catch_up().await?;
                    self.lock.read(self.peers.holdings(&control.contents));
                }
                Step::List(_) => {
                    let generation = self.member.membership_state().borrow().generation;
                    self.peers.list(&self.context.app, &control.contents, generation).await?;
                    match &self.peers.group {
                        group if group.stable => self.lock.listed(&group.members),
                        _ => self.lock.withdraw(),
                    }
                }
            }
        }
        let gained = self.lock.held().len() > before;
        self.follow_plan(control);
        Ok(gained)
    }

    /// Fences the producers of departed members, which aborts their open transactions, so that the tasks'
    /// new owners need not wait for a timeout. Only then are their reports, which hold the transactional
    /// ids, deleted.
    async fn fence_departed(&mut self, control: &mut ControlTopic) -> Result<()> {
        let gone = self.peers.gone.iter().filter(|it| control.contents.reports.contains_key(*it));
        let tombstones = Vec::from_iter(gone.map(|member| (member.as_str(), None::<&Report>)));
        for (member, _) in &tombstones {
            let report = control.contents.report(member);
            let working = report.filter(|it| !it.tasks.is_empty() || !it.claims.is_empty());
            if let Some(id) = working.and_then(|report| report.transactional_id.clone()) {
                // Creating a producer initializes its transactional id, which fences the old producer with
                // that id. The new one is not needed for anything else.
                let spec = ProducerSpec { transactional_id: Some(id), ..ProducerSpec::default() };
                self.member.producer(spec).await?;
            }
        }
        if tombstones.is_empty() { Ok(()) } else { control.post(&tombstones).await }
    }
}
