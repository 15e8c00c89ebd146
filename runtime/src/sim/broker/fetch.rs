//! A simulated broker's answers to fetches. It cuts its log into record batches at random, so a response can begin
//! before the offset that was asked for, end in part of a batch, and stop anywhere in a transaction.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse, TopicName};
use kafka_protocol::records::{
    self, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use millbeck_wire::records::{BatchWriter, Compression, Compressor, Stamp};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::leaders::Led;
use super::{Broker, Brokers, Outcome, Store};

/// A partition as a request names it: by its topic's name or id, the other being empty, and by its number.
type Key = (TopicName, Uuid, i32);

/// A fetch session. Here it lasts no longer than its connection.
#[derive(Default)]
pub(super) struct Session {
    next_epoch: i32,
    /// Each partition with the high watermark that the client was last told.
    partitions: BTreeMap<Key, (FetchPartition, i64)>,
}

const NO_SESSION: i32 = -1;

impl Broker {
    pub(super) async fn fetch(
        &self,
        request: FetchRequest,
        session: &mut Session,
    ) -> FetchResponse {
        let mut unkept = Session::default();
        let session = if request.session_epoch == NO_SESSION { &mut unkept } else { session };
        if request.session_epoch <= 0 {
            session.partitions.clear();
        } else if request.session_epoch != session.next_epoch || self.world().chance(0.01) {
            return FetchResponse::default()
                .with_error_code(ResponseError::FetchSessionIdNotFound.code());
        }
        session.next_epoch = request.session_epoch + 1;
        for topic in &request.topics {
            let key = |number| (topic.topic.clone(), topic.topic_id, number);
            session
                .partitions
                .extend(topic.partitions.iter().map(|it| (key(it.partition), (it.clone(), -1))));
        }
        for topic in &request.forgotten_topics_data {
            for &number in &topic.partitions {
                session.partitions.remove(&(topic.topic.clone(), topic.topic_id, number));
            }
        }
        let committed_only = request.isolation_level == 1;
        let deadline = Instant::now() + Duration::from_millis(request.max_wait_ms as u64);
        let mut changes = self.world().cluster.changes();
        while self.is_idle(session, committed_only) && Instant::now() < deadline {
            let _ = timeout_at(deadline, changes.changed()).await;
        }
        let news = session.partitions.iter_mut().filter_map(|(key, (asked, told))| {
            let data = self.inspect(|brokers, store| {
                let led = self.find((brokers, store), key, asked)?;
                Ok(self.read(brokers, &led, asked.fetch_offset, committed_only))
            });
            let data = data.unwrap_or_else(|error: ResponseError| {
                PartitionData::default().with_error_code(error.code())
            });
            let is_news = std::mem::replace(told, data.high_watermark) != data.high_watermark
                || data.error_code != 0
                || data.records.as_ref().is_some_and(|records| !records.is_empty());
            let topic =
                FetchableTopicResponse::default().with_topic(key.0.clone()).with_topic_id(key.1);
            is_news.then(|| topic.with_partitions(vec![data.with_partition_index(key.2)]))
        });
        let session_id = i32::from(request.session_epoch != NO_SESSION);
        FetchResponse::default().with_session_id(session_id).with_responses(news.collect())
    }

    fn is_idle(&self, session: &Session, committed_only: bool) -> bool {
        self.inspect(|brokers, store| {
            session.partitions.iter().all(|(key, (asked, _))| {
                let led = self.find((brokers, store), key, asked);
                led.is_ok_and(|led| readable_end(&led, committed_only) <= asked.fetch_offset)
            })
        })
    }

    fn find<'a>(
        &self,
        (brokers, store): (&mut Brokers, &'a mut Store),
        (name, id, number): &Key,
        asked: &FetchPartition,
    ) -> Outcome<Led<'a>> {
        let by_id =
            store.topics.iter().find(|(_, topic)| topic.id == id.as_u128()).map(|it| it.0.clone());
        let name = if id.is_nil() {
            name.to_string()
        } else {
            by_id.ok_or(ResponseError::UnknownTopicId)?
        };
        let led = self.led((brokers, store), (&name, *number), asked.current_leader_epoch)?;
        let Range { start, end } = led.log.extent();
        if (start..=end).contains(&asked.fetch_offset) {
            Ok(led)
        } else {
            Err(ResponseError::OffsetOutOfRange)
        }
    }

    fn read(
        &self,
        brokers: &Brokers,
        led: &Led<'_>,
        offset: i64,
        committed_only: bool,
    ) -> PartitionData {
        let (log, roll) = (&*led.log, |range: Range<u64>| self.world().roll(range) as i64);
        let (end, mut bytes, mut aborted) =
            (readable_end(led, committed_only), Vec::new(), BTreeMap::new());
        let (mut next, limit) = if offset < end {
            ((offset - roll(0..3)).max(log.extent().start), end.min(offset + roll(1..200)))
        } else {
            (end, end)
        };
        while next < limit {
            let kind = |offset| {
                (
                    log.entry(offset).transaction,
                    log.entry(offset).record().is_some(),
                    led.leadership.epoch_at(offset),
                )
            };
            let (transaction, is_record, _) = kind(next);
            let longest = if is_record { roll(1..30) } else { 1 };
            let batch = next..(next + 1..end.min(next + longest))
                .find(|&it| kind(it) != kind(next))
                .unwrap_or(end.min(next + longest));
            let producer = transaction.map(|number| brokers.producers[&number]);
            if let Some(producer) = producer.filter(|_| log.entry(next).aborted) {
                aborted.entry(transaction).or_insert((producer, next));
            }
            bytes.extend(self.encode(led, batch.clone(), producer));
            next = batch.end;
        }
        if (offset + 1..end).contains(&next) {
            let cut = self.encode(led, next..next + 1, Some(0));
            bytes.extend(&cut[..roll(0..cut.len() as u64) as usize]);
        }
        let aborted = aborted.into_values().rev().map(|(producer, first)| {
            AbortedTransaction::default().with_producer_id(producer.into()).with_first_offset(first)
        });
        PartitionData::default()
            .with_high_watermark(log.extent().end)
            .with_last_stable_offset(log.stable_end())
            .with_aborted_transactions(committed_only.then(|| aborted.collect()))
            .with_records(Some(bytes.into()))
    }

    /// One batch of the entries at `offsets`, which are a marker or the records of one `producer`'s transaction.
    fn encode(&self, led: &Led<'_>, offsets: Range<i64>, producer: Option<i64>) -> Vec<u8> {
        let mut writer = BatchWriter::default();
        offsets
            .clone()
            .filter_map(|it| led.log.entry(it).record())
            .for_each(|it| _ = writer.push(&it, usize::MAX));
        let producer_id = producer.unwrap_or(-1);
        let mut bytes = if writer.count() == 0 {
            marker(producer_id, !led.log.entry(offsets.start).aborted)
        } else {
            let codec =
                if self.world().chance(0.1) { Compression::Snappy } else { Compression::None };
            let stamp =
                Stamp { producer_id, is_transactional: producer.is_some(), ..Stamp::default() };
            writer.finish(stamp, &mut Compressor::new(codec)).expect("the records compress")
        };
        // The checksum covers neither the first offset nor the leader epoch.
        bytes[..8].copy_from_slice(&offsets.start.to_be_bytes());
        bytes[12..16].copy_from_slice(&led.leadership.epoch_at(offsets.start).to_be_bytes());
        bytes
    }
}

fn readable_end(led: &Led<'_>, committed_only: bool) -> i64 {
    if committed_only { led.log.stable_end() } else { led.log.extent().end }
}

/// The control batch that ends a transaction.
fn marker(producer_id: i64, is_commit: bool) -> Vec<u8> {
    let record = Record {
        transactional: true,
        control: true,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id,
        producer_epoch: 0,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp: 0,
        key: Some(vec![0, 0, 0, is_commit.into()].into()),
        value: Some(vec![0; 6].into()),
        headers: Default::default(),
    };
    let (mut bytes, options) =
        (Vec::new(), RecordEncodeOptions { version: 2, compression: records::Compression::None });
    RecordBatchEncoder::encode(&mut bytes, [&record], &options).expect("a marker encodes");
    bytes
}
