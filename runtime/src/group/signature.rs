//! The parts of a topology that two instances must agree on, for a task id to mean the same on both.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_processor::store::{Backing, StorePlan};
use millbeck_processor::topology::{Subscription, Topology, changelog_topic, repartition_topic};
use serde::{Deserialize, Serialize};

/// The sources and stores of each sub-topology, in order. Each member publishes its own to the group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TopologySignature(Vec<Part>);

/// The signature of one sub-topology.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Part {
    /// A label for each thing that is read: a user's topic by its name, and a pattern or a repartition topic
    /// behind a prefix that has a space.
    sources: BTreeSet<String>,
    /// For each store's name: its kind, which fixes the format of its changelog, and what it is restored
    /// from.
    stores: BTreeMap<String, String>,
}

/// Describes a store for `Part::stores`.
fn kind(store: &StorePlan) -> String {
    let kind = store.layout.logged_kind();
    match &store.backing {
        Backing::Changelog(_) => kind.into(),
        Backing::None => format!("{kind}, unlogged"),
        Backing::Source(topic) | Backing::Global(topic) => format!("{kind}, from {topic}"),
    }
}

impl TopologySignature {
    pub fn of(topology: &Topology) -> Self {
        let parts = topology.sub_topologies().iter().map(|sub| {
            let sources = sub.sources.iter().flat_map(|source| source.subscription.labels());
            let stores = sub.stores.iter().map(|it| (it.name.to_string(), kind(it)));
            Part { sources: sources.collect(), stores: stores.collect() }
        });
        Self(parts.collect())
    }

    /// Describes the first difference that keeps the two topologies from sharing tasks. A store that only
    /// one of them has does not count.
    pub fn misfit(&self, there: &Self) -> Option<String> {
        let none = Part::default();
        for sub in 0..self.0.len().max(there.0.len()) {
            let [ours, theirs] = [self, there].map(|it| &it.0.get(sub).unwrap_or(&none).sources);
            if ours != theirs {
                return Some(format!(
                    "sub-topology {sub} reads {ours:?} here and {theirs:?} there"
                ));
            }
        }
        self.stores().find_map(|(name, sub, kind)| {
            let (_, their_sub, their_kind) = there.stores().find(|(other, ..)| *other == name)?;
            if sub != their_sub {
                Some(format!(
                    "the store {name:?} is in sub-topology {sub} here and {their_sub} there"
                ))
            } else {
                (kind != their_kind).then(|| {
                    format!("the store {name:?} is {kind:?} here and {their_kind:?} there")
                })
            }
        })
    }

    pub fn is_stateless(&self, sub_topology: u32) -> bool {
        self.0.get(sub_topology as usize).is_some_and(|part| part.stores.is_empty())
    }

    /// The user's topics that the topology reads by name, rather than by pattern.
    pub fn named_inputs(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|part| &part.sources).filter(|it| !it.contains(' ')).cloned()
    }

    /// The number of the sub-topology that reads the topic with this full name.
    pub fn reader_of(&self, id: &str, topic: &str) -> Option<u32> {
        let reads =
            |part: &Part| part.sources.iter().any(|it| Subscription::label_reads(it, id, topic));
        self.0.iter().position(reads).map(|sub| sub as u32)
    }

    /// Each repartition topic's name without the application's id, and the sub-topology that reads it.
    pub fn repartitions(&self) -> impl Iterator<Item = (&str, usize)> {
        let parts = self.0.iter().enumerate();
        let sources = parts.flat_map(|(sub, part)| part.sources.iter().map(move |it| (it, sub)));
        sources.filter_map(|(it, sub)| Some((it.strip_prefix(Subscription::INTERNAL)?, sub)))
    }

    /// Those of [`stores`](Self::stores) that have changelogs of their own.
    pub fn logged_stores(&self) -> impl Iterator<Item = (&String, usize, &String)> {
        // `kind` adds a comma for the others.
        self.stores().filter(|(.., kind)| !kind.contains(','))
    }

    /// The stores that have no changelog: each one's name, its sub-topology, and the topic that fills it, if any.
    pub fn unlogged_stores(&self) -> impl Iterator<Item = (&String, usize, Option<&str>)> {
        self.stores().filter_map(|(name, sub, kind)| {
            Some((name, sub, kind.split_once(", ")?.1.strip_prefix("from ")))
        })
    }

    /// The full names of the topology's repartition topics and changelogs.
    pub fn internal_topics(&self, id: &str) -> impl Iterator<Item = String> {
        let changelogs = self.logged_stores().map(move |(name, ..)| changelog_topic(id, name));
        self.repartitions().map(move |(name, _)| repartition_topic(id, name)).chain(changelogs)
    }

    /// Each store's name, the number of its sub-topology, and its kind.
    pub fn stores(&self) -> impl Iterator<Item = (&String, usize, &String)> {
        let parts = self.0.iter().enumerate();
        parts.flat_map(|(sub, part)| part.stores.iter().map(move |(name, it)| (name, sub, it)))
    }
}
