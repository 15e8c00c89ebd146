//! Writes a run's input in transactions, so that a backlog can lie on the broker before the side may read it.

use anyhow::Result;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::input::Record;
use crate::data::{Broker, PARTITIONS, TIMEOUT, send};

pub struct Feed {
    topic: String,
    producer: BaseProducer,
}

impl Feed {
    pub fn create(broker: &Broker, topic: &str) -> Result<Self> {
        broker.create_topic(topic)?;
        let mut config = broker.config.clone();
        let producer: BaseProducer = config
            .set("transactional.id", topic)
            // A tail's transaction stays open while the side works off a backlog. This is the most that a broker allows.
            .set("transaction.timeout.ms", "900000")
            .set("compression.type", "lz4")
            .set("linger.ms", "50")
            .set("batch.size", "262144")
            .set("retry.backoff.ms", "5")
            .create()?;
        // Otherwise the first records wait for a periodic look at unknown topics.
        producer.client().fetch_metadata(Some(topic), TIMEOUT)?;
        producer.init_transactions(TIMEOUT)?;
        Ok(Self { topic: topic.into(), producer })
    }

    /// Deals the records out to the partitions, in a transaction that stays open until `release`.
    pub fn stage<'a>(&self, records: impl IntoIterator<Item = &'a Record>) -> Result<()> {
        self.producer.begin_transaction()?;
        for (record, partition) in records.into_iter().zip((0..PARTITIONS).cycle()) {
            let to = BaseRecord::to(&self.topic).partition(partition);
            send(&self.producer, to.timestamp(record.timestamp).payload(&*record.json))?;
        }
        Ok(self.producer.flush(TIMEOUT)?)
    }

    /// Lets the side read what is staged.
    pub fn release(&self) -> Result<()> {
        Ok(self.producer.commit_transaction(TIMEOUT)?)
    }
}
