//! A compiled sub-topology: the graph of nodes that all its tasks share.
//!
//! A node's *plan* says where its records go and which stores it has. It also carries a factory, from which
//! each task gets a [`Step`] of its own, or for a source a [`Reader`].
//!
//! A `Step` is a node's running instance in one task. A `Reader` decodes the records of one input partition.

use std::any::Any;
use std::sync::Arc;

use millbeck_core::partitioner::Partitioner;

use super::{Reader, Step};
use crate::database::DatabasePlan;
use crate::placement::Partitioners;
use crate::plan::{
    Calls, Destination, Id, NodeTiming, OffsetReset, StorePlace, StorePlan, Subscription, Timing,
    repartition_topic,
};
use crate::settings::TaskSettings;

/// Nodes that are joined by edges or by stores, and so run in one task per partition.
#[derive(Default)]
pub struct SubTopology {
    /// The source nodes.
    pub sources: Vec<SourcePlan>,
    /// Where the sinks write.
    pub destinations: Vec<Destination>,
    /// The stores that are not global, in the same order as in a task's state.
    pub stores: Vec<StorePlan>,
    /// For each store, the indices in `sources` of the sources whose records reach it.
    pub store_sources: Vec<Vec<usize>>,
    /// How the sub-topology depends on event time, and passes it on.
    pub timing: Timing,
    /// Set if the sub-topology is that of a database sink. It then has one source, and no other work.
    pub database: Option<Arc<DatabasePlan>>,
    /// All nodes. Parents come before their children.
    pub(crate) nodes: Vec<NodePlan>,
    /// The largest number of async nodes on any one path through the sub-topology.
    pub(crate) stages: usize,
    /// Whether nodes of different stages share a store, so that it is used both before async calls have
    /// ended and after. The module `topology::stages` defines a stage.
    pub(crate) shares_across_stages: bool,
    /// All global stores of the topology, whether or not this sub-topology uses them.
    pub(crate) globals: Arc<[StorePlan]>,
}

impl SubTopology {
    /// The names of the nodes that attach any of the stores with these indices.
    pub fn users_of(&self, stores: &[usize]) -> impl Iterator<Item = &str> {
        let uses = |node: &&NodePlan| node.own_stores().any(|store| stores.contains(&store));
        self.nodes.iter().filter(uses).map(|node| &*node.name)
    }

    /// The names of all nodes, in the order of their indices.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| &*node.name)
    }

    /// Whether the sub-topology has an async node.
    pub fn makes_calls(&self) -> bool {
        self.stages > 0
    }

    /// The store's index among the sub-topology's own stores, or among the global ones.
    pub(crate) fn store_place(&self, store: Id) -> Option<StorePlace> {
        let find = |plans: &[StorePlan]| plans.iter().position(|plan| plan.id == store);
        let own = find(&self.stores).map(StorePlace::Own);
        own.or_else(|| find(&self.globals).map(StorePlace::Global))
    }

    #[inline]
    pub(crate) fn store(&self, place: StorePlace) -> &StorePlan {
        match place {
            StorePlace::Own(index) => &self.stores[index],
            StorePlace::Global(index) => &self.globals[index],
        }
    }
}

/// A source as the topology declares it.
#[derive(Clone)]
pub struct SourcePlan {
    /// The topics that the source reads.
    pub subscription: Subscription,
    /// The source's own `auto.offset.reset`, if it has one.
    pub offset_reset: Option<OffsetReset>,
    /// Whether the source reads a repartition topic that is partitioned by key, with no custom partitioner.
    pub is_placed_by_key: bool,
    /// How many bytes at the end of a key have no say in its partition.
    pub unhashed_tail: usize,
    /// The source's index among the sub-topology's nodes.
    pub(crate) node: usize,
    /// Creates the reader for one partition of this source.
    pub(crate) new_reader: Arc<dyn Fn() -> Box<dyn Reader> + Send + Sync>,
}

impl SourcePlan {
    /// Whether the source reads the topic with this full name.
    pub fn reads(&self, topic: &str, application_id: &str) -> bool {
        match &self.subscription {
            Subscription::Topics(topics) => topics.iter().any(|name| name == topic),
            Subscription::Pattern { regex, .. } => regex.is_match(topic),
            Subscription::Repartition { name, .. } => {
                repartition_topic(application_id, name) == topic
            }
        }
    }
}

impl Partitioners {
    /// The partitioner that a topic of this source is certain to have, because the user has configured it
    /// or because Millbeck writes the topic.
    pub fn known(&self, topic: &str, source: &SourcePlan) -> Option<Partitioner> {
        let written = source.is_placed_by_key.then(Partitioner::default);
        self.0.get(topic).copied().unwrap_or(written)
    }
}

pub(crate) type StepFactory = Box<dyn Fn(&TaskSettings) -> Box<dyn Step> + Send + Sync>;

/// Whether a node is a source, a processor or a sink.
pub(crate) enum Role {
    Source(SourcePlan),
    /// `None` until the user has supplied the processor.
    Processor(Option<StepFactory>),
    Sink(Destination, StepFactory),
    /// Stands for a database, which is written from outside the task.
    Database(Arc<DatabasePlan>),
}

/// The index of a node's main output. Its branches have the indices after this.
pub(crate) const MAIN_PORT: usize = 0;

/// Gives the key of a record, where the types of both are erased.
pub type KeyOf = fn(&dyn Any) -> Option<&dyn Any>;

/// A node of a compiled sub-topology.
pub(crate) struct NodePlan {
    pub id: Id,
    pub name: String,
    pub role: Role,
    /// The main output, then the branches.
    pub ports: Vec<Port>,
    /// The attached stores.
    pub stores: Vec<(Id, StorePlace)>,
    /// The settings of the node's calls, if it is an async node.
    pub calls: Option<Calls>,
    /// `Some` if the keys of its records may have changed since they were partitioned.
    pub changed_key: Option<KeyOf>,
    /// The node's stage, as `topology::stages` defines it. It is 0 if the sub-topology has no async node.
    pub stage: usize,
    pub timing: NodeTiming,
}

impl NodePlan {
    #[inline]
    pub fn store_place(&self, store: Id) -> Option<StorePlace> {
        self.stores.iter().find(|(id, _)| *id == store).map(|&(_, place)| place)
    }

    /// The indices in the task's state of the attached stores that are not global.
    pub fn own_stores(&self) -> impl Iterator<Item = usize> {
        self.stores.iter().filter_map(|&(_, place)| match place {
            StorePlace::Own(index) => Some(index),
            StorePlace::Global(_) => None,
        })
    }

    pub fn children(&self) -> impl Iterator<Item = usize> {
        self.ports.iter().flat_map(|port| port.children.iter().copied())
    }

    /// The stage of the records that the node forwards, and of its stream-time ticks.
    pub fn exit_stage(&self) -> usize {
        self.stage + usize::from(self.calls.is_some())
    }

    pub fn new_step(&self, settings: &TaskSettings) -> Box<dyn Step> {
        /// A step that does nothing. A source's work is done by its readers, one per partition.
        struct Passive;
        impl Step for Passive {}

        match &self.role {
            Role::Processor(Some(new_step)) | Role::Sink(_, new_step) => new_step(settings),
            Role::Processor(None) | Role::Source(_) | Role::Database(_) => Box::new(Passive),
        }
    }
}

/// A type-erased `fn(&T) -> T`, which clones the records of an output that has several children.
pub(crate) type Cloner = Arc<dyn Any + Send + Sync>;

/// One output of a node.
#[derive(Default)]
pub(crate) struct Port {
    pub children: Vec<usize>,
    /// Set if the output's `Node` was cloned, which is the only way to give it a second child.
    pub cloner: Option<Cloner>,
}

impl Port {
    pub fn copy<T: 'static>(&self, record: &T) -> T {
        let clone = self.cloner.as_ref().and_then(|cloner| cloner.downcast_ref::<fn(&T) -> T>());
        clone.expect("a second child can only come from a cloned handle, which brings this")(record)
    }
}
