//! Where a sub-topology's records must wait for calls in flight.
//!
//! A node's stage is the most async nodes that a record can have passed on its way there. What goes
//! to a later stage by another way waits its turn behind the calls, so that no node there sees a
//! record, a time or a store that is ahead of them.

use super::{Destination, NodePlan, Role, SubTopology};

impl NodePlan {
    /// The stage of what it forwards, and of its stream-time ticks.
    pub(crate) fn exit_stage(&self) -> usize {
        self.stage + usize::from(self.calls.is_some())
    }

    fn shares_a_store(&self, other: &Self) -> bool {
        self.id != other.id
            && self.own_stores().any(|store| other.own_stores().any(|it| it == store))
    }
}

/// For each node, whether `test` holds of any node downstream of it.
fn leads_to(nodes: &[NodePlan], test: impl Fn(&NodePlan) -> bool) -> Vec<bool> {
    let mut leads = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        leads[index] = node.children().any(|child| leads[child] || test(&nodes[child]));
    }
    leads
}

pub(super) fn assign(sub: &mut SubTopology) {
    let nodes = &mut sub.nodes;
    if nodes.iter().all(|node| node.calls.is_none()) {
        return;
    }
    let feeds_calls = leads_to(nodes, |node| node.calls.is_some());
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for index in 0..nodes.len() {
            // A node that calls wait for cannot wait for them, whatever it shares.
            let (node, free) = (&nodes[index], !feeds_calls[index] && nodes[index].calls.is_none());
            let before = |other: &&NodePlan| {
                other.children().any(|child| child == index) || (free && node.shares_a_store(other))
            };
            let stage = nodes.iter().filter(before).map(NodePlan::exit_stage).max().unwrap_or(0);
            changed |= std::mem::replace(&mut nodes[index].stage, stage) != stage;
        }
    }
    let minds_time = leads_to(nodes, |node| {
        node.own_stores().next().is_some()
            || matches!(node.role, Role::Sink(Destination::Repartition(_), _))
    });
    for (node, minds_time) in nodes.iter_mut().zip(minds_time) {
        node.calls.iter_mut().for_each(|calls| calls.in_order |= minds_time);
    }
    sub.stages = nodes.iter().map(NodePlan::exit_stage).max().unwrap_or(0);
    sub.shares_across_stages = nodes.iter().any(|one| {
        nodes.iter().any(|other| one.stage < other.exit_stage() && one.shares_a_store(other))
    });
}
