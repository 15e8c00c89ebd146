//! Compiles the builder's list of nodes: checks it, and splits it into linked sub-topologies.
//!
//! A *mistake* is a message about wrong wiring. All are collected, so that the user sees them together.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::node::Outlet;
use super::{Topology, timing};
use crate::flow::graph::{KeyOf, MAIN_PORT, NodePlan, Port, Role, SubTopology};
use crate::plan::{Backing, Calls, Conduct, Id, NodeTiming, StorePlace, StorePlan, Subscription};

/// A node as the builder holds it. Parents come before their children.
pub(crate) struct Draft {
    pub id: Id,
    pub name: String,
    /// Whether the user chose the name.
    pub named: bool,
    pub role: Role,
    pub parents: Vec<Outlet>,
    /// The number of outputs: the main one, and one for each branch.
    pub ports: usize,
    pub stores: Vec<(Id, Arc<str>)>,
    /// The settings of the node's calls, if it is an async node.
    pub calls: Option<Calls>,
    /// How the node uses event time.
    pub conduct: Conduct,
    /// Whether the node attaches a store that it can only read, such as a table's.
    pub reads_tables: bool,
    /// Gives a record's key, if that may have changed since the record was partitioned.
    pub changed_key: Option<KeyOf>,
}

pub(crate) fn compile(
    mut nodes: Vec<Draft>,
    stores: Vec<StorePlan>,
    mut mistakes: Vec<String>,
) -> Result<Topology, Vec<String>> {
    settle_names(&mut nodes, &mut mistakes);
    check_nodes(&nodes, &mut mistakes);
    check_sources(&nodes, &mut mistakes);
    check_stores(&nodes, &stores, &mut mistakes);
    if !mistakes.is_empty() {
        return Err(mistakes);
    }
    let (globals, stores): (Vec<_>, Vec<_>) = stores.into_iter().partition(StorePlan::is_global);
    let globals: Arc<[StorePlan]> = globals.into();
    let groups = group(nodes, &globals).into_iter();
    let mut subs = Vec::from_iter(groups.map(|nodes| link(nodes, &stores, &globals)));
    timing::assign(&mut subs);
    let sub_topologies = subs.into_iter().map(Arc::new).collect();
    Ok(Topology { sub_topologies, globals, optimization: None })
}

/// Makes node names unique. A duplicate among the user's names is a mistake. A generated name that is taken
/// gets a number, as in `orders-sink-2`.
fn settle_names(nodes: &mut [Draft], mistakes: &mut Vec<String>) {
    let mut taken = HashSet::new();
    for node in nodes.iter().filter(|node| node.named) {
        if node.name.is_empty() {
            mistakes.push("a node has an empty name".into());
        } else if !taken.insert(node.name.clone()) {
            mistakes.push(format!("two nodes are named {:?}", node.name));
        }
    }
    for node in nodes.iter_mut().filter(|node| !node.named) {
        let (label, mut number) = (node.name.clone(), 1);
        while !taken.insert(node.name.clone()) {
            number += 1;
            node.name = format!("{label}-{number}");
        }
    }
}

fn check_nodes(nodes: &[Draft], mistakes: &mut Vec<String>) {
    if nodes.is_empty() {
        mistakes.push("it has no source".into());
    }
    let known: HashSet<Id> = nodes.iter().map(|node| node.id).collect();
    let used: HashSet<(Id, usize)> = nodes
        .iter()
        .flat_map(|node| &node.parents)
        .map(|parent| (parent.node, parent.port))
        .collect();
    for Draft { id, name, role, parents, ports, calls, .. } in nodes {
        if calls.is_some_and(|calls| calls.limit == 0) {
            mistakes.push(format!("the node {name:?} must be allowed at least one call"));
        }
        // A processor's main output may lead nowhere: it may have nothing to forward.
        if matches!(role, Role::Source(_)) && !used.contains(&(*id, MAIN_PORT)) {
            mistakes
                .push(format!("the source {name:?} has no child, so its records would be dropped"));
        }
        if (MAIN_PORT + 1..*ports).any(|port| !used.contains(&(*id, port))) {
            mistakes.push(format!(
                "a branch of {name:?} has no child, so its records would be dropped"
            ));
        }
        if matches!(role, Role::Processor(None)) {
            mistakes.push(format!("the node {name:?} has no processor: finish it with `build`"));
        }
        if parents.iter().any(|parent| !known.contains(&parent.node)) {
            mistakes.push(format!("the parent of {name:?} comes from another builder"));
        }
    }
}

fn check_sources(nodes: &[Draft], mistakes: &mut Vec<String>) {
    let (mut topics, mut patterns, mut repartitions) = (Vec::new(), Vec::new(), HashSet::new());
    let advice = "read it once, and clone the node";
    for node in nodes {
        let Role::Source(source) = &node.role else { continue };
        match &source.subscription {
            Subscription::Topics(names) => {
                for topic in names {
                    if topics.contains(&topic) {
                        mistakes.push(format!("the topic {topic:?} is read twice: {advice}"));
                    }
                    topics.push(topic);
                }
            }
            Subscription::Pattern { text, regex } => {
                if patterns.iter().any(|&(other, _)| other == text) {
                    mistakes.push(format!("the pattern {text:?} is read twice: {advice}"));
                }
                patterns.push((text, regex));
            }
            Subscription::Repartition { name, .. } => {
                if !repartitions.insert(name) {
                    mistakes.push(format!("two repartitions are named {name:?}"));
                }
            }
        }
    }
    for (text, regex) in patterns {
        for topic in topics.iter().filter(|topic| regex.is_match(topic)) {
            mistakes.push(format!(
                "the topic {topic:?} is also read by the pattern {text:?}: {advice}"
            ));
        }
    }
}

fn check_stores(nodes: &[Draft], stores: &[StorePlan], mistakes: &mut Vec<String>) {
    let (mut names, mut global_topics) = (HashSet::new(), HashSet::new());
    for store @ StorePlan { id, name, .. } in stores {
        mistakes.extend(store.mistake().map(|mistake| format!("the store {name:?} {mistake}")));
        if !names.insert(name) {
            mistakes.push(format!("two stores are named {name:?}"));
        }
        if let Backing::Global(topic) = &store.backing
            && !global_topics.insert(topic)
        {
            mistakes.push(format!("two global stores hold the topic {topic:?}: share one"));
        }
        // A global store may be there for queries alone.
        let attached = nodes.iter().flat_map(|node| &node.stores).any(|(other, _)| other == id);
        if !attached && !store.is_global() {
            mistakes.push(format!("the store {name:?} is not attached to any processor"));
        }
    }
    for node in nodes {
        for (_, name) in
            node.stores.iter().filter(|(id, _)| stores.iter().all(|store| store.id != *id))
        {
            mistakes
                .push(format!("the store {name:?} of {:?} comes from another builder", node.name));
        }
    }
}

/// Splits the nodes into sub-topologies. Nodes that share an edge, or a store that is not global, end up
/// together. As in Java, the groups are in the order of their first nodes.
fn group(nodes: Vec<Draft>, globals: &[StorePlan]) -> Vec<Vec<Draft>> {
    // Union-find: each node points to an earlier one of its group, or to itself if it is the first.
    let mut earlier: Vec<usize> = (0..nodes.len()).collect();
    let first = |earlier: &[usize], mut node: usize| {
        while earlier[node] != node {
            node = earlier[node];
        }
        node
    };
    let mut first_mention: HashMap<Id, usize> = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        let parents = node.parents.iter().map(|parent| parent.node);
        let stores = node.stores.iter().map(|(id, _)| *id);
        let stores = stores.filter(|id| globals.iter().all(|global| global.id != *id));
        for id in parents.chain(stores).chain([node.id]) {
            let other = *first_mention.entry(id).or_insert(index);
            let (a, b) = (first(&earlier, index), first(&earlier, other));
            earlier[a.max(b)] = a.min(b);
        }
    }
    let mut groups: Vec<Vec<Draft>> = nodes.iter().map(|_| Vec::new()).collect();
    for (index, node) in nodes.into_iter().enumerate() {
        groups[first(&earlier, index)].push(node);
    }
    groups.retain(|group| !group.is_empty());
    groups
}

/// Builds the sub-topology of one group. Ids become indices, and each node's list of parents becomes its
/// parents' lists of children.
fn link(drafts: Vec<Draft>, stores: &[StorePlan], globals: &Arc<[StorePlan]>) -> SubTopology {
    let attached: HashSet<Id> =
        drafts.iter().flat_map(|node| &node.stores).map(|(id, _)| *id).collect();
    let stores: Vec<StorePlan> =
        stores.iter().filter(|store| attached.contains(&store.id)).cloned().collect();
    let places: HashMap<Id, usize> = drafts.iter().map(|node| node.id).zip(0..).collect();
    let mut store_sources = vec![BTreeSet::new(); stores.len()];
    let mut sub = SubTopology { stores, globals: globals.clone(), ..SubTopology::default() };

    for (
        index,
        Draft {
            id,
            name,
            mut role,
            parents,
            ports,
            stores,
            calls,
            conduct,
            reads_tables,
            changed_key,
            ..
        },
    ) in drafts.into_iter().enumerate()
    {
        let mut timing = NodeTiming { conduct, reads_tables, ..NodeTiming::default() };
        match &mut role {
            Role::Source(source) => {
                source.node = index;
                timing.sources.insert(sub.sources.len());
                sub.sources.push(source.clone());
            }
            Role::Sink(destination, _) => sub.destinations.push(destination.clone()),
            Role::Database(plan) => sub.database = Some(plan.clone()),
            Role::Processor(_) => {}
        }
        for parent in parents {
            let place = places[&parent.node];
            timing.parents.push(place);
            timing.sources.extend(&sub.nodes[place].timing.sources);
            let port = &mut sub.nodes[place].ports[parent.port];
            port.children.push(index);
            port.cloner = port.cloner.take().or(parent.cloner);
        }
        let mut placed: Vec<(Id, StorePlace)> = Vec::new();
        for (id, _) in stores {
            let place =
                sub.store_place(id).filter(|_| placed.iter().all(|(other, _)| *other != id));
            placed.extend(place.map(|place| (id, place)));
        }
        let ports = (0..ports).map(|_| Port::default()).collect();
        let node = NodePlan {
            id,
            name,
            role,
            ports,
            stores: placed,
            calls,
            changed_key,
            stage: 0,
            timing,
        };
        node.own_stores().for_each(|store| store_sources[store].extend(&node.timing.sources));
        sub.nodes.push(node);
    }
    sub.store_sources = store_sources.into_iter().map(Vec::from_iter).collect();
    for (store, sources) in sub.stores.iter_mut().zip(&sub.store_sources) {
        let topics = sources.iter().map(|&source| match &sub.sources[source].subscription {
            Subscription::Topics(topics) => topics.len(),
            Subscription::Pattern { .. } => usize::MAX,
            Subscription::Repartition { .. } => 1,
        });
        store.has_several_inputs = topics.fold(0, usize::saturating_add) > 1;
    }
    super::stages::assign(&mut sub);
    sub
}
