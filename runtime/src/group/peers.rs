//! The group's members as last listed, and what their reports mean for this instance.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Error, ErrorKind};
use tokio::time::Instant;

use super::Roster;
use super::board::Notices;
use super::lock::Holdings;
use super::outline::Outline;
use super::records::Report;
use crate::cluster::{Group, Result};
use crate::instance::Instance;

/// What a broker may take, beyond a session, to evict a member and tell the others.
const EVICTION_MARGIN: Duration = Duration::from_secs(2);

pub(super) struct Peers {
    pub outline: Outline,
    pub group: Group,
    /// Those who had a report before the group was listed, and were not in it.
    pub gone: BTreeSet<String>,
    /// The group's generation, and the time, at that listing.
    listed: (i32, Instant),
    /// Since when a member that was there first has been in the way.
    estranged: Option<Instant>,
    /// Since when some member has had no report.
    unheard: Option<Instant>,
}

impl Peers {
    pub fn new(instance: &Instance) -> Self {
        Self {
            outline: Outline::of(&instance.topology),
            group: Group::default(),
            gone: BTreeSet::new(),
            listed: (-1, Instant::now()),
            estranged: None,
            unheard: None,
        }
    }

    /// A static member comes back within the same generation, and shows only by its report.
    pub fn is_current(&self, notices: &Notices, generation: i32, max_age: Duration) -> bool {
        let known = |member: &String| self.group.has(member) || self.gone.contains(member);
        self.group.stable
            && self.listed.0 == generation
            && self.listed.1.elapsed() < max_age
            && notices.reports.keys().all(known)
    }

    pub async fn list(
        &mut self,
        instance: &Instance,
        notices: &Notices,
        generation: i32,
    ) -> Result<()> {
        self.group = instance.cluster.group().await?;
        self.listed = (generation, Instant::now());
        let gone = notices.reports.keys().filter(|it| self.group.stable && !self.group.has(it));
        self.gone = gone.cloned().collect();
        Ok(())
    }

    fn fits(&self, report: &Report) -> bool {
        self.outline.misfit(&report.topology).is_none()
    }

    /// The members that run this topology.
    pub fn roster(&self, notices: &Notices) -> Roster {
        let reports = self.group.members.iter().filter_map(|it| Some((it, notices.report(it)?)));
        let fitting = reports.filter(|(_, report)| self.fits(report));
        fitting.map(|(member, report)| (member.clone(), Arc::clone(report))).collect()
    }

    /// Another topology's task could be any of ours, so whoever names one counts as having no report.
    pub fn holdings(&self, notices: &Notices) -> Holdings<String> {
        let named = notices.reports.keys().filter_map(|member| {
            let report = notices.report(member)?;
            let tasks = &report.tasks | &report.claims;
            (tasks.is_empty() || self.fits(report)).then(|| (member.clone(), tasks))
        });
        named.collect()
    }

    /// Whether tasks can be placed and claimed now. A member that does not fit `own`, and was there
    /// before all who do, is an error, once it has outlived the session that a stopped one would have.
    pub fn are_ready(
        &mut self,
        instance: &Instance,
        notices: &Notices,
        own: (&str, &Report),
    ) -> Result<bool> {
        let (patience, (me, own)) = (instance.config.session_timeout + EVICTION_MARGIN, own);
        let roster = self.roster(notices);
        let fitting = roster.iter().map(|(member, report)| (report.joined, member.as_str()));
        let senior = fitting.fold((own.joined, me), Ord::min);
        let obstacle = self.group.members.iter().find_map(|member| {
            let (problem, advice) = match notices.reports.get(member)? {
                Ok(other) if (other.joined, member.as_str()) < senior => (
                    format!("runs another topology: {}", self.outline.misfit(&other.topology)?),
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

        let silent = self.group.members.iter().find(|member| notices.report(member).is_none());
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
