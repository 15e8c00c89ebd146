//! The run's own clients, which go round the proxy: they feed, watch and audit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use millbeck_chaos::{Audit, Entry, Findings, Ledger};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::DeliveryResult;
use rdkafka::metadata::Metadata;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use crate::brokers::{Brokers, Port};
use crate::{NODES, PATIENCE, STEP};

const PARTITIONS: i32 = 3;
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Failures(AtomicU64);

impl ClientContext for Failures {}

impl ProducerContext for Failures {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.fetch_add(result.is_err().into(), Ordering::Relaxed);
    }
}

pub struct Clients {
    config: ClientConfig,
    codec: String,
    /// The bank's internal topics, each after the one that feeds it.
    internal: Vec<&'static str>,
}

fn partitions(topic: &str) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_range(topic, 0, PARTITIONS - 1);
    list.set_all_offsets(Offset::Beginning)?;
    Ok(list)
}

fn ends(consumer: &BaseConsumer, topic: &str) -> Option<i64> {
    (0..PARTITIONS).map(|it| Some(consumer.fetch_watermarks(topic, it, TIMEOUT).ok()?.1)).sum()
}

pub fn wait(what: &str, mut is_ready: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !is_ready() {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(5 * STEP);
    }
    Ok(())
}

impl Clients {
    pub fn new(brokers: &Brokers, codec: &str, has_database: bool) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers.addresses(Port::Direct));
        config.set("reconnect.backoff.max.ms", "500").set("group.id", "bank");
        config.set("enable.auto.commit", "false");
        let mut internal = vec!["bank-legs-repartition"];
        if has_database {
            internal.extend(["bank-postings-table-repartition", "bank-turnover-table-repartition"]);
        }
        Self { config, codec: codec.into(), internal }
    }

    /// A new one each time: one that has been through a failover can go on asking the wrong broker.
    fn consumer(&self, isolation: &str) -> Option<BaseConsumer> {
        self.config.clone().set("isolation.level", isolation).create().ok()
    }

    fn metadata(&self) -> Option<Metadata> {
        self.consumer("read_uncommitted")?.fetch_metadata(None, TIMEOUT).ok()
    }

    /// Waits for the brokers, creates the topics and writes the accounts.
    pub fn prepare(&self, ledger: Ledger) -> Result<()> {
        wait("the brokers", || self.metadata().is_some_and(|it| it.brokers().len() == NODES))?;
        let admin: AdminClient<DefaultClientContext> = self.config.create()?;
        let topics = ["accounts", "transfers", "postings", "turnover"]
            .map(|name| NewTopic::new(name, PARTITIONS, TopicReplication::Fixed(NODES as i32)));
        let created = block_on(admin.create_topics(&topics, &AdminOptions::new()))?;
        ensure!(created.iter().all(Result::is_ok), "cannot create the topics: {created:?}");
        self.write("accounts", ledger.account_rows())
    }

    /// Writes the transfers at their rate.
    pub fn feed(&self, ledger: Ledger, abandoned: &AtomicBool) -> Result<()> {
        let began = Instant::now();
        let numbers = (0..ledger.transfers).take_while(|_| !abandoned.load(Ordering::Relaxed));
        let paced = numbers.map(|number| {
            while began.elapsed().as_millis() < (number * 1000 / ledger.rate).into() {
                sleep(STEP / 5);
            }
            ledger.transfer(number)
        });
        self.write("transfers", paced)
    }

    fn write(&self, topic: &str, entries: impl Iterator<Item = Entry>) -> Result<()> {
        let mut config = self.config.clone();
        config.set("enable.idempotence", "true").set("message.timeout.ms", "0");
        config.set("partitioner", "murmur2").set("linger.ms", "50");
        config.set("delivery.report.only.error", "true").set("compression.type", &self.codec);
        let producer: BaseProducer<Failures> = config.create_with_context(Failures::default())?;
        for (key, value, time) in entries {
            let (mut record, since) =
                (BaseRecord::to(topic).key(&key).payload(&value).timestamp(time), Instant::now());
            while let Err((error, returned)) = producer.send(record) {
                let full = error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull);
                ensure!(full && since.elapsed() < PATIENCE, "cannot write the input: {error}");
                producer.poll(STEP);
                record = returned;
            }
        }
        producer.flush(PATIENCE)?;
        ensure!(producer.context().0.load(Ordering::Relaxed) == 0, "some input was not delivered");
        Ok(())
    }

    /// The leader of a topic's first partition, provided that every replica of any topic is in sync.
    pub fn leader_if_healthy(&self, topic: &str) -> Option<usize> {
        let metadata = self.metadata()?;
        let mut all = metadata.topics().iter().flat_map(|it| it.partitions());
        all.all(|partition| partition.isr().len() == NODES).then_some(())?;
        let topic = metadata.topics().iter().find(|it| it.name() == topic)?;
        topic.partitions().first()?.leader().try_into().ok()
    }

    /// The offsets that the bank has yet to commit. `None` if it has not committed every partition.
    pub fn lag(&self) -> Option<i64> {
        let watcher = self.consumer("read_uncommitted")?;
        let lag = |topic: &str| {
            let committed = watcher.committed_offsets(partitions(topic).ok()?, TIMEOUT).ok()?;
            let offset =
                |it: Offset| if let Offset::Offset(offset) = it { Some(offset) } else { None };
            let done: Option<i64> = committed.elements().iter().map(|it| offset(it.offset())).sum();
            Some(ends(&watcher, topic)? - done?)
        };
        // In this order: what committed transfers have caused is within the later ends.
        ["transfers"].iter().chain(&self.internal).map(|topic| Some(lag(topic)?.abs())).sum()
    }

    /// Reads all output, read-committed, once every transaction has been decided.
    pub fn audit(&self, ledger: Ledger) -> Result<Findings> {
        let mut config = self.config.clone();
        config.set("isolation.level", "read_committed").set("enable.partition.eof", "true");
        config.set("fetch.queue.backoff.ms", "5").set("auto.offset.reset", "error");
        let mut audit = Audit::of(ledger);
        for topic in ["postings", "turnover"] {
            let take = if topic == "postings" { Audit::posting } else { Audit::turnover };
            let mut found = [None; 2];
            let decided = wait("a transaction to end", || {
                found = ["read_committed", "read_uncommitted"]
                    .map(|it| ends(&self.consumer(it)?, topic));
                found[0].is_some() && found[0] == found[1]
            });
            decided.with_context(|| {
                format!("the stable and the true ends of {topic} are {found:?}")
            })?;
            let reader: BaseConsumer = config.create()?;
            reader.assign(&partitions(topic)?)?;
            let (mut ended, mut heard) = ([false; PARTITIONS as usize], Instant::now());
            while ended.contains(&false) {
                match reader.poll(TIMEOUT) {
                    Some(Ok(it)) => {
                        take(
                            &mut audit,
                            it.key().unwrap_or_default(),
                            it.payload().unwrap_or_default(),
                        );
                        heard = Instant::now();
                    }
                    Some(Err(KafkaError::PartitionEOF(partition))) => {
                        ended[partition as usize] = true
                    }
                    _ if heard.elapsed() < PATIENCE => {}
                    other => bail!("cannot read {topic}: {:?}", other.map(Result::err)),
                }
            }
        }
        Ok(audit.finish())
    }
}
