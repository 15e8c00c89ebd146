//! One member's view of the others in the consumer group: who they are, and whether their topologies are
//! compatible with its own.
//!
//! A *listing* is the broker's description of the group. A *report* is a member's record in the control
//! topic, through which the instances coordinate. It names the member's topology, the tasks that it holds,
//! and those that it *claims*: is trying to lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Error, ErrorKind};
use tokio::time::Instant;

use super::Roster;
use super::control_topic::ControlRecords;
use super::lock::Holdings;
use super::records::Report;
use super::signature::TopologySignature;
use crate::cluster::{Group, Result};
use crate::topics::AppContext;

/// The time that a broker may take, beyond the session timeout, to evict a member and tell the others.
const EVICTION_MARGIN: Duration = Duration::from_secs(2);

pub(super) struct Peers {
    /// The outline of this member's own topology, with which the others' are compared.
    pub signature: TopologySignature,
    /// The last listing.
    pub group: Group,
    /// The members that had a report before the last listing, and were not in the group.
    pub gone: BTreeSet<String>,
    /// The group's generation, and the time, at the last listing.
    listed: (i32, Instant),
    /// Since when an incompatible member that joined earlier has been blocking this one.
    estranged: Option<Instant>,
    /// Since when some member has had no readable report. Restarts after each warning.
    unheard: Option<Instant>,
}

impl Peers {
    pub fn new(app: &AppContext) -> Self {
        Self {
            signature: TopologySignature::of(&app.topology),
            group: Group::default(),
            gone: BTreeSet::new(),
            listed: (-1, Instant::now()),
            estranged: None,
            unheard: None,
        }
    }

    /// Whether the last listing of the group still holds. A static member rejoins without a new generation,
    /// so a report from an unknown member id also makes the listing stale.
    pub fn is_current(
        &self,
        contents: &ControlRecords,
        generation: i32,
        max_age: Duration,
    ) -> bool {
        let known = |member: &String| self.group.has(member) || self.gone.contains(member);
        self.group.stable
            && self.listed.0 == generation
            && self.listed.1.elapsed() < max_age
            && contents.reports.keys().all(known)
    }

    /// Asks the broker for a new listing, and works out which members are gone.
    pub async fn list(
        &mut self,
        app: &AppContext,
        contents: &ControlRecords,
        generation: i32,
    ) -> Result<()> {
        self.group = app.cluster.group().await?;
        self.listed = (generation, Instant::now());
        let gone = contents.reports.keys().filter(|it| self.group.stable && !self.group.has(it));
        self.gone = gone.cloned().collect();
        Ok(())
    }

    /// Whether the report's topology is compatible with this member's.
    fn fits(&self, report: &Report) -> bool {
        self.signature.misfit(&report.topology).is_none()
    }

    /// The reports of the members whose topologies are compatible with this one.
    pub fn roster(&self, contents: &ControlRecords) -> Roster {
        let reports = self.group.members.iter().filter_map(|it| Some((it, contents.report(it)?)));
        let fitting = reports.filter(|(_, report)| self.fits(report));
        fitting.map(|(member, report)| (member.clone(), Arc::clone(report))).collect()
    }

    /// Whether a member runs a version that has no watermarks, which shows by a report with no `wiring`.
    /// During a rebalance the broker lists only some members, so each counts until it is known to be gone.
    pub fn has_old_version(&self, contents: &ControlRecords) -> bool {
        let present = contents.reports.keys().filter(|member| !self.gone.contains(*member));
        present.filter_map(|member| contents.report(member)).any(|report| report.wiring.is_none())
    }

    /// The tasks that each member holds or claims. A task id of an incompatible topology could mean any of
    /// our tasks, so a member that names one is left out. It then counts as having no report, which blocks
    /// all claims.
    pub fn holdings(&self, contents: &ControlRecords) -> Holdings<String> {
        let named = contents.reports.keys().filter_map(|member| {
            let report = contents.report(member)?;
            let tasks = &report.tasks | &report.claims;
            (tasks.is_empty() || self.fits(report)).then(|| (member.clone(), tasks))
        });
        named.collect()
    }

    /// Whether tasks can be placed and claimed now: the group is stable, includes this member, and every
    /// member has a readable report. `own` is this member's id and report.
    ///
    /// # Errors
    /// If an incompatible member joined before all the compatible ones, and stays for longer than the
    /// session timeout, by which a stopped instance would have been evicted.
    pub fn are_ready(
        &mut self,
        app: &AppContext,
        contents: &ControlRecords,
        own: (&str, &Report),
    ) -> Result<bool> {
        let (patience, (me, own)) = (app.config.session_timeout + EVICTION_MARGIN, own);
        let roster = self.roster(contents);
        let fitting = roster.iter().map(|(member, report)| (report.joined, member.as_str()));
        // The senior is the compatible member that joined first, which may be this one.
        let senior = fitting.fold((own.joined, me), Ord::min);
        let obstacle = self.group.members.iter().find_map(|member| {
            let (problem, advice) = match contents.reports.get(member)? {
                Ok(other) if (other.joined, member.as_str()) < senior => (
                    format!("runs another topology: {}", self.signature.misfit(&other.topology)?),
                    "Stop every instance before starting this topology, or use another application.id",
                ),
                Err(cause) if own.sequence == 0 || self.estranged.is_some() => (
                    format!("has a report that cannot be read: {cause:#}"),
                    "Run the same version of Millbeck on every instance",
                ),
                _ => return None,
            };
            let problem = format!("the group's member {member:?} {problem}");
            Some(Error::new(ErrorKind::Topology, problem).advise(advice))
        });
        if let Some(error) = obstacle {
            let since = self.estranged.get_or_insert_with(|| {
                tracing::warn!("waiting up to {patience:?} for a member to go: {error}");
                Instant::now()
            });
            return if since.elapsed() < patience { Ok(false) } else { Err(error) };
        }
        self.estranged = None;

        let silent = self.group.members.iter().find(|member| contents.report(member).is_none());
        self.unheard = silent.map(|member| {
            let since = self.unheard.unwrap_or_else(Instant::now);
            if since.elapsed() < patience {
                return since;
            }
            tracing::warn!(
                "no task can move while the group's member {member:?} has no readable report. If \
                 it is not an instance of this application, give it another group.id"
            );
            Instant::now()
        });
        Ok(self.group.stable && self.group.has(me) && silent.is_none())
    }
}
