//! The lock that gives a task at most one owner. It only decides, and touches no client.
//!
//! To take tasks, a member writes a report that claims them, reads the control topic past that
//! record, and then asks the broker who the members are. The tasks are its own if every other member
//! has a report, and none of those names them. Of two rivals, the one that wrote later is sure to
//! see the other. `tests/lock` checks every interleaving.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::TaskId;

/// What each member's latest report holds or claims.
pub(super) type Holdings<M> = BTreeMap<M, BTreeSet<TaskId>>;

/// What must be done next for a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step<M> {
    Write,
    Read,
    /// With what was read, which the list must not be older than.
    List(Holdings<M>),
}

/// One member id's hold on tasks. Under a new id, an instance starts with none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lock<M> {
    me: M,
    held: BTreeSet<TaskId>,
    claim: Option<(BTreeSet<TaskId>, Step<M>)>,
}

impl<M: Ord> Lock<M> {
    pub fn new(me: M) -> Self {
        Self { me, held: BTreeSet::new(), claim: None }
    }

    pub fn held(&self) -> &BTreeSet<TaskId> {
        &self.held
    }

    /// What every report must name.
    pub fn named(&self) -> BTreeSet<TaskId> {
        self.held.iter().chain(self.claim.iter().flat_map(|(tasks, _)| tasks)).copied().collect()
    }

    pub fn claim(&mut self, tasks: BTreeSet<TaskId>) {
        self.claim = Some((tasks, Step::Write));
    }

    /// `None` once the claim has been decided.
    pub fn step(&self) -> Option<&Step<M>> {
        self.claim.as_ref().map(|(_, step)| step)
    }

    /// The broker has acknowledged a report of [`named`](Self::named).
    pub fn written(&mut self) {
        if let Some((_, step @ Step::Write)) = &mut self.claim {
            *step = Step::Read;
        }
    }

    /// The control topic has been read to its end since then.
    pub fn read(&mut self, holdings: Holdings<M>) {
        if let Some((_, step @ Step::Read)) = &mut self.claim {
            *step = Step::List(holdings);
        }
    }

    /// These have been the members of a stable group since then. It decides the claim.
    pub fn listed(&mut self, members: &[M]) {
        let Some((mut tasks, Step::List(holdings))) = self.claim.take() else { return };
        // A claim that was written to an earlier control topic is not in this one.
        let announced = holdings.get(&self.me).is_some_and(|named| named.is_superset(&tasks));
        for other in members.iter().filter(|member| **member != self.me) {
            tasks.retain(|task| holdings.get(other).is_some_and(|named| !named.contains(task)));
        }
        if announced && members.contains(&self.me) {
            self.held.extend(tasks);
        }
    }

    pub fn withdraw(&mut self) {
        self.claim = None;
    }

    /// The tasks that are let go must have had their last commit, with its outcome known.
    pub fn keep(&mut self, keep: impl Fn(&TaskId) -> bool) {
        self.held.retain(keep);
    }
}
