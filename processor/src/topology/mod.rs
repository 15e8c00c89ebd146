//! The graph of sources, processors and sinks: how it is built, and what it compiles to.
//!
//! A [`TopologyBuilder`] collects nodes and stores, and compiles them into a [`Topology`]. That is a list
//! of [`SubTopology`] values, each of which runs as one task per partition. A *plan*, such as a
//! [`SourcePlan`], is the fixed description of a node or a store, which all those tasks share.

mod builder;
mod compile;
mod database_sink;
mod describe;
mod node;
mod picture;
mod processor_builder;
mod renames;
mod sink;
mod snapshot;
mod source;
mod stages;
mod timing;

use std::sync::Arc;

use millbeck_core::{Error, ErrorKind, Optimization};

pub use self::builder::TopologyBuilder;
pub use self::database_sink::DatabaseSink;
pub use self::node::Node;
pub use self::picture::{Figure, Picture};
pub use self::processor_builder::ProcessorBuilder;
pub use self::sink::{Repartition, Sink};
pub use self::snapshot::StateLoss;
pub use self::source::{Source, TimestampExtractor};
use crate::access::StoreKind;
pub use crate::flow::graph::{KeyOf, SourcePlan, SubTopology};
pub use crate::plan::{
    Destination, Id, OffsetReset, Subscription, TimedSink, Timing, changelog_topic,
    repartition_topic,
};
use crate::plan::{StorePlan, without_paths};
pub use crate::processor::Branch;
pub use crate::settings::RecordTime;
use crate::store::Store;

/// A checked graph of sources, processors and sinks, ready to run. It is cheap to clone.
///
/// ```
/// use millbeck::Topology;
/// use millbeck::serdes::Utf8;
///
/// let mut builder = Topology::builder();
/// let orders = builder.source("orders", Utf8, Utf8);
/// builder.sink("archive", orders, Utf8, Utf8);
/// let topology = builder.build()?;
/// assert!(topology.describe().contains("Source: orders-source (topics: [orders])"));
/// # millbeck::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Topology {
    sub_topologies: Arc<[Arc<SubTopology>]>,
    globals: Arc<[StorePlan]>,
    /// The optimizations with which the DSL built the topology. `None` if the DSL did not build it.
    #[doc(hidden)]
    pub optimization: Option<Optimization>,
}

impl Topology {
    /// Starts an empty topology.
    pub fn builder() -> TopologyBuilder {
        TopologyBuilder::new()
    }

    /// Finds a store by its name, to query it or to open it in a test. `S` must be the store's kind, with
    /// its key and value types. A table of the DSL has `KeyValue<K, Timestamped<V>>`, `Versions<K, V>`,
    /// `Windows<K, Timestamped<V>>` or `Sessions<K, V>`.
    ///
    /// # Errors
    /// [`ErrorKind::Topology`] if no store has this name, or if the store is not an `S`. The message lists
    /// the stores that exist, or gives the store's real type.
    pub fn store<S: StoreKind>(&self, name: &str) -> Result<Store<S>, Error> {
        let plan = self.all_stores().find(|plan| *plan.name == *name);
        let wanted = std::any::type_name::<S>();
        let problem = match plan.map(|plan| (plan, Store::of_plan(plan))) {
            Some((_, Some(store))) => return Ok(store),
            Some((plan, None)) => {
                let (found, wanted) = (plan.kind_name(), without_paths(wanted));
                format!("the store {name:?} is a {found}, and not a {wanted}")
            }
            None => {
                let names = Vec::from_iter(self.all_stores().map(|plan| &plan.name));
                format!("the topology has no store {name:?}, only {names:?}")
            }
        };
        Err(Error::new(ErrorKind::Topology, problem))
    }

    /// The full description of a store. A handle that a table of the DSL gave has only a part of that.
    #[doc(hidden)]
    pub fn plan_of<'a, S>(&'a self, store: &'a Store<S>) -> &'a StorePlan {
        self.all_stores().find(|plan| plan.id == store.plan().id).unwrap_or(store.plan())
    }

    #[doc(hidden)]
    pub fn sub_topologies(&self) -> &[Arc<SubTopology>] {
        &self.sub_topologies
    }

    #[doc(hidden)]
    pub fn global_stores(&self) -> &[StorePlan] {
        &self.globals
    }

    /// Every store, including the global ones.
    #[doc(hidden)]
    pub fn all_stores(&self) -> impl Iterator<Item = &StorePlan> {
        self.sub_topologies.iter().flat_map(|sub| &sub.stores).chain(&*self.globals)
    }
}

/// What an application can be started from: a [`Topology`], or the DSL's `StreamsBuilder`, which is then built
/// with the configuration's `topology.optimization`.
pub trait IntoTopology {
    #[doc(hidden)]
    fn into_topology(self, optimization: Optimization) -> Result<Topology, Error>;
}

impl IntoTopology for Topology {
    fn into_topology(self, _: Optimization) -> Result<Topology, Error> {
        Ok(self)
    }
}

impl std::fmt::Debug for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.describe())
    }
}
