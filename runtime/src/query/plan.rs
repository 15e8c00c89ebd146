//! Where in an application a store is, and what a demanded position means for it.

use std::collections::BTreeSet;

use millbeck_core::partitioner::partition_for_key;
use millbeck_core::{TaskId, TopicPartition};
use millbeck_processor::store::StorePlan;
use tokio::time::sleep;

use super::{Position, RETRY_INTERVAL, refused};
use crate::cluster::{Result, is_transient};
use crate::instance::Instance;
use crate::layout::Layout;

#[derive(Clone, Copy)]
pub(super) struct Place {
    /// `None` for a global store.
    pub sub: Option<usize>,
    pub index: usize,
}

impl Place {
    pub fn named<'a>(instance: &'a Instance, name: &str) -> Result<(Self, &'a StorePlan)> {
        let topology = &instance.topology;
        let subs = topology
            .sub_topologies()
            .iter()
            .enumerate()
            .map(|(sub, it)| (Some(sub), &it.stores[..]));
        let found = subs.chain([(None, topology.global_stores())]).find_map(|(sub, stores)| {
            let index = stores.iter().position(|store| *store.name == *name)?;
            Some((Self { sub, index }, &stores[index]))
        });
        found.ok_or_else(|| refused(format!("this application has no store {name:?}")))
    }

    pub fn of(instance: &Instance, store: &StorePlan) -> Result<Self> {
        match Self::named(instance, &store.name)? {
            (place, found) if found.layout == store.layout => Ok(place),
            _ => Err(refused(format!(
                "this application's store {:?} is of another kind",
                store.name
            ))),
        }
    }

    pub fn task(self, partition: u32) -> Option<TaskId> {
        self.sub.map(|sub| TaskId::new(sub as u32, partition))
    }

    pub fn partitions(self, instance: &Instance) -> u32 {
        self.sub.map_or(1, |sub| instance.layout().task_count(sub))
    }

    /// By the topics that feed the store, which can have fewer partitions than its task's others.
    pub fn partition_of(self, instance: &Instance, key: &[u8]) -> u32 {
        let Some(sub) = self.sub else { return 0 };
        let (layout, sources) =
            (instance.layout(), &instance.topology.sub_topologies()[sub].store_sources);
        let feeding =
            layout.inputs[sub].iter().filter(|input| sources[self.index].contains(&input.source));
        partition_for_key(key, feeding.map(|input| input.partitions).max().unwrap_or(1))
    }

    /// Turns what is demanded of topics upstream into a demand of the store's own inputs. Once a
    /// record is committed, all that it has caused is within the ends of the repartition topics.
    pub async fn translate(self, instance: &Instance, demanded: &Position) -> Result<Position> {
        let layout = instance.layout();
        let reader = |topic: &str| {
            layout.inputs.iter().position(|inputs| inputs.iter().any(|it| it.name == topic))
        };
        for (at, _) in demanded.entries() {
            let inputs = layout.inputs.iter().flatten().map(|it| (&it.name, it.partitions));
            let internal = layout.internal.iter().map(|it| (&it.spec.name, it.spec.partitions));
            let mut known =
                inputs.chain(internal).chain(layout.globals.iter().map(|it| (&it.0, it.1)));
            if !known.any(|(name, partitions)| **name == *at.topic && at.partition < partitions) {
                return Err(refused(
                    "a position names a partition that the application does not read",
                )
                .on_partition(&at));
            }
        }
        let (Some(own), false) = (self.sub, demanded.is_empty()) else {
            return Ok(demanded.clone());
        };
        let (mut all, mut wave) = (demanded.clone(), demanded.clone());
        let writers = |topic: &str| {
            Vec::from_iter(Layout::writers(&instance.topology, &instance.config, topic))
        };
        let mut upstream = BTreeSet::from([own]);
        for _ in &layout.inputs {
            let inputs = upstream.iter().flat_map(|&sub| &layout.inputs[sub]);
            upstream.extend(Vec::from_iter(inputs.flat_map(|input| writers(&input.name))));
        }
        let inputs = Vec::from_iter(upstream.iter().flat_map(|&sub| &layout.inputs[sub]));
        // The store's own sub-topology is among these if records come back to it, as in a foreign-key join.
        let feeding = BTreeSet::from_iter(inputs.iter().flat_map(|input| writers(&input.name)));
        for _ in 0..inputs.iter().filter(|input| input.repartition).count() {
            let mut passed = BTreeSet::new();
            for (at, offset) in Vec::from_iter(wave.entries()) {
                if let Some(sub) = reader(&at.topic).filter(|sub| feeding.contains(sub)) {
                    await_commit(instance, at, offset).await?;
                    passed.insert(sub);
                }
            }
            wave = Position::default();
            for input in &inputs {
                let fed = writers(&input.name).iter().any(|sub| passed.contains(sub));
                for partition in 0..if fed { input.partitions } else { 0 } {
                    let at = TopicPartition::new(&*input.name, partition);
                    wave.advance(&at, end_of(instance, &at).await?);
                }
            }
            all.merge(&wave);
        }
        Ok(all)
    }
}

async fn await_commit(instance: &Instance, at: TopicPartition, offset: i64) -> Result<()> {
    loop {
        match instance.cluster.committed_offset(&at).await {
            Ok(committed) if committed.unwrap_or(0) >= offset => return Ok(()),
            Err(error) if !is_transient(&error) => return Err(error),
            _ => instance.commit_wanted.notify_one(),
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn end_of(instance: &Instance, at: &TopicPartition) -> Result<i64> {
    loop {
        match instance.cluster.extent(at).await {
            Err(error) if is_transient(&error) => sleep(RETRY_INTERVAL).await,
            extent => return Ok(extent?.end),
        }
    }
}
