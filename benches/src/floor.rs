//! The least that copying a topic can cost with rdkafka: one thread, batch reads, no delivery
//! reports, no checksums, and no framework.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use millbeck_native::{Message, Queue};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::job::{Guarantee, Job, Progress};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(job: &Job) -> Result<()> {
    let transactional = job.guarantee == Guarantee::ExactlyOnceV2;
    let (consumer, producer) = connect(job, transactional)?;
    let queue = Queue::of_consumer(&consumer).map_err(|failure| anyhow!("{failure:?}"))?;
    let mut positions = vec![0; job.ends.len()];
    consumer.assign(&offsets(job, &positions)?)?;

    let interval = Duration::from_millis(if transactional { 100 } else { 30_000 });
    let (progress, mut done) = (Progress::new(job), false);
    while !done {
        let began = Instant::now();
        if transactional {
            producer.begin_transaction()?;
        }
        while !done && began.elapsed() < interval {
            let messages = queue.consume(1000, Duration::from_millis(10));
            done = progress.add(messages.len() as i64);
            for message in messages {
                copy(&message, &producer, &job.application_id)?;
                positions[message.partition() as usize] = message.offset() + 1;
            }
            producer.poll(Duration::ZERO);
        }
        ensure!(
            millbeck_native::flush(producer.client(), TIMEOUT),
            "some records were not delivered"
        );
        if transactional {
            let group = consumer.group_metadata().context("no group")?;
            producer.send_offsets_to_transaction(&offsets(job, &positions)?, &group, TIMEOUT)?;
            producer.commit_transaction(TIMEOUT)?;
        } else {
            consumer.commit(&offsets(job, &positions)?, CommitMode::Sync)?;
        }
    }
    // The harness reads this process's figures, and then ends it.
    loop {
        std::thread::park();
    }
}

fn connect(job: &Job, transactional: bool) -> Result<(Arc<BaseConsumer>, BaseProducer)> {
    let mut consumer = ClientConfig::new();
    consumer.set("bootstrap.servers", &job.broker);
    let mut producer = consumer.clone();
    consumer.set("group.id", &job.application_id).set("fetch.queue.backoff.ms", "5");
    consumer.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
    producer.set("linger.ms", "100").set("retry.backoff.ms", "2");
    producer.set("enable.idempotence", "true").set("delivery.report.only.error", "true");
    if transactional {
        producer.set("transactional.id", &job.application_id);
    }
    let producer: BaseProducer = producer.create()?;
    if transactional {
        producer.init_transactions(TIMEOUT)?;
    }
    Ok((Arc::new(consumer.create()?), producer))
}

fn copy(message: &Message<'_>, producer: &BaseProducer, topic: &str) -> Result<()> {
    if let Some(code) = message.event() {
        bail!("cannot read: {code}");
    }
    let record = BaseRecord::<[u8], [u8]>::to(topic)
        .partition(message.partition())
        .timestamp(message.timestamp());
    let mut record = BaseRecord { key: message.key(), payload: message.payload(), ..record };
    while let Err((error, returned)) = producer.send(record) {
        ensure!(error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull), error);
        producer.poll(Duration::from_millis(1));
        record = returned;
    }
    Ok(())
}

fn offsets(job: &Job, positions: &[i64]) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, &offset) in (0..).zip(positions) {
        list.add_partition_offset(&job.input, partition, Offset::Offset(offset))?;
    }
    Ok(list)
}
