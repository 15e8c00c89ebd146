//! A topology as figures and arrows, for whatever draws it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Topology;
use super::describe::one_line;
use crate::flow::graph::Role;
use crate::plan::{Destination, Subscription};

/// What a figure stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Topic,
    Repartition,
    Pattern,
    Node,
    Store,
}

/// A topic, a node or a store.
#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    kind: Kind,
    name: String,
    /// For a node, the number of its sub-topology and its index there.
    pub node: Option<(usize, usize)>,
}

/// A drawing of a topology. Each arrow and link is a pair of indices into `figures`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Picture {
    /// Each topic and store is there once, however many nodes use it.
    pub figures: Vec<Figure>,
    /// The ways that records go.
    arrows: BTreeSet<(usize, usize)>,
    /// The lines from each node to the stores that it attaches.
    links: BTreeSet<(usize, usize)>,
    /// The index in `figures` of each topic and store.
    #[serde(skip)]
    shared: BTreeMap<(Kind, String), usize>,
}

impl Picture {
    /// The index of a topic's or a store's figure, which is added at its first use.
    fn shared(&mut self, kind: Kind, name: &str) -> usize {
        *self.shared.entry((kind, name.into())).or_insert_with(|| {
            self.figures.push(Figure { kind, name: name.into(), node: None });
            self.figures.len() - 1
        })
    }

    fn arrow_from(&mut self, kind: Kind, name: &str, to: usize) {
        let from = self.shared(kind, name);
        self.arrows.insert((from, to));
    }

    fn arrow_to(&mut self, from: usize, kind: Kind, name: &str) {
        let to = self.shared(kind, name);
        self.arrows.insert((from, to));
    }

    /// Draws the arrows from a source's topics, or to a sink's topic.
    fn connect(&mut self, node: usize, role: &Role) {
        match role {
            Role::Source(source) => match &source.subscription {
                Subscription::Topics(topics) => {
                    topics.iter().for_each(|topic| self.arrow_from(Kind::Topic, topic, node));
                }
                Subscription::Pattern { text, .. } => self.arrow_from(Kind::Pattern, text, node),
                Subscription::Repartition { name, .. } => {
                    self.arrow_from(Kind::Repartition, name, node);
                }
            },
            Role::Sink(Destination::Topic(topic), _) => self.arrow_to(node, Kind::Topic, topic),
            Role::Sink(Destination::Repartition(name), _) => {
                self.arrow_to(node, Kind::Repartition, name);
            }
            Role::Sink(Destination::Dynamic, _) | Role::Processor(_) | Role::Database(_) => {}
        }
    }
}

impl Topology {
    #[doc(hidden)]
    pub fn picture(&self) -> Picture {
        let mut picture = Picture::default();
        for (number, sub) in self.sub_topologies().iter().enumerate() {
            let first = picture.figures.len();
            picture.figures.extend(sub.nodes.iter().enumerate().map(|(index, node)| Figure {
                kind: Kind::Node,
                name: node.name.clone(),
                node: Some((number, index)),
            }));
            for (node, place) in sub.nodes.iter().zip(first..) {
                picture.arrows.extend(node.children().map(|child| (place, first + child)));
                picture.connect(place, &node.role);
                for &(_, store) in &node.stores {
                    let store = picture.shared(Kind::Store, &sub.store(store).name);
                    picture.links.insert((place, store));
                }
            }
        }
        for store in self.global_stores() {
            let place = picture.shared(Kind::Store, &store.name);
            picture.arrow_from(Kind::Topic, store.followed_topic().unwrap_or_default(), place);
        }
        picture
    }

    /// The topics, nodes and stores as a [Mermaid](https://mermaid.js.org) flowchart, with a box around
    /// each sub-topology. Names are escaped, so none is taken for markup.
    pub fn mermaid(&self) -> String {
        let Picture { figures, arrows, links, .. } = self.picture();
        let (mut text, mut open) = (String::from("flowchart TD\n"), None);
        for (place, figure) in figures.iter().enumerate() {
            let sub = figure.node.map(|(sub, _)| sub);
            if sub != open {
                text.extend(open.map(|_| "  end\n"));
                text.extend(sub.map(|sub| format!("  subgraph s{sub}[\"Sub-topology {sub}\"]\n")));
                open = sub;
            }
            let (left, right) = match figure.kind {
                Kind::Topic => ("[", "]"),
                Kind::Repartition => ("[[", "]]"),
                Kind::Pattern => ("[/", "/]"),
                Kind::Node => ("(", ")"),
                Kind::Store => ("[(", ")]"),
            };
            let indent = if sub.is_some() { "    " } else { "  " };
            text += &format!("{indent}n{place}{left}\"{}\"{right}\n", label(&figure.name));
        }
        text.extend(open.map(|_| "  end\n"));
        text.extend(arrows.iter().map(|(from, to)| format!("  n{from} --> n{to}\n")));
        text.extend(links.iter().map(|(node, store)| format!("  n{node} -.- n{store}\n")));
        text
    }
}

/// Escapes a name, because Mermaid reads a label as Markdown and HTML. A single space, `-`, `_` or `.`
/// between two letters or digits is no markup, and is left as it is.
fn label(name: &str) -> String {
    let chars = Vec::from_iter(one_line(name).chars());
    let is_word = |place: usize| chars.get(place).is_some_and(|it| it.is_alphanumeric());
    let escape = |(place, &char): (usize, &char)| {
        let inside = is_word(place.wrapping_sub(1)) && is_word(place + 1);
        let plain = is_word(place) || (inside && " -_.".contains(char));
        if plain { char.to_string() } else { format!("#{};", u32::from(char)) }
    };
    chars.iter().enumerate().map(escape).collect()
}
