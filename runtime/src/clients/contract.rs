//! Tests the behaviour that the runtime relies on, against the in-memory cluster, and against a real broker by both paths.

use std::time::Duration;

use futures::StreamExt;
use millbeck_core::{Headers, RawRecord, Timestamp};
use tokio::time::{sleep, timeout};

use std::ops::Range;
use std::sync::Arc;

use millbeck_core::{Batch, ErrorKind, LogPosition, TopicPartition};

use super::connect;
use crate::MemoryCluster;
use crate::cluster::*;
use crate::config::{Config, MemoryBudget};

const PATIENCE: Duration = Duration::from_secs(60);

struct Fixture {
    cluster: Arc<dyn Cluster>,
    member: Arc<dyn Member>,
    member_id: String,
    /// Partition 0 of a topic with two.
    data: TopicPartition,
    name: String,
    /// The `client.path` to a real broker, or `None` for the in-memory cluster.
    path: Option<&'static str>,
}

async fn eventually<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    timeout(PATIENCE, poll).await.expect("the condition never held")
}

fn spec(name: &str, partitions: u32) -> TopicSpec {
    TopicSpec {
        name: name.into(),
        partitions,
        config: [("retention.ms".into(), "-1".into())].into(),
    }
}

fn value(text: &str) -> RawRecord<'_> {
    RawRecord {
        value: Some(text.as_bytes()),
        timestamp: Timestamp::from_millis(1),
        ..RawRecord::default()
    }
}

impl Fixture {
    async fn new(path: Option<&'static str>, budget: MemoryBudget) -> Self {
        let name = format!("contract-{}", uuid::Uuid::new_v4());
        let config = Config::builder(&name).guarantee(crate::Guarantee::ExactlyOnce);
        let config = config.memory_budget(budget.0);
        let config = if let Some(path) = path {
            config.set("client.path", path).bootstrap_servers(
                &std::env::var("MILLBECK_TEST_BROKER").expect("no broker: run scripts/test"),
            )
        } else {
            config.memory_cluster(&MemoryCluster::new())
        };
        let cluster = connect(&Arc::new(config.build().unwrap()));
        let data = TopicPartition::new(format!("{name}-data"), 0);
        cluster.create_topics(vec![spec(&name, 1), spec(&data.topic, 2)], 1).await.unwrap();
        eventually(async || cluster.extent(&data).await.ok()).await;
        let member = cluster.join(&name).await.unwrap();
        let member_id = eventually(async || {
            Some(member.membership_state().borrow().clone())
                .filter(|membership_state| membership_state.leader)?
                .member_id
        })
        .await;
        Self { cluster, member, member_id, data, name, path }
    }

    async fn producer(&self, transactional_id: Option<&str>) -> Box<dyn Producer> {
        let id = transactional_id.map(|id| format!("{}-{id}", self.name));
        let spec = ProducerSpec { transactional_id: id, tracks: true, ..ProducerSpec::default() };
        eventually(async || self.member.producer(spec.clone()).await.ok()).await
    }

    async fn write(
        &self,
        producer: &mut Box<dyn Producer>,
        records: impl IntoIterator<Item = RawRecord<'_>>,
    ) -> Result<i64> {
        let mut batch = Batch::default();
        records.into_iter().for_each(|record| batch.push(record, 0));
        producer.send(self.data.topic.clone(), batch, true).await?;
        Ok(producer.flush().await?[&self.data].offset)
    }

    fn offsets(&self, offset: i64) -> Vec<(TopicPartition, CommittedOffset)> {
        vec![(
            self.data.clone(),
            CommittedOffset { offset, leader_epoch: None, metadata: format!("note {offset}") },
        )]
    }

    async fn committed(&self) -> Option<i64> {
        let committed =
            eventually(async || self.cluster.committed(vec![self.data.clone()]).await.ok())
                .await
                .remove(0)?;
        assert_eq!(committed.metadata, format!("note {}", committed.offset));
        Some(committed.offset)
    }

    async fn feed(&self, offset: i64) -> Feed {
        self.cluster
            .consumer(Purpose::Restore, 1)
            .await
            .unwrap()
            .read(self.data.clone(), offset.into())
    }
}

/// The values that come until the feed says that it has caught up, at `end`.
async fn read_to(feed: &mut Feed, end: i64) -> Vec<String> {
    let mut values = Vec::new();
    loop {
        let fetched = timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap();
        values.extend(
            fetched
                .records
                .iter()
                .map(|(record, _)| String::from_utf8(record.value.unwrap().into()).unwrap()),
        );
        assert!(fetched.next_offset <= end, "read to {} instead of {end}", fetched.next_offset);
        if fetched.caught_up && fetched.next_offset == end {
            return values;
        }
    }
}

async fn topics_are_created_once_and_described(it: Fixture) {
    let (data, missing) = (it.data.topic.to_string(), format!("{}-missing", it.name));
    let found =
        it.cluster.describe(vec![data.clone(), it.name.clone(), missing.clone()]).await.unwrap();
    assert_eq!((found.len(), found[&data].partitions, found[&it.name].partitions), (2, 2, 1));
    assert!(found[&data].id != found[&it.name].id && found[&data].id != 0);

    it.cluster.create_topics(vec![spec(&data, 5)], 1).await.unwrap();
    assert_eq!(it.cluster.describe(vec![data.clone()]).await.unwrap()[&data], found[&data]);
    assert_eq!(
        it.cluster.topic_configs(vec![data.clone()]).await.unwrap()[&data]["retention.ms"],
        "-1"
    );
    assert_eq!(it.cluster.topic_configs(vec![missing.clone()]).await.unwrap(), [].into());
    let names = it.cluster.topic_names().await.unwrap();
    assert!(names.contains(&data) && !names.contains(&missing));
}

async fn records_keep_their_meaning(it: Fixture) {
    let headers: Headers =
        [("h", None), ("h", Some(vec![])), ("é", Some(vec![0]))].into_iter().collect();
    let records = [
        RawRecord { key: None, value: Some(b""), timestamp: Timestamp::from_millis(7), headers },
        RawRecord {
            key: Some(b""),
            value: None,
            timestamp: Timestamp::from_millis(1),
            headers: Headers::new(),
        },
        RawRecord {
            key: Some(b"k"),
            value: Some(b"v"),
            timestamp: Timestamp::EPOCH,
            headers: Headers::new(),
        },
    ];
    assert_eq!(it.write(&mut it.producer(None).await, records.clone()).await.unwrap(), 3);
    let (mut feed, mut offset) = (it.feed(0).await, 0);
    while offset < 3 {
        for (record, &at) in
            timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap().records.iter()
        {
            assert_eq!(at, offset);
            let mut expected = records[offset as usize].clone();
            if it.path == Some("librdkafka") {
                expected.escape_timestamp(false);
            }
            assert_eq!(record, expected);
            offset += 1;
        }
    }
}

async fn only_the_batch_path_has_leader_epochs_and_they_go_with_every_position(it: Fixture) {
    let (mut producer, mut batch) = (it.producer(Some("a")).await, Batch::default());
    batch.push(value("one"), 0);
    producer.send(it.data.topic.clone(), batch, true).await.unwrap();
    let written = producer.flush().await.unwrap()[&it.data];
    let leader_epoch = (it.path == Some("batch")).then_some(0);
    assert_eq!(written, LogPosition { offset: 1, leader_epoch });
    let offset = CommittedOffset { offset: 1, leader_epoch, metadata: String::new() };
    producer.commit(vec![(it.data.clone(), offset.clone())], &it.member_id).await.unwrap();
    assert_eq!(it.cluster.committed(vec![it.data.clone()]).await.unwrap(), [Some(offset)]);
    assert_eq!(it.cluster.truncation(&it.data, written).await.unwrap(), None);

    // An epoch that this cluster has never had, as one from a mirror, is no reason to fail.
    let foreign = LogPosition { offset: 0, leader_epoch: Some(99) };
    assert_eq!(it.cluster.truncation(&it.data, foreign).await.unwrap(), None);
    let mut feed =
        it.cluster.consumer(Purpose::Restore, 1).await.unwrap().read(it.data.clone(), foreign);
    loop {
        let fetched = timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap();
        if !fetched.records.is_empty() {
            return assert_eq!(fetched.leader_epoch, leader_epoch);
        }
    }
}

async fn a_reader_gets_past_markers_and_aborted_records(it: Fixture) {
    let mut producer = it.producer(Some("a")).await;
    assert_eq!(it.write(&mut producer, [value("kept")]).await.unwrap(), 1);
    producer.commit(it.offsets(1), &it.member_id).await.unwrap();
    it.write(&mut producer, [value("aborted")]).await.unwrap();
    producer.abort().await;
    assert_eq!(read_to(&mut it.feed(0).await, 4).await, ["kept"]);
    assert_eq!((it.cluster.extent(&it.data).await.unwrap(), it.committed().await), (0..4, Some(1)));
}

async fn an_open_transaction_holds_readers_back_until_its_id_is_fenced(it: Fixture) {
    let (mut dead, mut alive) = (it.producer(Some("a")).await, it.producer(Some("b")).await);
    it.write(&mut dead, [value("never")]).await.unwrap();
    it.write(&mut alive, [value("later")]).await.unwrap();
    alive.commit(it.offsets(1), &it.member_id).await.unwrap();
    eventually(async || (it.cluster.extent(&it.data).await.unwrap() == (0..3)).then_some(())).await;
    let mut feed = it.feed(0).await;
    assert_eq!(read_to(&mut feed, 0).await, [""; 0]);

    let _successor = it.producer(Some("a")).await;
    assert_eq!(read_to(&mut feed, 4).await, ["later"]);
    assert!(is_transient(&dead.commit(it.offsets(9), &it.member_id).await.unwrap_err()));
    assert_eq!(it.committed().await, Some(1));
}

async fn the_quick_questions_do_not_wait_for_an_open_transaction(it: Fixture) {
    let both = || vec![TopicPartition::new(it.data.topic.clone(), 1), it.data.clone()];
    let mut producer = it.producer(Some("a")).await;
    it.write(&mut producer, [value("committed")]).await.unwrap();
    producer.commit(it.offsets(1), &it.member_id).await.unwrap();
    assert_eq!(it.committed().await, Some(1));
    assert_eq!(it.write(&mut producer, [value("open")]).await.unwrap(), 3);

    assert_eq!(eventually(async || it.cluster.ends(both()).await.ok()).await, [0, 3]);
    eventually(async || it.cluster.stable_ends(both()).await.ok().filter(|ends| *ends == [0, 2]))
        .await;
    let committed = it.cluster.committed_so_far(both()).await.unwrap();
    assert_eq!(committed, [None, Some(it.offsets(1).remove(0).1)]);
    let missing = TopicPartition::new(format!("{}-missing", it.name), 0);
    assert!(it.cluster.ends(vec![it.data.clone(), missing]).await.is_err());
}

async fn altering_a_topic_leaves_its_other_settings(it: Fixture) {
    let (topic, change) = (it.data.topic.to_string(), [("segment.ms".into(), "77000".into())]);
    it.cluster.alter_topic(&topic, change.into()).await.unwrap();
    let settings = eventually(async || {
        let settings = it.cluster.topic_configs(vec![topic.clone()]).await.unwrap().remove(&topic);
        settings.filter(|it| it.get("segment.ms").is_some_and(|value| value == "77000"))
    });
    assert_eq!(settings.await["retention.ms"], "-1");
}

async fn only_the_member_that_claimed_can_commit(it: Fixture) {
    for (transactional_id, offset) in [(None, 1), (Some("a"), 2)] {
        let mut producer = it.producer(transactional_id).await;
        producer.commit(it.offsets(offset), &it.member_id).await.unwrap();
        assert_eq!(
            producer.commit(it.offsets(9), "an earlier id").await.unwrap_err().kind(),
            ErrorKind::Fenced
        );
        assert_eq!(it.committed().await, Some(offset));
    }
    let producers = [it.producer(None).await, it.producer(Some("a")).await];
    it.member.leave(true).await;
    for mut producer in producers {
        assert_eq!(
            producer.commit(it.offsets(9), &it.member_id).await.unwrap_err().kind(),
            ErrorKind::Fenced
        );
    }
    assert_eq!(it.committed().await, Some(2));
    assert_eq!(it.cluster.offsets_of(&it.name).await.unwrap(), [(it.data.clone(), 2)].into());
    assert_eq!(it.cluster.offsets_of(&it.data.topic).await.unwrap(), [].into());
}

async fn a_group_has_one_leader_and_unique_member_ids(it: Fixture) {
    assert_eq!(it.committed().await, None);
    let generation = it.member.membership_state().borrow().generation;
    let other = it.cluster.join(&it.name).await.unwrap();
    let group = eventually(async || {
        it.cluster.group().await.ok().filter(|group| group.stable && group.members.len() == 2)
    })
    .await;
    assert!(group.exists && group.ours);
    let other_id = eventually(async || other.membership_state().borrow().member_id.clone()).await;
    assert!(other_id != it.member_id && group.has(&other_id) && group.has(&it.member_id));
    eventually(async || {
        (it.member.membership_state().borrow().leader != other.membership_state().borrow().leader)
            .then_some(())
    })
    .await;

    eventually(async || {
        (it.member.membership_state().borrow().generation > generation).then_some(())
    })
    .await;

    it.member.leave(true).await;
    assert_eq!(it.member.membership_state().borrow().member_id, None);
    eventually(async || other.membership_state().borrow().leader.then_some(())).await;
    assert_eq!(it.cluster.group().await.unwrap().members, [other_id]);
}

async fn a_member_that_does_not_lead_is_gone_once_it_has_left(it: Fixture) {
    for for_good in [true, false] {
        let other = it.cluster.join(&it.name).await.unwrap();
        let membership_state = eventually(async || {
            let group = it.cluster.group().await.ok()?;
            let membership_state = other.membership_state().borrow().clone();
            (group.stable && group.members.len() == 2 && membership_state.generation > 0)
                .then_some(membership_state)
        })
        .await;
        assert!(!membership_state.leader);
        other.leave(for_good).await;
        assert!(!it.cluster.group().await.unwrap().has(&membership_state.member_id.unwrap()));
    }
}

async fn an_offset_out_of_range_is_an_error(it: Fixture) {
    it.write(&mut it.producer(None).await, ["a", "b", "c"].map(value)).await.unwrap();
    it.cluster.delete_records(vec![(it.data.clone(), 2)]).await.unwrap();
    assert_eq!(it.cluster.extent(&it.data).await.unwrap(), 2..3);
    assert_eq!(read_to(&mut it.feed(2).await, 3).await, ["c"]);
    for offset in [1, 4] {
        let error =
            timeout(PATIENCE, it.feed(offset).await.next()).await.unwrap().unwrap().unwrap_err();
        assert!(
            error.to_string().contains("out of range") && error.offset() == Some(offset),
            "{error}"
        );
    }
}

async fn a_new_topic_has_its_ends_as_soon_as_it_is_described(it: Fixture) {
    const PARTITIONS: u32 = 50;
    let topic = format!("{}-new", it.name);
    // Create the topic while asking: the broker may have opened every partition by the time that creation
    // returns.
    let creating = it.cluster.create_topics(vec![spec(&topic, PARTITIONS)], 1);
    let asking = async {
        eventually(async || it.cluster.describe(vec![topic.clone()]).await.ok()?.remove(&topic))
            .await;
        for partition in 0..PARTITIONS {
            let at = TopicPartition::new(topic.as_str(), partition);
            assert_eq!(it.cluster.extent(&at).await.unwrap(), 0..0);
        }
    };
    tokio::join!(creating, asking).0.unwrap();
}

async fn an_end_that_is_too_early_is_asked_for_again(it: Fixture) {
    let mut producer = it.producer(None).await;
    let mut asking = std::pin::pin!(it.cluster.extent_reaching(&it.data, 1));
    assert!(futures::poll!(&mut asking).is_pending());
    it.write(&mut producer, [value("late")]).await.unwrap();
    assert_eq!(asking.await.unwrap(), 0..1);
}

async fn a_feed_that_is_not_read_holds_back_no_other(it: Fixture) {
    let (mut producer, large) = (it.producer(None).await, "x".repeat(1000));
    it.write(&mut producer, (0..20_000).map(|_| value(&large))).await.unwrap();
    let consumer = it.cluster.consumer(Purpose::Input { abreast: false }, 2).await.unwrap();
    let mut neglected = consumer.read(it.data.clone(), 0.into());
    let first = neglected.next().await.unwrap().unwrap().records.len();
    let mut other = consumer.read(TopicPartition::new(it.data.topic.clone(), 1), 0.into());
    for end in 1..=5 {
        let mut batch = Batch::default();
        batch.push(value("new"), 1);
        producer.send(it.data.topic.clone(), batch, false).await.unwrap();
        producer.flush().await.unwrap();
        assert_eq!(read_to(&mut other, end).await, ["new"]);
    }
    assert_eq!(first + read_to(&mut neglected, 20_000).await.len(), 20_000);
    drop(neglected);
    assert_eq!(read_to(&mut consumer.read(it.data.clone(), 19_998.into()), 20_000).await.len(), 2);
}

/// Record values that spell out their own offsets, padded to `width`.
fn numbered(offsets: Range<i64>, width: usize) -> Vec<String> {
    offsets.map(|offset| format!("{offset:width$}")).collect()
}

async fn a_partition_that_is_read_again_starts_exactly_where_it_is_asked_to(it: Fixture) {
    const END: i64 = 30_000;
    let values = numbered(0..END, 100);
    it.write(&mut it.producer(None).await, values.iter().map(|text| value(text))).await.unwrap();
    let consumer = it.cluster.consumer(Purpose::Input { abreast: false }, 1).await.unwrap();
    // Each feed is dropped with more fetched, or on its way, than has been taken.
    for offset in [0, 0, 12_345, 7, 20_001, 20_000, 1].repeat(3) {
        let (mut feed, mut next) = (consumer.read(it.data.clone(), offset.into()), offset);
        while next < offset + 3000 {
            let fetched = timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap();
            for (record, &at) in fetched.records.iter() {
                assert_eq!((at, record.value), (next, Some(values[next as usize].as_bytes())));
                next += 1;
            }
            assert_eq!((fetched.next_offset, fetched.caught_up), (next, false));
        }
    }
    for offset in [15_000, 14_999] {
        let read = read_to(&mut consumer.read(it.data.clone(), offset.into()), END).await;
        assert!(read == values[offset as usize..], "from {offset}");
    }
}

async fn readers_that_hold_the_whole_allowance_hold_back_no_other(it: Fixture) {
    const END: i64 = 12;
    let (topic, values) = (format!("{}-wide", it.name), numbered(0..END, 30_000));
    let at = |partition| TopicPartition::new(topic.as_str(), partition);
    it.cluster.create_topics(vec![spec(&topic, 16)], 1).await.unwrap();
    let (mut producer, mut batch) = (it.producer(None).await, Batch::default());
    for partition in 0..16 {
        eventually(async || it.cluster.extent(&at(partition)).await.ok()).await;
        values.iter().for_each(|text| batch.push(value(text), partition));
    }
    producer.send(at(0).topic, batch, false).await.unwrap();
    producer.flush().await.unwrap();

    // Read like one task that needs a record from each input. Seven such records already exceed the
    // allowance.
    let consumer = it.cluster.consumer(Purpose::Input { abreast: true }, 16).await.unwrap();
    let mut inputs =
        Vec::from_iter((0..16).map(|index| (consumer.read(at(index), 0.into()), Vec::new())));
    while inputs.iter().any(|(_, read)| read.len() < values.len()) {
        for (feed, read) in inputs.iter_mut().filter(|(_, read)| read.len() < values.len()) {
            let fetched = timeout(PATIENCE, feed.next()).await.unwrap().unwrap().unwrap();
            read.extend(fetched.records.iter().map(|(record, _)| record.value.unwrap().to_vec()));
            assert_eq!(fetched.next_offset, read.len() as i64);
            assert!(!fetched.caught_up || fetched.next_offset == END);
        }
    }
    assert!(inputs.iter().all(|(_, read)| read.iter().eq(values.iter().map(String::as_bytes))));
    // The other feeds still hold their last batches, which count against the allowance.
    drop(inputs.remove(0));
    assert!(read_to(&mut consumer.read(at(0), 5.into()), END).await == values[5..]);
}

async fn the_largest_record_gets_through_the_least_budget(it: Fixture) {
    let (mut producer, large) = (it.producer(None).await, "x".repeat(1_000_000));
    assert_eq!(it.write(&mut producer, [&*large, "small", &large].map(value)).await.unwrap(), 3);
    assert!(read_to(&mut it.feed(0).await, 3).await == [&*large, "small", &large]);
}

macro_rules! contract {
    ($($budget:ident: $($case:ident),*;)*) => {
        mod memory {
            use super::*;
            $($(#[tokio::test] async fn $case() { super::$case(Fixture::new(None, MemoryBudget::$budget).await).await })*)*
        }
        contract!(on batch: $($budget: $($case),*;)*);
        contract!(on librdkafka: $($budget: $($case),*;)*);
    };
    (on $path:ident: $($budget:ident: $($case:ident),*;)*) => {
        mod $path {
            use super::*;
            $($(
                #[tokio::test]
                #[ignore = "needs Kafka"]
                async fn $case() { super::$case(Fixture::new(Some(stringify!($path)), MemoryBudget::$budget).await).await }
            )*)*
        }
    };
}

contract!(
    DEFAULT:
    topics_are_created_once_and_described,
    records_keep_their_meaning,
    only_the_batch_path_has_leader_epochs_and_they_go_with_every_position,
    a_reader_gets_past_markers_and_aborted_records,
    an_open_transaction_holds_readers_back_until_its_id_is_fenced,
    the_quick_questions_do_not_wait_for_an_open_transaction,
    altering_a_topic_leaves_its_other_settings,
    only_the_member_that_claimed_can_commit,
    a_group_has_one_leader_and_unique_member_ids,
    a_member_that_does_not_lead_is_gone_once_it_has_left,
    an_offset_out_of_range_is_an_error,
    a_new_topic_has_its_ends_as_soon_as_it_is_described,
    an_end_that_is_too_early_is_asked_for_again,
    a_feed_that_is_not_read_holds_back_no_other,
    a_partition_that_is_read_again_starts_exactly_where_it_is_asked_to;
    LEAST:
    readers_that_hold_the_whole_allowance_hold_back_no_other,
    the_largest_record_gets_through_the_least_budget;
);
