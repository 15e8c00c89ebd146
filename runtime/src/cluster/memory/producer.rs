//! The in-memory cluster's producer, with transactions and fencing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use millbeck_core::{Batch, Error, ErrorKind, Timestamp, TopicPartition};
use tokio::sync::watch;

use super::broker::Broker;
use super::{Connection, Fault};
use crate::cluster::{CommittedOffset, Producer, ProducerSpec, Result, Seat, evicted};

pub(super) struct MemoryProducer {
    connection: Connection,
    seat: watch::Receiver<Seat>,
    /// The transactional id, and the epoch that this producer was given.
    identity: Option<(String, u64)>,
    tracks: bool,
    ends: HashMap<TopicPartition, i64>,
    /// As with a real producer, a failed delivery shows only later.
    failure: Option<Error>,
}

fn injected(fault: Fault) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the injected fault {fault:?}"))
}

impl MemoryProducer {
    pub fn new(connection: Connection, seat: watch::Receiver<Seat>, spec: ProducerSpec) -> Self {
        let identity = spec.transactional_id.map(|id| {
            let epoch = connection.cluster.change(|broker| broker.fence(&id));
            (id, epoch)
        });
        Self {
            connection,
            seat,
            identity,
            tracks: spec.tracks,
            ends: HashMap::new(),
            failure: None,
        }
    }

    /// The transactional id, if there is one and it is still this producer's.
    fn transactional_id(&self, broker: &Broker) -> Result<Option<&str>> {
        match &self.identity {
            Some((id, epoch)) if broker.transactionals[id].epoch != *epoch => Err(Error::new(
                ErrorKind::Fenced,
                "the transaction timed out, or a newer producer has its id",
            )),
            identity => Ok(identity.as_ref().map(|(id, _)| id.as_str())),
        }
    }

    /// Adds a partition to the transaction, which begins if it has not.
    fn enlist(&self, broker: &mut Broker, at: &TopicPartition) -> Result<Option<u64>> {
        let Some(id) = self.transactional_id(broker)? else { return Ok(None) };
        let number = broker.fresh_number();
        let (transaction, partitions) =
            broker.transactionals.entry(id.to_owned()).or_default().open.get_or_insert_with(|| {
                self.expire_later(id.to_owned(), number);
                (number, HashSet::new())
            });
        partitions.insert(at.clone());
        Ok(Some(*transaction))
    }

    fn expire_later(&self, id: String, transaction: u64) {
        let (cluster, timeout) =
            (self.connection.cluster.clone(), self.connection.config.transaction_timeout);
        tokio::spawn(async move {
            tokio::time::sleep(timeout).await;
            cluster.change(|broker| {
                if broker.transactionals[&id]
                    .open
                    .as_ref()
                    .is_some_and(|(open, _)| *open == transaction)
                {
                    broker.fence(&id);
                }
            });
        });
    }

    fn deliver(
        &mut self,
        broker: &mut Broker,
        topic: &Arc<str>,
        records: &Batch<u32>,
        track: bool,
    ) -> Result<()> {
        if let Some(fault) = broker.take_fault(&[Fault::FailDelivery]) {
            return Err(injected(fault));
        }
        for (index, (mut record, &partition)) in records.iter().enumerate() {
            let at = TopicPartition::new(topic.clone(), partition);
            // As librdkafka does.
            if record.timestamp == Timestamp::EPOCH {
                record.timestamp = Timestamp::now();
            }
            let transaction = self.enlist(broker, &at)?;
            let end = broker.log(&at)?.append(record, transaction);
            if track && self.tracks && index + 1 == records.len() {
                self.ends.insert(at, end);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Producer for MemoryProducer {
    async fn send(&mut self, topic: Arc<str>, records: Batch<u32>, track: bool) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let cluster = self.connection.cluster.clone();
        self.failure = cluster.change(|broker| self.deliver(broker, &topic, &records, track)).err();
        Ok(())
    }

    async fn flush(&mut self) -> Result<HashMap<TopicPartition, i64>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        Ok(std::mem::take(&mut self.ends))
    }

    async fn commit(
        &mut self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()> {
        self.connection.cluster.change(|broker| {
            if self.seat.borrow().member_id.as_deref() != Some(member_id) {
                return Err(evicted(member_id));
            }
            let transactional_id = self.transactional_id(broker)?;
            let fault = broker.take_fault(&[Fault::RefuseCommit, Fault::LoseCommitReply]);
            if fault != Some(Fault::RefuseCommit) {
                broker.group(self.connection.config.application_id()).offsets.extend(offsets);
                transactional_id.inspect(|id| broker.end_transaction(id, true));
            }
            fault.map_or(Ok(()), |fault| Err(injected(fault)))
        })
    }

    async fn abort(&mut self) {
        self.connection.cluster.change(|broker| {
            if let Ok(Some(id)) = self.transactional_id(broker) {
                broker.end_transaction(id, false);
            }
        });
    }
}
