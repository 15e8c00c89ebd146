//! An upgrade run's own Kafka clients, which feed the application, watch it and read its results.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::model::Payments;

pub const PARTITIONS: i32 = 3;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Clients {
    /// The `application.id`, with which the names of all the run's topics begin.
    id: String,
    config: ClientConfig,
    producer: BaseProducer,
    /// Reads uncommitted, so that it never waits for an open transaction.
    watcher: BaseConsumer,
}

impl Clients {
    /// Also creates the input and output topics.
    pub fn new(broker: &str, id: &str) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", broker);
        let admin: AdminClient<DefaultClientContext> = config.create()?;
        let names = [(format!("{id}-payments"), PARTITIONS), (format!("{id}-results"), 1)];
        let topics =
            names.each_ref().map(|(name, n)| NewTopic::new(name, *n, TopicReplication::Fixed(1)));
        let created = block_on(admin.create_topics(&topics, &AdminOptions::new()))?;
        ensure!(created.iter().all(Result::is_ok), "cannot create the topics: {created:?}");
        let mut producer = config.clone();
        let producer = producer.set("enable.idempotence", "true").set("partitioner", "murmur2");
        config.set("group.id", id).set("enable.auto.commit", "false");
        let watcher = config.clone().set("isolation.level", "read_uncommitted").create()?;
        Ok(Self { id: id.into(), config, producer: producer.create()?, watcher })
    }

    pub fn write(&self, payments: Payments, numbers: impl Iterator<Item = u64>) -> Result<()> {
        let topic = format!("{}-payments", self.id);
        for number in numbers {
            let (key, value) = (Payments::order(number).to_string(), number.to_string());
            let record = BaseRecord::to(&topic).key(&key).payload(&value);
            let record = record.timestamp(payments.time(number).try_into()?);
            self.producer.send(record).map_err(|(error, _)| error)?;
        }
        Ok(self.producer.flush(TIMEOUT)?)
    }

    /// How many payments the application has committed as read.
    pub fn committed_payments(&self) -> Result<u64> {
        let mut inputs = TopicPartitionList::new();
        inputs.add_partition_range(&format!("{}-payments", self.id), 0, PARTITIONS - 1);
        let committed = self.watcher.committed_offsets(inputs, TIMEOUT)?;
        let offsets = committed.elements().into_iter().map(|it| match it.offset() {
            Offset::Offset(offset) => offset.unsigned_abs(),
            _ => 0,
        });
        Ok(offsets.sum())
    }

    /// The sum of the end offsets of all the application's changelogs.
    pub fn changelog_ends(&self) -> Result<u64> {
        let (metadata, mut sum) = (self.watcher.fetch_metadata(None, TIMEOUT)?, 0);
        let names = metadata.topics().iter().map(|topic| topic.name());
        for name in names.filter(|it| it.starts_with(&self.id) && it.ends_with("-changelog")) {
            for partition in 0..PARTITIONS {
                sum += self.watcher.fetch_watermarks(name, partition, TIMEOUT)?.1.unsigned_abs();
            }
        }
        Ok(sum)
    }

    /// The client id of the group's leader, which is the member that is assigned the control topic.
    /// `None` during a rebalance, and while a new broker is loading its groups.
    pub fn leader(&self) -> Option<String> {
        let groups = self.watcher.fetch_group_list(Some(&self.id), TIMEOUT).ok()?;
        let stable = groups.groups().iter().filter(|group| group.state() == "Stable");
        let leader = stable.flat_map(|group| group.members()).find(|member| {
            String::from_utf8_lossy(member.assignment().unwrap_or_default()).contains(&self.id)
        });
        leader.map(|member| member.client_id().into())
    }

    /// The keys and values of all committed results.
    pub fn results(&self) -> Result<Vec<(String, String)>> {
        let mut config = self.config.clone();
        config.set("isolation.level", "read_committed").set("enable.partition.eof", "true");
        let (reader, mut all): (BaseConsumer, _) = (config.create()?, TopicPartitionList::new());
        all.add_partition_offset(&format!("{}-results", self.id), 0, Offset::Beginning)?;
        reader.assign(&all)?;
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or_default()).into();
        let mut results = Vec::new();
        loop {
            match reader.poll(TIMEOUT).context("cannot read the results")? {
                Ok(result) => results.push((text(result.key()), text(result.payload()))),
                Err(KafkaError::PartitionEOF(_)) => return Ok(results),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
