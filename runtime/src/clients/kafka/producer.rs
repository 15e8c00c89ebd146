//! The librdkafka producer, which sends records and commits offsets on a thread of its own.
//!
//! A commit names the member id under which the instance took its tasks, and fails if that id is no longer
//! current. This fences an instance that the group has evicted. A *pulse* is a short flush, which sends the
//! lingering records (see `deliveries`).

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use millbeck_core::{Batch, Error, ErrorKind, Headers, RawRecord, TopicPartition};
use millbeck_native::{GroupMetadata, TopicHandle};
use rdkafka::consumer::{CommitMode, Consumer as _};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, PurgeConfig};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::watch;

use super::context::KafkaContext;
use super::deliveries::{Polled, TRACKED, first_pulse, polled_producer, pulse};
use super::errors::{from_code, from_kafka};
use super::unsent::{QUEUED_OVERHEAD, Unsent};
use super::{KafkaConsumer, settings, watchdog};
use crate::base::blocking::Blocking;
use crate::base::pace::give_way;
use crate::cluster::{CommittedOffset, Ends, Producer, ProducerSpec, Result, evicted};
use crate::config::{Config, control_topic_of};

const DELIVERY_PAUSE: Duration = Duration::from_millis(3);
/// A queue that stays full this long holds only partial batches, which linger until they are flushed.
const FULL_QUEUE_PATIENCE: Duration = Duration::from_millis(15);
const REBALANCE_PAUSE: Duration = Duration::from_millis(50);
/// How long librdkafka waits to retry if it looks for the transaction coordinator before it has a connection
/// (see `rd_kafka_txn_coord_query`).
const COORDINATOR_RETRY: Duration = Duration::from_millis(500);
/// For how long to wait for the log lines of a commit that has succeeded.
const LOG_PATIENCE: Duration = Duration::from_secs(2);
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

/// The blocking half of `KafkaProducer`, which lives on the producer's thread.
struct Sender {
    producer: Polled,
    member: watch::Receiver<Weak<KafkaConsumer>>,
    transactional: bool,
    in_transaction: bool,
    timeout: Duration,
    abandoned: Arc<AtomicBool>,
    allowance: Option<usize>,
    unsent: Unsent,
    internal_topics: BTreeSet<String>,
    /// How many requests of the commits so far have been answered (see `unanswered`).
    answered: u64,
}

impl Sender {
    /// Converts `error`. After a fatal error, calls return only a generic code, so this looks up the real
    /// cause.
    fn explain(&self, doing: &str, error: &KafkaError) -> Error {
        match self.producer.client().fatal_error() {
            Some((code, detail)) => from_code(doing, code, &detail),
            None => from_kafka(doing, error),
        }
    }

    /// Fails if a delivery has failed, the producer has been abandoned, or the wait has lasted too long.
    fn check(&self, waiting_since: Instant) -> Result<()> {
        if let Some(failure) = &self.producer.context().outcome().failure {
            return Err(failure.clone());
        }
        // Allow twice the timeout, so that a record's own timeout fires first. Its delivery report says
        // more.
        if self.abandoned.load(Ordering::Relaxed) || waiting_since.elapsed() > self.timeout * 2 {
            return Err(from_code("deliver records", Code::MessageTimedOut, ""));
        }
        Ok(())
    }

    /// Fetches `topic`'s metadata, only to open a connection. Errors are ignored: the next call reports
    /// them.
    fn connect(&self, topic: &str) {
        // Ask twice: the first response can come over the bootstrap connection, which is then dropped.
        for _ in 0..2 {
            let _ = self.producer.client().fetch_metadata(Some(topic), COORDINATOR_RETRY);
        }
    }

    fn begin(&mut self) -> Result<()> {
        if self.transactional && !self.in_transaction {
            self.producer
                .begin_transaction()
                .map_err(|error| self.explain("begin a transaction", &error))?;
            self.in_transaction = true;
        }
        Ok(())
    }

    /// One step of a wait for room in the queue.
    fn pause(&self, full_since: Instant) -> Result<()> {
        self.check(full_since)?;
        self.producer.context().wake();
        if full_since.elapsed() >= FULL_QUEUE_PATIENCE {
            pulse(&self.producer);
        }
        std::thread::sleep(DELIVERY_PAUSE);
        Ok(())
    }

    /// Waits until `records` fit in the producer's memory allowance, or the queue is empty.
    fn make_room(&mut self, records: &Batch<u32>) -> Result<()> {
        let Some(allowance) = self.allowance else { return Ok(()) };
        let room = allowance.saturating_sub(records.size() + records.len() * QUEUED_OVERHEAD);
        let since = Instant::now();
        while self.unsent.weigh(self.producer.in_flight_count().try_into().unwrap_or(0)) > room {
            self.pause(since)?;
        }
        self.unsent.add(records.len(), records.size());
        Ok(())
    }

    fn send(&mut self, topic: &str, records: &Batch<u32>, track: bool) -> Result<()> {
        self.check(Instant::now())?;
        self.begin()?;
        self.make_room(records)?;
        let handle = TopicHandle::new(self.producer.client(), topic);
        let is_internal = self.internal_topics.contains(topic);
        for (index, (mut record, &partition)) in records.iter().enumerate() {
            record.escape_timestamp(is_internal);
            let RawRecord { key, value, timestamp, headers } = record;
            let tracked = track && index + 1 == records.len();
            // The fast path takes most records. rdkafka's `send` takes the rest, and reports any error.
            if let Some(handle) = handle.as_ref().filter(|_| headers.is_empty() && !tracked)
                && handle.produce(partition.cast_signed(), key, value, timestamp.as_millis())
            {
                continue;
            }
            let mut record = BaseRecord {
                topic,
                partition: Some(partition.cast_signed()),
                key,
                payload: value,
                timestamp: Some(timestamp.as_millis()),
                headers: native_headers(&headers),
                delivery_opaque: if tracked { TRACKED } else { 0 },
            };
            let mut full_since = None;
            while let Err((error, returned)) = self.producer.send(record) {
                if error.rdkafka_error_code() != Some(Code::QueueFull) {
                    // A transaction refuses further records after a failed delivery. Flush to report that
                    // cause.
                    self.flush()?;
                    return Err(self
                        .explain("send a record", &error)
                        .on_partition(&TopicPartition::new(topic, partition)));
                }
                self.pause(*full_since.get_or_insert_with(Instant::now))?;
                record = returned;
            }
        }
        self.producer.context().wake();
        Ok(())
    }

    fn flush(&self) -> Result<Ends> {
        let since = Instant::now();
        self.producer.context().wake();
        let mut delivered = first_pulse(&self.producer);
        while !delivered {
            self.check(since)?;
            std::thread::sleep(DELIVERY_PAUSE);
            delivered = pulse(&self.producer);
        }
        self.check(Instant::now())?;
        Ok(std::mem::take(&mut self.producer.context().outcome().ends))
    }

    fn commit(
        &mut self,
        offsets: &[(TopicPartition, CommittedOffset)],
        member_id: &str,
    ) -> Result<()> {
        const DOING: &str = "commit";
        let offsets = offset_list(offsets).map_err(|error| from_kafka(DOING, &error))?;
        let member = self.member.borrow().upgrade().ok_or_else(|| evicted(member_id))?;
        // The broker would accept an empty or a new member id (see `ClassicGroup.validateOffsetCommit`), so
        // check the id in the very metadata that is sent.
        let current =
            || GroupMetadata::of(&member).filter(|metadata| metadata.member_id() == member_id);
        if !self.transactional {
            let since = Instant::now();
            loop {
                current().ok_or_else(|| evicted(member_id))?;
                match member.commit(&offsets, CommitMode::Sync) {
                    Err(KafkaError::ConsumerCommit(Code::RebalanceInProgress)) => {
                        self.check(since)?
                    }
                    outcome => return outcome.map_err(|error| from_kafka(DOING, &error)),
                }
                std::thread::sleep(REBALANCE_PAUSE);
            }
        }
        let metadata = current().ok_or_else(|| evicted(member_id))?;
        self.begin()?;
        let sent = metadata.send_offsets(self.producer.client(), &offsets, self.timeout);
        sent.map_err(|(code, detail)| match code {
            // Not fatal here: this very instance may have rejoined under a new member id. If another
            // instance really has its `group.instance.id`, `GroupMember` reports that.
            Code::FencedInstanceId => evicted(member_id),
            code => from_code(DOING, code, &detail),
        })?;
        // Sending the offsets waits for the group coordinator with no timeout (confluentinc/librdkafka#5456),
        // so the producer may have been abandoned long ago. It must not commit then.
        self.check(Instant::now())?;
        self.producer
            .commit_transaction(self.timeout)
            .map_err(|error| self.explain(DOING, &error))?;
        self.in_transaction = false;
        self.check_all_answered()
    }

    /// After a commit, fails unless each of its requests has been answered. One that has not may still arrive.
    fn check_all_answered(&mut self) -> Result<()> {
        let (since, deliveries) = (Instant::now(), self.producer.context());
        while since.elapsed() < LOG_PATIENCE {
            self.producer.poll(Duration::ZERO);
            if deliveries.context.take_has_logged() {
                continue;
            }
            // The polling thread may be about to count a line.
            match deliveries.unanswered.all_answered().filter(|&count| count >= self.answered + 2) {
                Some(count) => {
                    self.answered = count;
                    return Ok(());
                }
                None => std::thread::sleep(DELIVERY_PAUSE),
            }
        }
        let message = "a commit took a second try, and its first may still reach the broker";
        Err(Error::new(ErrorKind::Unavailable, message).advise("A new producer will shut that out"))
    }

    fn abort(&mut self) {
        if self.in_transaction {
            if let Err(error) = self.producer.abort_transaction(ABORT_TIMEOUT) {
                tracing::debug!(
                    "the next producer, or its timeout, will end the transaction: {error}"
                );
            }
        } else {
            self.producer.purge(PurgeConfig::default().queue());
            millbeck_native::flush(self.producer.client(), ABORT_TIMEOUT);
        }
    }
}

fn native_headers(headers: &Headers) -> Option<OwnedHeaders> {
    let insert = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value });
    (!headers.is_empty())
        .then(|| headers.iter().fold(OwnedHeaders::new_with_capacity(headers.len()), insert))
}

/// Converts offsets for a commit. An empty list is refused, because librdkafka would then skip the request
/// that fences an evicted member (see `rd_kafka_send_offsets_to_transaction`).
fn offset_list(offsets: &[(TopicPartition, CommittedOffset)]) -> KafkaResult<TopicPartitionList> {
    if offsets.is_empty() {
        return Err(KafkaError::ConsumerCommit(Code::NoOffset));
    }
    let mut list = TopicPartitionList::new();
    for (at, committed) in offsets {
        let mut entry = list.add_partition(&at.topic, at.partition.cast_signed());
        entry.set_offset(Offset::Offset(committed.offset))?;
        entry.set_metadata(&committed.metadata);
    }
    Ok(list)
}

pub(super) struct KafkaProducer {
    sender: Blocking<Sender>,
    timeout: Duration,
    /// Set to cut short a wait on the producer's thread, once nobody wants its outcome.
    abandoned: Arc<AtomicBool>,
}

impl KafkaProducer {
    pub async fn spawn(
        config: &Config,
        spec: ProducerSpec,
        member: watch::Receiver<Weak<KafkaConsumer>>,
    ) -> Result<Self> {
        let settings = settings::producer(config, &spec);
        let transactional = spec.transactional_id.is_some();
        let timeout = config.producer_timeout(&spec);
        let abandoned = Arc::<AtomicBool>::default();
        let (flag, linger) = (abandoned.clone(), config.linger);
        let context = KafkaContext::new(config, &settings);
        let allowance = settings::producer_allowance(config);
        let control = control_topic_of(config.application_id());
        let nicer_by = config.nicer_by;
        let create = move || {
            give_way(nicer_by);
            let producer = polled_producer(&settings, context, linger)?;
            let sender = Sender {
                producer,
                member,
                transactional,
                in_transaction: false,
                timeout,
                abandoned: flag,
                allowance,
                unsent: Unsent::default(),
                internal_topics: spec.internal_topics,
                answered: 0,
            };
            if transactional {
                sender.connect(&control);
                let initialized = sender.producer.init_transactions(timeout);
                initialized.map_err(|error| sender.explain("initialize transactions", &error))?;
            }
            Ok(sender)
        };
        let sender = watchdog(timeout, Blocking::spawn("produce", create)).await??;
        Ok(Self { sender, timeout, abandoned })
    }
}

#[async_trait]
impl Producer for KafkaProducer {
    async fn send(&mut self, topic: Arc<str>, records: Batch<u32>, track: bool) -> Result<()> {
        self.sender.call(move |sender| sender.send(&topic, &records, track)).await
    }

    async fn flush(&mut self) -> Result<Ends> {
        self.sender.call(|sender| sender.flush()).await
    }

    async fn commit(
        &mut self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()> {
        let member_id = member_id.to_owned();
        watchdog(self.timeout, self.sender.call(move |sender| sender.commit(&offsets, &member_id)))
            .await?
    }

    async fn abort(&mut self) {
        self.abandoned.store(true, Ordering::Relaxed);
        let abort = |sender: &mut Sender| {
            sender.abort();
            Ok(())
        };
        // If this abort fails, the next producer with this transactional id aborts the transaction.
        let _ = tokio::time::timeout(ABORT_TIMEOUT, self.sender.call(abort)).await;
    }
}

impl Drop for KafkaProducer {
    fn drop(&mut self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }
}
