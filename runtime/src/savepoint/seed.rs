//! Makes a savepoint of an application that has yet to run, with its stores' first rows from iterators.

use std::collections::BTreeMap;

use anyhow::Context as _;
use millbeck_core::partitioner::Partitioner;
use millbeck_core::{Error, ErrorKind, RawRecord, Timestamp, catch_panic};
use millbeck_processor::store::{KeyValue, Store, StorePlan};
use millbeck_processor::task::Position;
use millbeck_processor::topology::{OffsetReset, Topology};

use super::client::Client;
use super::manifest::{FORMAT_VERSION, Manifest, Role, Topic};
use super::parts::{Origin, PartWriter};
use super::{Location, Savepoint};
use crate::clients::retry::persist;
use crate::cluster::offsets;
use crate::config::Config;
use crate::group::TopologySignature;
use crate::group::wiring::Wiring;
use crate::tasks::rescaled::Rescaled;
use crate::topics::Topics;

/// Builds a savepoint in which stores have rows and no input has been processed. Restoring it gives an application its
/// first state, such as balances from a database.
pub struct Seed {
    topology: Topology,
    config: Config,
    location: Location,
    manifest: Manifest,
    parts: PartWriter,
    /// The number of records for each partition, by its topic's index in the manifest.
    counts: BTreeMap<(usize, u32), i64>,
}

millbeck_core::debug_by_name!(Seed);

impl Seed {
    /// Begins a savepoint in a new folder under `parent`. Its offsets are the inputs' present starts, or their ends if
    /// `auto.offset.reset` is `latest`. Nothing is written to the cluster.
    ///
    /// # Errors
    /// If a topic is missing or does not fit the topology, or the cluster is unreachable.
    pub async fn new(
        topology: &Topology,
        config: &Config,
        parent: &Location,
    ) -> Result<Self, Error> {
        let client = Client::new(config)?;
        let topics = persist(config, || planned_topics(&client, topology)).await?;
        let manifest = Manifest {
            version: FORMAT_VERSION,
            application_id: config.application_id().into(),
            created: config.environment.now(),
            topology: TopologySignature::of(topology),
            wiring: Some(Wiring::of(topology, config)),
            topics,
            parts: Vec::new(),
        };
        let location = parent.fresh_child(config)?;
        let (parts, counts) = (PartWriter::new(location.clone(), config), BTreeMap::new());
        Ok(Self {
            topology: topology.clone(),
            config: config.clone(),
            location,
            manifest,
            parts,
            counts,
        })
    }

    /// Adds rows to a key-value store that has a changelog. A table of the DSL has `Timestamped` values. Each row goes to
    /// the task that gets the records with its key, by murmur2 or the setting `partitioners`. Of rows with one key, the
    /// last counts.
    ///
    /// # Errors
    /// If the topology has no such store, a row does not encode, the store's inputs have a custom partitioner, or the
    /// storage fails.
    pub async fn fill<K: Send + 'static, V: Send + 'static>(
        mut self,
        store: &Store<KeyValue<K, V>>,
        rows: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, Error> {
        let (topology, name) = (self.topology.clone(), store.name());
        let refused =
            |why: &str| Error::new(ErrorKind::Topology, format!("the store {name:?} {why}"));
        let topic =
            self.manifest.topics.iter().position(|it| self.manifest.store_of(it) == Some(name));
        let plan = topology.all_stores().find(|plan| *plan.name == *name);
        let Some(((topic, plan), codec)) =
            topic.zip(plan).zip(plan.and_then(StorePlan::codec::<K, V>))
        else {
            return Err(refused("is not one of the topology's stores with a changelog"));
        };
        let Topic { partitions, sub_topology, .. } = self.manifest.topics[topic];
        let partitioner = self.manifest.partitioner(sub_topology, &self.config);
        let partitioner = partitioner
            .ok_or_else(|| refused("has inputs with a custom partitioner, or different ones"))?;
        self.have_input_checked(sub_topology, partitioner);
        let (mut key_buffer, mut value_buffer) = (Vec::new(), Vec::new());
        for (number, (key, value)) in rows.into_iter().enumerate() {
            let encode = || {
                let key = codec.encode_store_key(&key, &mut key_buffer)?;
                let value =
                    codec.encode_value(&value, &mut value_buffer)?.context("the value is null")?;
                let (mut timestamp, mut value) = (self.manifest.created, value);
                if let Some((&own, rest)) =
                    value.split_first_chunk().filter(|_| plan.layout.timestamped)
                {
                    (timestamp, value) = (Timestamp::from_millis(i64::from_be_bytes(own)), rest);
                }
                let partition = partitioner.partition(codec.key.partition_key(key), partitions);
                let count = self.counts.entry((topic, partition)).or_default();
                let record = RawRecord {
                    key: Some(key),
                    value: Some(value),
                    timestamp,
                    ..RawRecord::default()
                };
                self.parts.push(Origin { topic, partition, offset: *count }, &record);
                *count += 1;
                Ok(())
            };
            catch_panic(encode).map_err(|cause| {
                Error::new(
                    ErrorKind::Produce,
                    format!("row {number} for the store {name:?} does not encode"),
                )
                .caused_by(cause)
            })?;
            if self.parts.is_full() {
                self.parts.write().await?;
            }
        }
        Ok(self)
    }

    /// Has a sub-topology's tasks stop at a record that `partitioner` would not have sent to them.
    fn have_input_checked(&mut self, sub_topology: usize, partitioner: Partitioner) {
        let inputs = self.manifest.topics.iter_mut().filter(|it| it.sub_topology == sub_topology);
        for committed in inputs.flat_map(|it| &mut it.offsets).flatten() {
            *committed =
                offsets::encode(offsets::decode(committed), &vec![Rescaled(partitioner).memo()]);
        }
    }

    /// Completes the savepoint.
    ///
    /// # Errors
    /// If the storage fails.
    pub async fn finish(mut self) -> Result<Savepoint, Error> {
        self.manifest.parts = self.parts.finish().await?;
        Savepoint::finish(self.location, self.manifest).await
    }
}

/// The inputs with their first offsets, and the internal topics as a first start would create them.
async fn planned_topics(client: &Client, topology: &Topology) -> Result<Vec<Topic>, Error> {
    let (cluster, config) = (&*client.cluster, &*client.config);
    let found = Topics::look(cluster, topology, config, None).await?;
    let mut specs = Vec::from_iter(found.plan.internal.iter().map(|it| it.spec.clone()));
    let replicas = found.replicate_like_inputs(cluster, config, &mut specs).await?;
    let mut topics = BTreeMap::from_iter(specs.into_iter().map(|spec| {
        let (name, partitions, settings, offsets) =
            (spec.name, spec.partitions, spec.config, Vec::new());
        let role = Role::Control;
        (
            name.clone(),
            Topic { name, role, id: 0, sub_topology: 0, partitions, replicas, settings, offsets },
        )
    }));
    for (sub_topology, (sub, inputs)) in
        topology.sub_topologies().iter().zip(&found.plan.inputs).enumerate()
    {
        for name in sub.stores.iter().filter_map(|it| it.changelog_topic(client.id())) {
            topics
                .entry(name)
                .and_modify(|it| (it.role, it.sub_topology) = (Role::Changelog, sub_topology));
        }
        for input in inputs {
            let (name, partitions, offsets) = (input.name.clone(), input.partitions, Vec::new());
            let (role, id, settings) =
                (Role::Input, found.info(&name).map_or(0, |it| it.id), BTreeMap::new());
            let own =
                Topic { name, role, id, sub_topology, partitions, replicas, settings, offsets };
            let topic = topics.entry(input.name.clone()).or_insert(own);
            if input.repartition {
                (topic.role, topic.sub_topology) = (Role::Repartition, sub_topology);
                topic.offsets = vec![None; partitions as usize];
                continue;
            }
            let policy = sub.sources[input.source].offset_reset.or(config.offset_reset);
            for at in Vec::from_iter(topic.each_partition()) {
                let extent = cluster.extent(&at).await?;
                let offset =
                    if policy == Some(OffsetReset::Latest) { extent.end } else { extent.start };
                topic.offsets.push(Some(offsets::encode(
                    Position { offset, ..Position::default() },
                    &Vec::new(),
                )));
            }
        }
    }
    Ok(topics.into_values().collect())
}
