//! The graph of sources, processors and sinks: how it is built, and what it compiles to.

mod builder;
mod compile;
mod describe;
mod node;
mod sink;
mod source;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::builder::{ProcessorBuilder, TopologyBuilder};
pub use self::node::{Branch, Node};
pub use self::sink::{Repartition, Sink};
pub use self::source::{OffsetReset, Source, SourcePlan, Subscription, TimestampExtractor};
use crate::store::StorePlan;
use crate::task::TaskSettings;
use crate::task::flow::Step;

/// A checked graph, ready to run. It is cheap to clone.
#[derive(Clone)]
pub struct Topology {
    sub_topologies: Arc<[Arc<SubTopology>]>,
}

impl Topology {
    /// Starts an empty topology.
    pub fn builder() -> TopologyBuilder {
        TopologyBuilder::new()
    }

    #[doc(hidden)]
    pub fn sub_topologies(&self) -> &[Arc<SubTopology>] {
        &self.sub_topologies
    }
}

impl std::fmt::Debug for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.describe())
    }
}

/// Tells one node or store from every other in the process, whichever topology it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u64);

impl Id {
    pub(crate) fn fresh() -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        Self(ISSUED.fetch_add(1, Ordering::Relaxed))
    }
}

/// Nodes that are joined by edges or by stores, and so run in one task per partition.
#[derive(Default)]
pub struct SubTopology {
    /// Its sources.
    pub sources: Vec<SourcePlan>,
    /// Where its sinks write.
    pub destinations: Vec<Destination>,
    /// Its stores, in the order of a task's state.
    pub stores: Vec<StorePlan>,
    /// For each store, the places in `sources` from which records reach it.
    pub store_sources: Vec<Vec<usize>>,
    /// Parents come before their children.
    pub(crate) nodes: Vec<NodePlan>,
}

/// Where a sink writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// A topic of the user's.
    Topic(String),
    /// The repartition topic with this short name.
    Repartition(String),
    /// A topic chosen for each record.
    Dynamic,
}

/// The full name of a repartition topic.
pub fn repartition_topic(application_id: &str, name: &str) -> String {
    format!("{application_id}-{name}-repartition")
}

pub(crate) type StepFactory = Box<dyn Fn(&TaskSettings) -> Box<dyn Step> + Send + Sync>;

pub(crate) enum Role {
    Source(SourcePlan),
    /// `None` until the user has supplied the processor.
    Processor(Option<StepFactory>),
    Sink(Destination, StepFactory),
}

pub(crate) const MAIN_PORT: usize = 0;

pub(crate) struct NodePlan {
    pub id: Id,
    pub name: String,
    pub role: Role,
    /// The main output, then the branches.
    pub ports: Vec<Port>,
    /// Each attached store, and its place in the sub-topology's.
    pub stores: Vec<(Id, usize)>,
}

impl NodePlan {
    #[inline]
    pub fn store_index(&self, store: Id) -> Option<usize> {
        self.stores.iter().find(|(id, _)| *id == store).map(|&(_, index)| index)
    }

    pub fn children(&self) -> impl Iterator<Item = usize> {
        self.ports.iter().flat_map(|port| port.children.iter().copied())
    }

    pub fn new_step(&self, settings: &TaskSettings) -> Box<dyn Step> {
        /// A source's work is done by its readers, one per partition.
        struct Passive;
        impl Step for Passive {}

        match &self.role {
            Role::Processor(Some(new_step)) | Role::Sink(_, new_step) => new_step(settings),
            Role::Processor(None) | Role::Source(_) => Box::new(Passive),
        }
    }
}

/// A `fn(&T) -> T`, for the `T` that travels on an edge.
pub(crate) type Cloner = Arc<dyn Any + Send + Sync>;

/// One output of a node.
#[derive(Default)]
pub(crate) struct Port {
    pub children: Vec<usize>,
    pub cloner: Option<Cloner>,
}

impl Port {
    pub fn copy<T: 'static>(&self, record: &T) -> T {
        let clone = self.cloner.as_ref().and_then(|cloner| cloner.downcast_ref::<fn(&T) -> T>());
        clone.expect("a second child can only come from a cloned handle, which brings this")(record)
    }
}
