//! The in-memory cluster's producer, with transactions and fencing.

use std::sync::Arc;

use async_trait::async_trait;
use millbeck_core::{Batch, Error, ErrorKind, TopicPartition};
use tokio::sync::watch;

use super::broker::{Broker, Transaction};
use super::{Connection, Fault};
use crate::cluster::{
    CommittedOffset, Ends, MembershipState, Producer, ProducerSpec, Result, evicted,
};

pub(super) struct MemoryProducer {
    connection: Connection,
    membership_state: watch::Receiver<MembershipState>,
    /// The transactional id, and the epoch that this producer was given.
    identity: Option<(String, u64)>,
    tracks: bool,
    ends: Ends,
    /// As with a real producer, a failed delivery shows only later.
    failure: Option<Error>,
}

impl MemoryProducer {
    pub fn new(
        connection: Connection,
        membership_state: watch::Receiver<MembershipState>,
        spec: ProducerSpec,
    ) -> Self {
        let identity = spec.transactional_id.map(|id| {
            let epoch = connection.cluster.change(|broker| broker.fence(&id));
            (id, epoch)
        });
        Self {
            connection,
            membership_state,
            identity,
            tracks: spec.tracks,
            ends: Ends::new(),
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

    /// The producer's open transaction, which is begun if necessary. `None` if the producer is not
    /// transactional.
    fn transaction<'a>(&self, broker: &'a mut Broker) -> Result<Option<&'a mut Transaction>> {
        let Some(id) = self.transactional_id(broker)? else { return Ok(None) };
        let number = broker.fresh_number();
        let begin = || {
            let Connection { cluster, config } = &self.connection;
            cluster.expire_later(id.to_owned(), number, config.transaction_timeout);
            let group = config.application_id().to_owned();
            Transaction { number, group, ..Transaction::default() }
        };
        Ok(Some(
            broker.transactionals.entry(id.to_owned()).or_default().open.get_or_insert_with(begin),
        ))
    }

    /// Sends the offsets. This is the first of a commit's two requests, and the only one that checks the
    /// member id.
    fn send_offsets(
        &self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()> {
        self.connection.cluster.change(|broker| {
            if self.membership_state.borrow().member_id.as_deref() != Some(member_id) {
                return Err(evicted(member_id));
            }
            broker.take_fault(Fault::RefuseCommit)?;
            match self.transaction(broker)? {
                Some(transaction) => transaction.offsets.extend(offsets),
                None => {
                    broker.group(self.connection.config.application_id()).offsets.extend(offsets)
                }
            }
            Ok(())
        })
    }

    /// Commits or aborts the open transaction, if there is one.
    fn end_transaction(&self, commit: bool) -> Result<()> {
        self.connection.cluster.change(|broker| {
            self.transactional_id(broker)?.inspect(|id| broker.end_transaction(id, commit));
            Ok(())
        })
    }

    fn deliver(
        &mut self,
        broker: &mut Broker,
        topic: &Arc<str>,
        records: &Batch<u32>,
        track: bool,
    ) -> Result<()> {
        broker.take_fault(Fault::FailDelivery)?;
        for (index, (record, &partition)) in records.iter().enumerate() {
            let at = TopicPartition::new(topic.clone(), partition);
            let transaction = self.transaction(broker)?.map(|transaction| {
                transaction.partitions.insert(at.clone());
                transaction.number
            });
            let end = broker.log(&at)?.append(record, transaction);
            if track && self.tracks && index + 1 == records.len() {
                self.ends.insert(at, end.into());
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

    async fn flush(&mut self) -> Result<Ends> {
        self.failure.clone().map_or(Ok(()), Err)?;
        Ok(std::mem::take(&mut self.ends))
    }

    async fn commit(
        &mut self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()> {
        self.send_offsets(offsets, member_id)?;
        self.end_transaction(true)?;
        self.connection.cluster.inspect(|broker| broker.take_fault(Fault::LoseCommitReply))
    }

    async fn abort(&mut self) {
        let _ = self.end_transaction(false);
    }
}
