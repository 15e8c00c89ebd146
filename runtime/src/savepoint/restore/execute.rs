//! Carries a restore out.
//!
//! Its first write is a record in the control topic that bars every instance from starting, and its last write deletes
//! that record. In between it deletes and creates everything that it fills, so it does not matter how far an earlier
//! attempt has got. The new topics' ids also make the instances discard their local stores.

use std::collections::BTreeMap;

use millbeck_core::{Batch, Error, ErrorKind, TopicPartition};

use super::RestorePlan;
use super::commits::{Commits, NewTopics};
use super::counts::Counts;
use super::routes::Routes;
use crate::clients::retry::persist;
use crate::cluster::{CommittedOffset, ProducerSpec, Result, TopicSpec, is_transient};
use crate::group::Outsider;
use crate::savepoint::client::Client;
use crate::savepoint::manifest::Role;
use crate::savepoint::parts::LoadedPart;
use crate::savepoint::{Progress, Savepoint};

/// Records are handed to the producer in batches of about this size, or of its share of the memory budget.
const BATCH_BYTES: usize = 256 << 10;

/// All that planning has decided. The lists are in the order of the manifest's topics.
pub(super) struct Work {
    pub savepoint: Savepoint,
    pub client: Client,
    pub names: Vec<String>,
    pub counts: Counts,
    pub routes: Routes,
    /// The number of records for each partition.
    pub records: Vec<Vec<i64>>,
    pub commits: Commits,
    pub delete: Vec<String>,
}

impl RestorePlan {
    /// Replaces the application's internal topics and offsets with the savepoint's. Its output topics stay as they are.
    /// `progress` counts files.
    ///
    /// # Errors
    /// If an instance is running, or the cluster or the storage fails. Once a restore has changed anything, no
    /// instance starts until one has finished. So after a failure, or if this call is dropped, plan and execute again.
    pub async fn execute(&self, progress: Progress<'_>) -> std::result::Result<(), Error> {
        let Work { client, savepoint, .. } = &self.work;
        let check_stopped = || persist(&client.config, || client.operator.check_stopped());
        check_stopped().await?;
        self.work.create(|role| role == Role::Control).await?;
        let mut outsider = client.outsider().await?;
        let was_barred = outsider.bar_instances(savepoint.location.to_string()).await?;
        let unfinished = |error: Error| {
            error.advise(
                "The restore is not finished, and no instance starts until it has been run again",
            )
        };
        let mut may_have_changed = was_barred;
        let begin = async {
            // An instance reads the control topic after it has joined. So it is either listed now, or sees the bar.
            check_stopped().await?;
            persist(&client.config, || self.work.settle_transactions()).await?;
            if let Err(error) = client.operator.cluster.delete_group().await {
                if !is_transient(&error) {
                    return Err(error.advise("A restore needs the ACL Delete on the group"));
                }
                may_have_changed = true;
                persist(&client.config, || client.operator.cluster.delete_group()).await?;
            }
            Ok(())
        };
        match begin.await {
            Ok(()) => self.work.replace(&mut outsider, progress).await.map_err(unfinished),
            Err(error) if may_have_changed => Err(unfinished(error)),
            Err(error) => outsider.admit_instances().await.map_err(unfinished).and(Err(error)),
        }
    }
}

impl Work {
    /// Replaces the topics, and commits the offsets in a group that has none.
    async fn replace(&self, outsider: &mut Outsider<'_>, progress: Progress<'_>) -> Result<()> {
        let (Client { config, operator, cluster }, manifest) =
            (&self.client, &*self.savepoint.manifest);
        let saved = manifest.topics.iter().zip(&self.names).filter(|it| it.0.has_records());
        let mut old = self.delete.clone();
        // An earlier execution of this same plan may have created these.
        old.extend(saved.map(|it| it.1).filter(|name| !self.delete.contains(name)).cloned());
        self.delete(old, outsider).await?;
        // The old reports go only now, since they tell a second attempt which topics to delete.
        outsider.start_afresh(manifest.topology.clone(), manifest.wiring.clone()).await?;
        self.create(|role| matches!(role, Role::Changelog | Role::Repartition)).await?;
        self.fill(outsider, progress).await?;

        let found = self.client.describe(self.names.clone()).await?;
        for (index, name) in
            self.names.iter().enumerate().filter(|it| manifest.topics[it.0].has_records())
        {
            for (partition, &records) in (0..).zip(&self.records[index]) {
                let at = TopicPartition::new(&**name, partition);
                let extent = persist(config, || cluster.extent_reaching(&at, records)).await?;
                if extent != (0..records) {
                    let message = format!(
                        "a partition has the offsets {extent:?} after {records} records were written"
                    );
                    return Err(Error::new(ErrorKind::Topic, message).on_partition(&at));
                }
            }
        }
        let ids =
            Vec::from_iter(self.names.iter().map(|name| found.get(name).map_or(0, |it| it.id)));
        let topics = NewTopics { names: &self.names, ids: &ids, ends: &self.records };
        let offsets = self.commits.encode(manifest, &topics, config.environment.now())?;
        persist(config, || async {
            outsider.check_alone().await?;
            operator.cluster.commit_from_outside(offsets.clone()).await?;
            self.confirm_committed(&offsets).await?;
            outsider.check_alone().await
        })
        .await?;
        outsider.admit_instances().await
    }

    /// Waits for the open transaction of an instance that was killed, which could otherwise commit over the restore.
    async fn settle_transactions(&self) -> Result<()> {
        let offsets = self.client.cluster.offsets_of(self.client.id()).await?;
        if !offsets.is_empty() {
            self.client.cluster.committed(offsets.into_keys().collect()).await?;
        }
        Ok(())
    }

    /// librdkafka reports no error if the broker has refused only some partitions' offsets, so they are read back.
    async fn confirm_committed(&self, offsets: &[(TopicPartition, CommittedOffset)]) -> Result<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        let found =
            self.client.cluster.committed(offsets.iter().map(|it| it.0.clone()).collect()).await?;
        for ((at, wanted), found) in offsets.iter().zip(found) {
            if found.is_none_or(|it| (it.offset, &it.metadata) != (wanted.offset, &wanted.metadata))
            {
                return Err(Error::new(ErrorKind::Unavailable, "an offset has not been committed")
                    .on_partition(at));
            }
        }
        Ok(())
    }

    /// Deletes those of `topics` that exist, and waits until they are gone.
    async fn delete(&self, topics: Vec<String>, outsider: &Outsider<'_>) -> Result<()> {
        let config = &self.client.config;
        for topic in self.client.describe(topics.clone()).await?.keys() {
            persist(config, || outsider.check_alone()).await?;
            persist(config, || self.client.operator.cluster.delete_topic(topic)).await?;
        }
        persist(config, || async {
            match self.client.describe(topics.clone()).await?.keys().next() {
                Some(topic) => {
                    Err(Error::new(ErrorKind::Unavailable, "a deleted topic is still there")
                        .on_topic(topic))
                }
                None => Ok(()),
            }
        })
        .await
    }

    /// Creates the missing topics of the `wanted` roles, and waits until their partitions have leaders.
    async fn create(&self, wanted: impl Fn(Role) -> bool) -> Result<()> {
        let Client { config, cluster, .. } = &self.client;
        let topics =
            self.savepoint.manifest.topics.iter().enumerate().filter(|it| wanted(it.1.role));
        let (mut specs, mut replicas) = (Vec::new(), 1);
        for (index, topic) in topics {
            let (name, partitions) = (self.names[index].clone(), self.counts.of_topic(index));
            specs.push(TopicSpec { name, partitions, config: topic.settings.clone() });
            replicas = replicas.max(topic.replicas);
        }
        persist(config, || async {
            let found =
                self.client.describe(specs.iter().map(|it| it.name.clone()).collect()).await?;
            let missing =
                Vec::from_iter(specs.iter().filter(|it| !found.contains_key(&it.name)).cloned());
            if let Some(first) = missing.first().map(|it| it.name.clone()) {
                cluster.create_topics(missing, replicas).await?;
                return Err(Error::new(ErrorKind::Unavailable, "a new topic is not visible yet")
                    .on_topic(&first));
            }
            for spec in &specs {
                for partition in 0..spec.partitions {
                    cluster.extent(&TopicPartition::new(&*spec.name, partition)).await?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Writes the savepoint's records.
    async fn fill(&self, outsider: &Outsider<'_>, progress: Progress<'_>) -> Result<()> {
        let (config, parts) = (&self.client.config, self.savepoint.manifest.parts.len());
        let settings =
            self.savepoint.manifest.topics.iter().zip(&self.names).filter(|it| it.0.has_records());
        let internal = Vec::from_iter(settings.map(|it| it.1.clone()));
        if parts == 0 || internal.is_empty() {
            return Ok(());
        }
        let settings =
            persist(config, || self.client.cluster.topic_configs(internal.clone())).await?;
        let limits = settings.values().filter_map(|it| it.get("max.message.bytes")?.parse().ok());
        let spec = ProducerSpec {
            max_batch_bytes: limits.min(),
            internal_topics: internal.into_iter().collect(),
            ..ProducerSpec::default()
        };
        let mut producer = self.client.producer(spec).await?;
        let batch_bytes = BATCH_BYTES.min(config.budget.held_output());
        for number in 0..parts {
            let (part, mut batches) = (
                LoadedPart::load(&self.savepoint, number).await?,
                BTreeMap::<_, Batch<u32>>::new(),
            );
            persist(config, || outsider.check_alone()).await?;
            for record in part.records() {
                let (origin, record) = record?;
                let (partition, batch) = (
                    self.routes.partition(origin, &record)?,
                    batches.entry(origin.topic).or_default(),
                );
                batch.push(record, partition);
                if batch.size() >= batch_bytes {
                    producer
                        .send(
                            self.names[origin.topic].as_str().into(),
                            std::mem::take(batch),
                            false,
                        )
                        .await?;
                }
            }
            for (topic, batch) in batches.into_iter().filter(|it| !it.1.is_empty()) {
                producer.send(self.names[topic].as_str().into(), batch, false).await?;
            }
            progress(number + 1, parts);
        }
        producer.flush().await.map(drop)
    }
}
