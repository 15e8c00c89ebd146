//! `Topology::describe`, which prints a topology as Kafka Streams does.

use super::Topology;
use crate::flow::graph::{NodePlan, Role, SubTopology};
use crate::plan::{Destination, Subscription};

impl Topology {
    /// The sub-topologies and their nodes as text, laid out as Java's `Topology.describe()`.
    ///
    /// Each sub-topology runs as one task per partition of its largest source topic.
    pub fn describe(&self) -> String {
        let mut text = String::from("Topologies:\n ");
        for (number, sub) in self.sub_topologies().iter().enumerate() {
            text += &format!("  Sub-topology: {number}\n");
            for (index, node) in sub.nodes.iter().enumerate() {
                text += &format!("    {}\n", heading(sub, node));
                if !matches!(node.role, Role::Sink(..) | Role::Database(_)) {
                    text += &format!(
                        "      --> {}\n",
                        names(node.children().map(|child| &sub.nodes[child]))
                    );
                }
                if !matches!(node.role, Role::Source(_)) {
                    let parents = sub
                        .nodes
                        .iter()
                        .filter(|other| other.children().any(|child| child == index));
                    text += &format!("      <-- {}\n", names(parents));
                }
            }
            text.push('\n');
        }
        for store in self.global_stores() {
            let topic = store.followed_topic().unwrap_or_default();
            text += &format!("  Global store: {} (topic: {topic})\n", store.name);
        }
        text
    }
}

/// A node's first line: its kind, its name, and its topics or stores.
fn heading(sub: &SubTopology, node: &NodePlan) -> String {
    let name = one_line(&node.name);
    match &node.role {
        Role::Source(source) => {
            let topics = match &source.subscription {
                Subscription::Topics(topics) => format!("[{}]", topics.join(", ")),
                Subscription::Pattern { text, .. } => one_line(text),
                Subscription::Repartition { name, .. } => format!("[{name}]"),
            };
            format!("Source: {name} (topics: {topics})")
        }
        Role::Processor(_) => {
            let stores: Vec<&str> =
                node.stores.iter().map(|&(_, store)| &*sub.store(store).name).collect();
            format!("Processor: {name} (stores: [{}])", stores.join(", "))
        }
        Role::Sink(Destination::Topic(topic), _) => format!("Sink: {name} (topic: {topic})"),
        Role::Sink(Destination::Repartition(topic), _) => {
            format!("Sink: {name} (topic: {topic})")
        }
        Role::Sink(Destination::Dynamic, _) => format!("Sink: {name} (topic chosen per record)"),
        Role::Database(_) => format!("Sink: {name} (database)"),
    }
}

fn names<'a>(nodes: impl Iterator<Item = &'a NodePlan>) -> String {
    let names: Vec<String> = nodes.map(|node| one_line(&node.name)).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// Escapes control characters, so that a name cannot add lines to the description.
pub(super) fn one_line(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
