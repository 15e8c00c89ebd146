//! A test's own view of a real broker. It shares no code with the runtime's client.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use millbeck::{Headers, Record, Timestamp};
use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, Headers as _, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::bed::{PATIENCE, eventually, until};

pub type Raw = Record<Option<Vec<u8>>, Option<Vec<u8>>>;

#[derive(Clone)]
pub struct Kafka {
    pub address: String,
}

/// Keeps a test's blocking calls off the thread that its application runs on.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap()
}

pub fn offsets(topic: &str, partitions: i32, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_range(topic, 0, partitions - 1);
    list.set_all_offsets(offset).unwrap();
    list
}

/// Asks again while a broker that has just started is still finding or loading the group's coordinator.
pub fn ask_coordinator<T>(ask: impl Fn() -> KafkaResult<T>) -> T {
    use RDKafkaErrorCode::{CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator};
    let deadline = Instant::now() + PATIENCE;
    loop {
        let answer = ask();
        match answer.as_ref().err().and_then(KafkaError::rdkafka_error_code) {
            Some(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress)
                if Instant::now() < deadline => {}
            _ => return answer.unwrap(),
        }
    }
}

pub fn committed_offsets(
    consumer: &BaseConsumer,
    wanted: &TopicPartitionList,
) -> TopicPartitionList {
    ask_coordinator(|| consumer.committed_offsets(wanted.clone(), PATIENCE))
}

pub fn partition_count(consumer: &BaseConsumer, topic: &str) -> i32 {
    consumer.fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0].partitions().len() as i32
}

impl Kafka {
    pub fn shared() -> Self {
        Self {
            address: std::env::var("MILLBECK_TEST_BROKER").expect("no broker: run scripts/test"),
        }
    }

    pub fn config(&self, properties: &[(&str, &str)]) -> ClientConfig {
        // These clients come before Millbeck's, and would make OpenSSL free its state under them at exit.
        openssl_sys::init();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.address).set("retry.backoff.ms", "10");
        config.extend(properties.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
        config
    }

    /// Read-committed, which is librdkafka's default.
    pub fn consumer(&self, group: &str) -> BaseConsumer {
        let properties = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
            ("fetch.queue.backoff.ms", "5"),
        ];
        self.config(&properties).create().unwrap()
    }

    /// With its transaction begun.
    pub fn transactional(&self, id: &str) -> BaseProducer {
        let producer: BaseProducer = self.config(&[("transactional.id", id)]).create().unwrap();
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        producer
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config(&[]).create().unwrap()
    }

    pub async fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create_replicated_topic(name, partitions, 1, settings).await;
    }

    pub async fn create_replicated_topic(
        &self,
        name: &str,
        partitions: i32,
        replicas: i32,
        settings: &[(&str, &str)],
    ) {
        let topic = settings.iter().fold(
            NewTopic::new(name, partitions, TopicReplication::Fixed(replicas)),
            |topic, (key, value)| topic.set(key, value),
        );
        let admin = self.admin();
        // A topic of this name may still be on its way out.
        eventually(async || {
            admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).ok()
        })
        .await;
        self.await_leader(name, partitions - 1).await;
    }

    /// A client that asks before the broker knows the partition can wait out its whole timeout.
    async fn await_leader(&self, topic: &str, partition: i32) {
        let ask =
            || self.admin().inner().fetch_watermarks(topic, partition, Duration::from_secs(5));
        until(async || ask().is_ok()).await;
    }

    pub async fn delete_topic(&self, name: &str) {
        self.admin().delete_topics(&[name], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// With its offsets, once its last member has gone.
    pub async fn delete_group(&self, group: &str) {
        let admin = self.admin();
        until(async || {
            admin.delete_groups(&[group], &AdminOptions::new()).await.unwrap()[0].is_ok()
        })
        .await;
    }

    pub async fn grow_topic(&self, name: &str, partitions: usize) {
        let admin = self.admin();
        admin
            .create_partitions([&NewPartitions::new(name, partitions)], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        self.await_leader(name, partitions as i32 - 1).await;
    }

    pub async fn delete_records(&self, topic: &str, before: i64) {
        self.admin()
            .delete_records(&offsets(topic, 1, Offset::Offset(before)), &AdminOptions::new())
            .await
            .unwrap();
    }

    /// The topics whose names begin so, in order.
    pub async fn topics(&self, prefix: &str) -> Vec<String> {
        let consumer = self.consumer("reader");
        let all = blocking(move || {
            let metadata = consumer.fetch_metadata(None, PATIENCE).unwrap();
            BTreeSet::from_iter(metadata.topics().iter().map(|topic| topic.name().to_owned()))
        });
        all.await.into_iter().filter(|name| name.starts_with(prefix)).collect()
    }

    /// Commits an offset for partition 0, from outside the group.
    pub async fn commit(&self, group: &str, topic: &str, offset: i64) {
        self.commit_with(group, topic, offset, "").await;
    }

    pub async fn commit_with(&self, group: &str, topic: &str, offset: i64, metadata: &str) {
        let (consumer, list) = (self.consumer(group), offsets(topic, 1, Offset::Offset(offset)));
        list.find_partition(topic, 0).unwrap().set_metadata(metadata);
        blocking(move || consumer.commit(&list, CommitMode::Sync).unwrap()).await;
    }

    /// The settings that the topic has of its own.
    pub async fn topic_settings(&self, name: &str) -> BTreeMap<String, String> {
        let described = self
            .admin()
            .describe_configs([&ResourceSpecifier::Topic(name)], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        let own = described
            .entries
            .into_iter()
            .filter(|entry| entry.source == rdkafka::admin::ConfigSource::DynamicTopic);
        own.map(|entry| (entry.name, entry.value.unwrap())).collect()
    }

    /// Each partition's first offset and last stable one.
    pub async fn watermarks(&self, topic: &str) -> Vec<(i64, i64)> {
        // A topic that was just created can have no leader yet.
        eventually(async || {
            let (consumer, topic): (BaseConsumer, _) =
                (self.config(&[]).create().unwrap(), topic.to_owned());
            blocking(move || {
                (0..partition_count(&consumer, &topic))
                    .map(|partition| consumer.fetch_watermarks(&topic, partition, PATIENCE).ok())
                    .collect()
            })
            .await
        })
        .await
    }

    /// The offset and metadata for partition 0.
    pub async fn committed(&self, group: &str, topic: &str) -> (Option<i64>, String) {
        let (consumer, wanted) = (self.consumer(group), offsets(topic, 1, Offset::Invalid));
        let list = blocking(move || committed_offsets(&consumer, &wanted)).await;
        let entry = &list.elements()[0];
        (entry.offset().to_raw().filter(|&offset| offset >= 0), entry.metadata().to_owned())
    }

    pub async fn produce(&self, topic: &str, records: Vec<Raw>) {
        self.produce_to(topic, None, records).await;
    }

    /// With no `partition`, each record's key chooses one.
    pub async fn produce_to(&self, topic: &str, partition: Option<i32>, records: Vec<Raw>) {
        let properties = [
            ("partitioner", "murmur2_random"),
            ("enable.idempotence", "true"),
            ("queue.buffering.max.messages", "0"),
        ];
        let (producer, topic): (BaseProducer, _) =
            (self.config(&properties).create().unwrap(), topic.to_owned());
        blocking(move || {
            records.iter().for_each(|record| send_to(&producer, &topic, partition, record));
            producer.flush(PATIENCE).unwrap();
        })
        .await;
    }

    /// Every committed record, by partition.
    pub async fn partitions(&self, topic: &str) -> Vec<Vec<Raw>> {
        let (consumer, topic) = (self.consumer("reader"), topic.to_owned());
        blocking(move || {
            let count = partition_count(&consumer, &topic);
            consumer.assign(&offsets(&topic, count, Offset::Beginning)).unwrap();
            let (mut partitions, mut ended) = (vec![Vec::new(); count as usize], HashMap::new());
            while ended.len() < partitions.len() {
                match consumer.poll(Duration::from_secs(30)).expect("the topic cannot be read") {
                    Ok(message) => partitions[message.partition() as usize].push(raw(&message)),
                    Err(KafkaError::PartitionEOF(partition)) => drop(ended.insert(partition, ())),
                    Err(error) => panic!("{error}"),
                }
            }
            partitions
        })
        .await
    }
}

pub fn send(producer: &BaseProducer, topic: &str, record: &Raw) {
    send_to(producer, topic, None, record);
}

fn send_to(producer: &BaseProducer, topic: &str, partition: Option<i32>, record: &Raw) {
    let headers = record
        .headers
        .iter()
        .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value }));
    let plain = BaseRecord::<[u8], [u8]>::to(topic)
        .timestamp(record.timestamp.as_millis())
        .headers(headers);
    let (key, payload) = (record.key.as_deref(), record.value.as_deref());
    producer.send(BaseRecord { key, payload, partition, ..plain }).unwrap();
}

fn raw(message: &impl Message) -> Raw {
    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
    let headers: Headers =
        headers.map(|header| (header.key, header.value.map(<[u8]>::to_vec))).collect();
    let timestamp = Timestamp::from_millis(message.timestamp().to_millis().unwrap());
    Record::new(message.key().map(<[u8]>::to_vec), message.payload().map(<[u8]>::to_vec), timestamp)
        .with_headers(headers)
}
