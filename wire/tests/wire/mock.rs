//! The fetcher and the producer on librdkafka's mock cluster, a second implementation of the brokers' side. It has
//! three brokers, and fails on demand.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use millbeck_core::{Batch, LogPosition, RawRecord, Timestamp, TopicPartition};
use millbeck_wire::records::Compression;
use millbeck_wire::{
    Committed, ErrorKind, Feed, FetchSettings, Fetcher, GroupMember, Isolation, Lookup,
    ProduceSettings, Producer, Settings, Thread,
};
use rdkafka::mocking::{MockCluster, MockCoordinator};
use rdkafka::producer::DefaultProducerContext;
use rdkafka::types::{RDKafkaApiKey as Api, RDKafkaRespErr as Code};
use tokio::time::timeout;

const PARTITIONS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

struct Mock(MockCluster<'static, DefaultProducerContext>);

fn thread() -> Arc<Thread> {
    Arc::new(Thread::start("test".into(), None, || ()).unwrap())
}

fn at(partition: u32) -> TopicPartition {
    TopicPartition::new("topic", partition)
}

fn value(number: i64) -> String {
    format!("{number:100}")
}

impl Mock {
    fn new() -> Self {
        openssl::init();
        let cluster = MockCluster::new(3).unwrap();
        cluster.create_topic("topic", PARTITIONS as i32, 3).unwrap();
        Self(cluster)
    }

    fn settings(&self) -> Settings {
        Settings::new(&self.0.bootstrap_servers(), "test")
    }

    /// Its batches are small, so that several are in flight.
    async fn producer(&self, adjust: impl FnOnce(&mut ProduceSettings)) -> Producer {
        let mut settings = ProduceSettings { batch_bytes: 2000, ..ProduceSettings::new(1 << 20) };
        adjust(&mut settings);
        Producer::new(thread(), self.settings(), settings).await.unwrap()
    }

    fn feeds(&self, settings: FetchSettings) -> Vec<Feed> {
        let fetcher = Fetcher::new(thread(), self.settings(), settings);
        (0..PARTITIONS).map(|partition| fetcher.read(at(partition), 0.into())).collect()
    }

    /// Every partition has the records numbered from 0 to `end`, once and in order.
    async fn assert_has(&self, end: i64) {
        expect(&mut self.feeds(FetchSettings::new(1 << 20)), 0..end).await;
        let lookup = Lookup::new(thread(), self.settings());
        assert_eq!(
            lookup
                .ends((0..PARTITIONS).map(at).collect(), Isolation::ReadUncommitted)
                .await
                .unwrap(),
            [end; 3]
        );
    }

    fn move_leaders(&self, turn: i32) {
        for partition in 0..PARTITIONS as i32 {
            self.0.partition_leader("topic", partition, Some(1 + (partition + turn) % 3)).unwrap();
        }
    }
}

async fn write(producer: &mut Producer, numbers: Range<i64>) {
    let mut records = Batch::default();
    for (number, partition) in
        numbers.flat_map(|number| (0..PARTITIONS).map(move |it| (number, it)))
    {
        let (value, timestamp) = (value(number), Timestamp::from_millis(number));
        records.push(
            RawRecord { value: Some(value.as_bytes()), timestamp, ..RawRecord::default() },
            partition,
        );
    }
    producer.send("topic".into(), records, true).await.unwrap();
}

/// Reads at least the records with these `numbers` from each feed, and returns how far the last one got.
async fn expect(feeds: &mut [Feed], numbers: Range<i64>) -> i64 {
    let mut next = numbers.start;
    for feed in feeds {
        next = numbers.start;
        while next < numbers.end {
            for (record, &offset) in
                timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap().records.iter()
            {
                assert_eq!(
                    (offset, record.timestamp.as_millis(), record.value),
                    (next, next, Some(value(next).as_bytes()))
                );
                next += 1;
            }
        }
    }
    next
}

fn offsets(offset: i64) -> (Vec<(TopicPartition, Committed)>, GroupMember) {
    let committed = Committed { position: LogPosition::from(offset), metadata: "note".into() };
    let generation = Arc::new(|| Some(-1));
    (
        vec![(at(0), committed)],
        GroupMember { group: "group".into(), id: String::new(), instance_id: None, generation },
    )
}

#[tokio::test]
async fn records_arrive_once_and_in_order_while_leaders_move_and_brokers_restart() {
    for (_, codec) in Compression::ALL {
        let mock = Mock::new();
        let mut producer = mock.producer(|settings| settings.compression = codec).await;
        let mut feeds = mock.feeds(FetchSettings::new(1 << 20));
        for turn in 0..4 {
            let numbers = i64::from(turn) * 200..i64::from(turn + 1) * 200;
            mock.0.broker_down(1 + turn % 3).unwrap();
            write(&mut producer, numbers.clone()).await;
            mock.move_leaders(turn);
            mock.0.broker_up(1 + turn % 3).unwrap();
            let ends = producer.flush().await.unwrap();
            assert_eq!(Vec::from_iter(ends.values().map(|end| end.offset)), [numbers.end; 3]);
            expect(&mut feeds, numbers).await;
        }
        mock.assert_has(800).await;
    }
}

#[tokio::test]
async fn refusals_that_pass_are_retried_and_one_that_does_not_names_its_partition() {
    let mock = Mock::new();
    // The mock keeps no sequence numbers for a producer without transactions.
    let mut producer =
        mock.producer(|settings| settings.transactional_id = Some("id".into())).await;
    let passing = [
        Code::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION,
        Code::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS,
        Code::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE,
        Code::RD_KAFKA_RESP_ERR__TRANSPORT,
        Code::RD_KAFKA_RESP_ERR_KAFKA_STORAGE_ERROR,
    ];
    for (code, first) in passing.into_iter().zip((0..).step_by(200)) {
        mock.0.request_errors(Api::Produce, &[code, Code::RD_KAFKA_RESP_ERR_NO_ERROR, code]);
        write(&mut producer, first..first + 200).await;
        producer.flush().await.unwrap();
    }
    mock.0.request_errors(
        Api::Fetch,
        &[passing[0], passing[3], Code::RD_KAFKA_RESP_ERR_FETCH_SESSION_ID_NOT_FOUND],
    );
    mock.assert_has(1000).await;

    mock.0.request_errors(Api::Produce, &[Code::RD_KAFKA_RESP_ERR_INVALID_RECORD]);
    write(&mut producer, 0..1).await;
    let error = producer.flush().await.unwrap_err();
    assert!(error.kind == ErrorKind::Refused(87) && error.partition.is_some(), "{error}");
    let (offsets, member) = offsets(1);
    assert_eq!(producer.commit(offsets, member).await.unwrap_err().kind, error.kind);
}

#[tokio::test]
async fn a_commit_is_repeated_after_a_refusal_and_never_after_a_lost_answer() {
    for request in [Api::AddOffsetsToTxn, Api::TxnOffsetCommit, Api::EndTxn] {
        let mock = Mock::new();
        let mut producer =
            mock.producer(|settings| settings.transactional_id = Some("id".into())).await;
        mock.0.coordinator(MockCoordinator::Transaction("id".into()), 2).unwrap();
        let passing = [
            Code::RD_KAFKA_RESP_ERR_NOT_COORDINATOR,
            Code::RD_KAFKA_RESP_ERR_CONCURRENT_TRANSACTIONS,
        ];
        for (errors, expected) in [
            (&passing[..], Ok(())),
            (&[Code::RD_KAFKA_RESP_ERR__TRANSPORT], Err(ErrorKind::InDoubt)),
        ] {
            mock.0.request_errors(request, errors);
            write(&mut producer, 0..1).await;
            let (offsets, member) = offsets(1);
            assert_eq!(
                producer.commit(offsets, member).await.map_err(|error| error.kind),
                expected
            );
        }
    }
}

#[tokio::test]
async fn a_reader_that_is_sent_to_a_follower_does_without_the_leader() {
    let mock = Mock::new();
    let mut producer = mock.producer(|_| ()).await;
    mock.0.partition_leader("topic", 0, Some(1)).unwrap();
    mock.0.partition_follower("topic", 0, 2).unwrap();
    write(&mut producer, 0..2000).await;
    producer.flush().await.unwrap();
    let mut feeds =
        mock.feeds(FetchSettings { rack: "north".into(), ..FetchSettings::new(64 << 10) });
    feeds.truncate(1);
    let reached = expect(&mut feeds, 0..1).await;
    mock.0.broker_down(1).unwrap();
    expect(&mut feeds, reached..2000).await;
}

#[tokio::test]
async fn the_oldest_versions_that_are_spoken_work() {
    let mock = Mock::new();
    let oldest = [
        (Api::Produce, 3),
        (Api::Fetch, 4),
        (Api::ListOffsets, 2),
        (Api::Metadata, 4),
        (Api::OffsetCommit, 2),
        (Api::OffsetFetch, 2),
    ];
    oldest
        .into_iter()
        .for_each(|(api, version)| mock.0.apiversion(api, Some(0), Some(version)).unwrap());
    let (mut producer, (offsets, member)) = (mock.producer(|_| ()).await, offsets(7));
    write(&mut producer, 0..100).await;
    producer.commit(offsets.clone(), member).await.unwrap();
    mock.assert_has(100).await;
    let committed = Lookup::new(thread(), mock.settings())
        .committed("group", vec![at(0), at(1)], Isolation::ReadCommitted)
        .await;
    assert_eq!(committed.unwrap(), [Some(offsets[0].1.clone()), None]);
}
