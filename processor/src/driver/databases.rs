//! How the test driver writes to the databases of its topology's database sinks.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::{Result, ensure};
use millbeck_core::{Batch, Error, ErrorKind, RawRecord};

use super::{APPLICATION_ID, TestDriver};
use crate::database::{DatabasePlan, PositionChange, StoredPosition};
use crate::topology::Topology;

/// The results that wait for `TestDriver::write_to_databases`.
pub(super) struct Unwritten {
    /// Stands for the id of every internal topic. Each driver has its own, so that a position which another
    /// driver has left in a database is not taken for progress.
    topic_id: u128,
    /// By the internal topic's name.
    sinks: BTreeMap<String, Sink>,
}

struct Sink {
    plan: Arc<DatabasePlan>,
    /// Each partition's records, tagged with their offsets.
    partitions: BTreeMap<u32, Batch<i64>>,
}

impl Unwritten {
    pub fn new(topology: &Topology) -> Self {
        let sinks = topology.sub_topologies().iter().filter_map(|sub| {
            let name = sub.sources.first()?.subscription.repartition()?;
            let sink = Sink { plan: sub.database.clone()?, partitions: BTreeMap::new() };
            Some((crate::plan::repartition_topic(APPLICATION_ID, name), sink))
        });
        Self { topic_id: RandomState::new().hash_one(()).into(), sinks: sinks.collect() }
    }

    /// Keeps a record if `topic` is that of a database sink.
    pub fn note(&mut self, topic: &str, partition: u32, record: &RawRecord<'_>, offset: i64) {
        if let Some(sink) = self.sinks.get_mut(topic) {
            sink.partitions.entry(partition).or_default().push(record.clone(), offset);
        }
    }
}

impl TestDriver {
    /// Writes the results that have reached the database sinks to their databases. Until this is called, the
    /// driver opens no connection.
    ///
    /// It also checks each [`Database`](crate::database::Database): a position must read back as it was
    /// written, and an empty batch that expects an outdated position must fail.
    ///
    /// # Errors
    /// [`ErrorKind::Produce`] if a database fails, or fails that check. The driver does not wait for an outage
    /// to end. Call this again, and it goes on from the position that the database has.
    pub async fn write_to_databases(&mut self) -> Result<(), Error> {
        let Unwritten { topic_id, sinks } = &mut self.unwritten;
        for (topic, Sink { plan, partitions }) in sinks {
            while let Some(waiting) = partitions.first_entry() {
                let written = write(plan, (topic, *topic_id, *waiting.key()), waiting.get()).await;
                written.map_err(|cause| {
                    let message = format!("the database sink {:?} cannot write", plan.name);
                    Error::new(ErrorKind::Produce, message).caused_by(cause)
                })?;
                waiting.remove();
            }
        }
        Ok(())
    }
}

/// Takes a partition over, and writes those of `records` that the database does not have.
async fn write(
    plan: &DatabasePlan,
    (topic, topic_id, partition): (&str, u128, u32),
    records: &Batch<i64>,
) -> Result<()> {
    let partition = plan.partition(APPLICATION_ID, partition);
    let mut connection = plan.connector.connect().await?;
    let found = connection.position(&partition).await?;
    let own = found.as_deref().and_then(StoredPosition::parse).filter(|it| it.topic_id == topic_id);
    let (next, writer) = own.map_or_else(Default::default, |it| (it.next, it.writer + 1));
    let mut position = StoredPosition { topic_id, next, writer };
    let change = |expected, position: StoredPosition| PositionChange {
        partition: partition.clone(),
        expected,
        position: position.to_string(),
        takes_over: false,
    };
    let takeover = PositionChange { takes_over: true, ..change(found, position) };
    connection.write(takeover.clone()).await?;
    let records = Vec::from_iter(records.iter().filter(|(_, offset)| **offset >= next.offset));
    for batch in records.chunks(plan.max_batch_records) {
        let expected = position.to_string();
        for (record, offset) in batch {
            connection.add(topic, record.clone())?;
            position.next.offset = **offset + 1;
        }
        connection.write(change(Some(expected), position)).await?;
    }
    ensure!(
        connection.position(&partition).await? == Some(position.to_string()),
        "`Database::position` does not give the position that `write` has stored"
    );
    ensure!(
        connection.write(PositionChange { takes_over: false, ..takeover }).await.is_err(),
        "`Database::write` took a batch whose `expected` is not the stored position, so records could \
         be written twice"
    );
    Ok(())
}
