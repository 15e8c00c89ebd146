//! Writes a run's input in transactions, so that a backlog can lie on the broker before the side may read it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::input::Record;
use crate::data::{Broker, PARTITIONS, START, TIMEOUT, send};

const WAKE_INTERVAL: Duration = Duration::from_millis(20);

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

    /// Aborts one small transaction after another while `wait` runs. A consumer that has read everything gets no
    /// record from them, but its poll returns. Nothing may be staged.
    pub fn waking_consumers<T>(&self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let waker = scope.spawn(|| -> Result<()> {
                while !is_over.load(Ordering::Relaxed) {
                    self.stage([&Record { timestamp: START, json: Box::default() }])?;
                    self.producer.abort_transaction(TIMEOUT)?;
                    std::thread::sleep(WAKE_INTERVAL);
                }
                Ok(())
            });
            let outcome = wait();
            is_over.store(true, Ordering::Relaxed);
            waker.join().expect("the waker panicked").and(outcome)
        })
    }
}
