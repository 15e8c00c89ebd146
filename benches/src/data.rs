//! The input on the broker, and a view of a run's offsets and output.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use futures::executor::block_on;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::check::{Sent, digest};
use crate::job::{Guarantee, TTL};

pub const PARTITIONS: i32 = 4;
pub const KEYS: u64 = 10_000;
pub const START: i64 = 1_700_000_000_000;
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// What is known of the input, and so of every right output.
pub struct Input {
    pub topic: String,
    pub ends: Vec<i64>,
    /// The records before the measurement begins, unless that is the usual part of them.
    pub warm: Option<i64>,
    /// The number of keys that expire.
    pub expiring: i64,
    /// A join's second topic.
    pub other: Option<Box<Input>>,
    /// Each record, if they have values.
    pub sent: Vec<Sent>,
    /// By the key's number, which for one that expires ends as 0. `None` if the key is never seen.
    pub counts: Vec<Option<u32>>,
}

pub fn key(number: u64) -> Vec<u8> {
    format!("key-{number:012}").into_bytes()
}

pub fn slot(counts: &mut Vec<Option<u32>>, number: u64) -> &mut Option<u32> {
    counts.resize(counts.len().max(number as usize + 1), None);
    &mut counts[number as usize]
}

/// Each number below `keys` once, in random order.
fn shuffled(keys: u64) -> impl Iterator<Item = u64> {
    let mut numbers = Vec::from_iter(0..keys as u32);
    numbers.shuffle(&mut StdRng::seed_from_u64(2));
    numbers.into_iter().map(u64::from)
}

fn drawn(keys: u64, records: u64) -> impl Iterator<Item = u64> {
    drawn_from(1, keys, records)
}

fn drawn_from(seed: u64, keys: u64, records: u64) -> impl Iterator<Item = u64> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..records).map(move |_| random.random_range(0..keys))
}

/// Ten records a millisecond.
fn timed(numbers: impl Iterator<Item = u64>) -> impl Iterator<Item = (u64, i64)> {
    numbers.zip(0..).map(|(number, index)| (number, START + index / 10))
}

/// Waits while the producer's queue is full.
pub fn send(producer: &BaseProducer, mut record: BaseRecord<'_, [u8], [u8]>) -> Result<()> {
    while let Err((error, returned)) = producer.send(record) {
        ensure!(error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull), error);
        producer.poll(Duration::from_millis(10));
        record = returned;
    }
    Ok(())
}

pub struct Broker {
    pub address: String,
    /// Of every topic.
    partitions: i32,
    codec: String,
    pub config: ClientConfig,
}

impl Broker {
    pub fn new(address: &str, partitions: i32) -> Self {
        Self {
            address: address.to_owned(),
            partitions,
            codec: "none".into(),
            config: ClientConfig::new().set("bootstrap.servers", address).clone(),
        }
    }

    /// Writes the input with this codec.
    pub fn compressing(mut self, codec: &str) -> Self {
        self.codec = codec.into();
        self
    }

    fn partition_of(&self, key: &[u8]) -> i32 {
        millbeck::partition_for_key(key, self.partitions as u32) as i32
    }

    fn admin(&self) -> Result<AdminClient<DefaultClientContext>> {
        Ok(self.config.create()?)
    }

    pub fn create_topic(&self, name: &str) -> Result<()> {
        // The records are dated years ago.
        let topic = NewTopic::new(name, self.partitions, TopicReplication::Fixed(1))
            .set("retention.ms", "-1");
        let created = block_on(self.admin()?.create_topics([&topic], &AdminOptions::new()))?;
        created
            .into_iter()
            .try_for_each(|result| result.map(drop).map_err(|refusal| anyhow!("{refusal:?}")))
    }

    pub fn delete_topic(&self, name: &str) -> Result<()> {
        Ok(block_on(self.admin()?.delete_topics(&[name], &AdminOptions::new())).map(drop)?)
    }

    /// Its output, which has its name, and its internal topics.
    pub fn delete_application(&self, id: &str) -> Result<()> {
        let metadata = self.admin()?.inner().fetch_metadata(None, TIMEOUT)?;
        let names = metadata.topics().iter().map(|topic| topic.name());
        let mut own = names.filter(|name| {
            name.strip_prefix(id).is_some_and(|it| it.is_empty() || it.starts_with('-'))
        });
        own.try_for_each(|name| self.delete_topic(name))
    }

    /// 16-byte keys drawn at random, and 100 random bytes each.
    pub fn fill(&self, topic: &str, keys: u64, records: u64) -> Result<Input> {
        self.write(topic, timed(drawn(keys, records)), 100)
    }

    /// The same, and before all of them a row for each key in another topic.
    pub fn fill_with_table(&self, topic: &str, keys: u64, records: u64) -> Result<Input> {
        let rows = timed(0..keys).map(|(number, time)| (number, time - keys as i64));
        let other = Some(self.write(&format!("{topic}-rows"), rows, 100)?.into());
        Ok(Input { other, ..self.fill(topic, keys, records)? })
    }

    /// Two such streams over the same time, each with half of the records.
    pub fn fill_two(&self, topic: &str, keys: u64, records: u64) -> Result<Input> {
        let other = timed(drawn_from(4, keys, records / 2));
        let other = Some(self.write(&format!("{topic}-other"), other, 100)?.into());
        Ok(Input { other, ..self.fill(topic, keys, records / 2)? })
    }

    /// Adds records for keys drawn at random.
    pub fn update(&self, input: &mut Input, keys: u64, records: u64) -> Result<()> {
        self.append(input, timed(drawn(keys, records)), 0, "5")
    }

    /// Every key once, and then the `updates` that are measured, to keys drawn at random. The values
    /// are empty, so that the store's cost is not hidden behind theirs.
    pub fn fill_large(&self, keys: u64, updates: u64) -> Result<Input> {
        let records = timed(shuffled(keys).chain(drawn(keys, updates)));
        Ok(Input { warm: Some(keys as i64), ..self.write(&format!("keys-{keys}"), records, 0)? })
    }

    /// Every key once, and then in each partition a record so much later that they all expire.
    pub fn fill_expiring(&self, keys: u64) -> Result<Input> {
        let last =
            |partition| (keys..).find(|&number| self.partition_of(&key(number)) == partition);
        let later = START + 2 * TTL.as_millis() as i64;
        let last = (0..self.partitions).filter_map(last).map(|number| (number, later));
        let mut input = self.write("expiring", timed(shuffled(keys)).chain(last), 0)?;
        input.counts[..keys as usize].fill(Some(0));
        Ok(Input { warm: Some(keys as i64), expiring: keys as i64, ..input })
    }

    /// As `fill`, with `keys` that all belong to the first partition.
    pub fn fill_one_partition(&self, topic: &str, keys: u64, records: u64) -> Result<Input> {
        let numbers = Vec::from_iter(
            (0..).filter(|&it| self.partition_of(&key(it)) == 0).take(keys as usize),
        );
        self.write(topic, timed(drawn(keys, records).map(|index| numbers[index as usize])), 100)
    }

    /// Every key once.
    pub fn fill_once(&self, topic: &str, keys: u64) -> Result<Input> {
        self.write(topic, timed(shuffled(keys)), 0)
    }

    /// Adds records for keys drawn at random, at a steady rate, for as long as `going` says.
    pub fn trickle(
        &self,
        input: &mut Input,
        keys: u64,
        per_second: u64,
        going: &AtomicBool,
    ) -> Result<()> {
        let began = Instant::now();
        let paced = drawn(keys, u64::MAX).zip(0..).map(|(number, index)| {
            let due = Duration::from_micros(index * 1_000_000 / per_second);
            std::thread::sleep(due.saturating_sub(began.elapsed()));
            (number, millbeck::Timestamp::now().as_millis())
        });
        self.append(
            input,
            paced.take_while(|_| going.load(Ordering::Relaxed)),
            if input.sent.is_empty() { 0 } else { 100 },
            "5",
        )
    }

    fn write(
        &self,
        topic: &str,
        records: impl Iterator<Item = (u64, i64)>,
        value_bytes: usize,
    ) -> Result<Input> {
        self.create_topic(topic)?;
        let (ends, counts) = (vec![0; self.partitions as usize], Vec::new());
        let mut input = Input {
            topic: topic.into(),
            ends,
            warm: None,
            expiring: 0,
            other: None,
            sent: Vec::new(),
            counts,
        };
        self.append(&mut input, records, value_bytes, "50")?;
        Ok(input)
    }

    fn append(
        &self,
        input: &mut Input,
        records: impl Iterator<Item = (u64, i64)>,
        value_bytes: usize,
        linger_ms: &str,
    ) -> Result<()> {
        let mut config = self.config.clone();
        let producer: BaseProducer = config
            .set("enable.idempotence", "true")
            .set("linger.ms", linger_ms)
            .set("batch.size", "262144")
            .set("compression.type", &self.codec)
            .create()?;
        let (mut random, mut value) = (StdRng::seed_from_u64(3), vec![0; value_bytes]);
        for (number, timestamp) in records {
            let key = key(number);
            random.fill(&mut value[..]);
            let partition = self.partition_of(&key);
            let record = BaseRecord::to(&input.topic).partition(partition).timestamp(timestamp);
            send(&producer, record.key(&key[..]).payload(&value[..]))?;
            input.ends[partition as usize] += 1;
            if input.ends[partition as usize] % 100 == 0 {
                producer.poll(Duration::ZERO);
            }
            input.sent.extend((value_bytes > 0).then(|| Sent {
                number,
                timestamp,
                value: digest(&value),
            }));
            *slot(&mut input.counts, number).get_or_insert(0) += 1;
        }
        Ok(producer.flush(TIMEOUT)?)
    }

    /// A consumer that can see the group's offsets, and is connected already.
    pub fn observer(&self, group: &str) -> Result<Observer> {
        let mut config = self.config.clone();
        config
            .set("group.id", group)
            .set("enable.auto.commit", "false")
            .set("retry.backoff.ms", "2");
        config
            .set("enable.partition.eof", "true")
            .set("fetch.queue.backoff.ms", "5")
            .set("isolation.level", "read_committed");
        let observer = Observer(config.create()?, self.partitions);
        // A new broker takes a moment to load its group coordinator.
        let deadline = Instant::now() + TIMEOUT;
        while let Err(error) = observer.committed(group) {
            ensure!(Instant::now() < deadline, error);
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(observer)
    }
}

pub struct Observer(BaseConsumer, i32);

impl Observer {
    fn all_partitions(&self, topic: &str) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(topic, 0, self.1 - 1);
        list.set_all_offsets(Offset::Beginning)?;
        Ok(list)
    }

    pub fn committed(&self, topic: &str) -> Result<Vec<Offset>> {
        Ok(self
            .0
            .committed_offsets(self.all_partitions(topic)?, TIMEOUT)?
            .elements()
            .iter()
            .map(|entry| entry.offset())
            .collect())
    }

    pub fn await_last_commit(&self, input: &Input, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        while !self
            .committed(&input.topic)?
            .into_iter()
            .eq(input.ends.iter().map(|&end| Offset::Offset(end)))
        {
            ensure!(Instant::now() < deadline, "the last offsets were not committed");
            std::thread::sleep(Duration::from_millis(2));
        }
        input.other.as_ref().map_or(Ok(()), |other| self.await_last_commit(other, patience))
    }

    /// Waits until the group has committed every record of a topic that its side has finished writing.
    pub fn await_consumed(&self, topic: &str, guarantee: Guarantee) -> Result<()> {
        let (marker, deadline) =
            (i64::from(guarantee == Guarantee::ExactlyOnceV2), Instant::now() + TIMEOUT);
        for partition in 0..self.1 {
            let last = self.0.fetch_watermarks(topic, partition, TIMEOUT)?.1 - marker;
            while self.committed(topic)?[partition as usize].to_raw() < Some(last) {
                ensure!(
                    Instant::now() < deadline,
                    "the last offsets of {topic} were not committed"
                );
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }

    /// Waits until the group has no members.
    pub fn await_empty(&self, group: &str) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while self
            .0
            .fetch_group_list(Some(group), TIMEOUT)?
            .groups()
            .iter()
            .any(|it| it.state() != "Empty")
        {
            ensure!(Instant::now() < deadline, "the group still has members");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Tells `arrived` the partition and the timestamp of each record that is committed from now on, for as long as `going` says.
    pub fn watch(
        &self,
        topic: &str,
        going: &AtomicBool,
        mut arrived: impl FnMut(usize, i64),
    ) -> Result<()> {
        let mut partitions = self.all_partitions(topic)?;
        partitions.set_all_offsets(Offset::End)?;
        self.0.assign(&partitions)?;
        while going.load(Ordering::Relaxed) {
            if let Some(Ok(message)) = self.0.poll(Duration::from_millis(100)) {
                arrived(message.partition() as usize, message.timestamp().to_millis().unwrap_or(0));
            }
        }
        Ok(())
    }

    pub fn read(
        &self,
        topic: &str,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
    ) -> Result<()> {
        self.0.assign(&self.all_partitions(topic)?)?;
        let mut ended = vec![false; self.1 as usize];
        loop {
            match self.0.poll(TIMEOUT) {
                Some(Ok(message)) => visit(&message)?,
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    ended[partition as usize] = true;
                    if !ended.contains(&false) {
                        return Ok(());
                    }
                }
                Some(Err(error)) => return Err(error.into()),
                None => bail!("cannot read the output"),
            }
        }
    }
}
