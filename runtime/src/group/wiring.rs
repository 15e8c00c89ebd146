//! What a savepoint must know of a topology besides its signature. The command-line tool does not have the
//! topology, so each member puts this into its report in the control topic.

use std::collections::{BTreeMap, BTreeSet};

use millbeck_core::partitioner::Partitioner;
use millbeck_processor::topology::{Destination, Subscription, Topology, repartition_topic};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::topics::plan::TopicPlan;

/// How many bytes of a key come before and after the part that is hashed to choose a partition.
pub(crate) type Margins = (usize, usize);

/// How records and keys find their tasks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Wiring {
    /// By the topic's name without the application's id.
    pub repartitions: BTreeMap<String, Repartition>,
    /// The stores whose keys are known to hold their records' keys, and where.
    pub record_keys: BTreeMap<String, Margins>,
    /// The setting `partitioners`: a partitioner's name, or `None` for a custom one, by topic.
    pub partitioners: BTreeMap<String, Option<String>>,
    /// The user's topics that the application both writes and reads.
    pub loops: BTreeSet<String>,
    /// The numbers of the sub-topologies on whose time no result depends.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub timeless: BTreeSet<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Repartition {
    /// Whether the topology gives the topic's partition count.
    pub is_fixed: bool,
    /// The numbers of the sub-topologies that write it.
    pub writers: BTreeSet<usize>,
    /// `None` for a custom partitioner.
    pub partitioner: Option<String>,
    pub key: Margins,
}

impl Wiring {
    pub fn of(topology: &Topology, config: &Config) -> Self {
        let (id, subs) = (config.application_id(), topology.sub_topologies());
        let (partitioners, mut wiring) = (&config.task.partitioners, Self::default());
        let name_of = |partitioner: Option<Partitioner>| partitioner.map(|it| it.name().to_owned());
        let sources = || subs.iter().flat_map(|sub| &sub.sources);
        for source in sources() {
            let Subscription::Repartition { name, partitions } = &source.subscription else {
                continue;
            };
            let topic = repartition_topic(id, name);
            let repartition = Repartition {
                is_fixed: partitions.is_some(),
                writers: TopicPlan::writers(topology, config, &topic).collect(),
                partitioner: name_of(
                    partitioners.known(&topic, source).filter(|_| source.is_placed_by_key),
                ),
                key: (0, source.unhashed_tail),
            };
            wiring.repartitions.insert(name.clone(), repartition);
        }
        let stores = subs.iter().flat_map(|sub| &sub.stores);
        wiring.record_keys =
            stores.filter_map(|it| Some((it.name.to_string(), it.record_key_margins()?))).collect();
        wiring.partitioners =
            partitioners.0.iter().map(|(topic, it)| (topic.clone(), name_of(*it))).collect();
        for destination in subs.iter().flat_map(|sub| &sub.destinations) {
            if let Destination::Topic(topic) = destination
                && sources().any(|source| source.reads(topic, id))
            {
                wiring.loops.insert(topic.clone());
            }
        }
        wiring.timeless = (0..subs.len()).filter(|&sub| !subs[sub].timing.minds_time).collect();
        wiring
    }
}
