//! Global stores, and stores that are fed by their own topic.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use millbeck::serdes::Utf8;
use millbeck::{ErrorKind, Record, Serde, StoreBuilder, Topology};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(
    a_global_store_is_loaded_first_and_kept_current,
    a_restore_lets_the_service_run_within_a_fetch,
    a_fed_store_is_restored_only_up_to_its_committed_offset,
    a_topic_that_is_missing_or_not_copartitioned_is_refused,
);

/// Writes the row of each input's key, or "-".
pub fn lookup(bed: &Bed, global: bool) -> Topology {
    let (mut builder, rows) = (Topology::builder(), StoreBuilder::key_value("rows", Utf8, Utf8));
    let store = if global {
        builder.global_store(&bed.name("rows"), rows)
    } else {
        builder.read_only_store(&bed.name("rows"), rows)
    };
    let source = builder.source(bed.name("in"), Utf8, Utf8);
    let mut node = builder.processor("lookup", source);
    let rows = node.attach(&store);
    let found = node.build(run(rows, |rows, ctx, record: Text| {
        let row = ctx.store(*rows).get(&record.key)?;
        ctx.forward(record.with_value(row.unwrap_or("-".into())))
    }));
    builder.sink(bed.name("out"), found, Utf8, Utf8);
    builder.build().unwrap()
}

async fn a_global_store_is_loaded_first_and_kept_current(mut bed: Bed) {
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.topic("rows", 3).await);
    let topology = lookup(&bed, true);
    let ask = async |bed: &Bed, keys: &[&str]| {
        bed.produce(&input, keys.iter().map(|key| raw(key, "", 1))).await
    };
    bed.produce(&rows, (0..9000).map(|index| raw(&format!("k{index}"), format!("v{index}"), 5)))
        .await;
    bed.produce(&rows, [Record::new(None, Some(b"no key".to_vec()), at(5))]).await;
    ask(&bed, &["k8999", "k8998", "k8997", "new"]).await;
    let application = bed.start(&topology).await;
    within(application.drain()).await.unwrap();

    bed.produce(&rows, [raw("new", "now", 6), raw("k1", "", 6).with_value(None)]).await;
    within(application.drain()).await.unwrap();
    ask(&bed, &["new", "k1"]).await;
    assert_eq!(finish(application).await.restored, 9001);

    bed.produce(&rows, [raw("k2", "changed", 7)]).await;
    ask(&bed, &["k2", "new"]).await;
    assert_eq!(finish(bed.start(&topology).await).await.restored, 1);
    bed.lose_state();
    ask(&bed, &["k1", "k2"]).await;
    assert_eq!(finish(bed.start(&topology).await).await.restored, 9004);
    assert_eq!(
        bed.values(&output).await,
        ["v8999", "v8998", "v8997", "-", "now", "-", "changed", "now", "-", "changed"]
    );
}

/// Takes longer for each row than an actor may work without yielding, and counts the rows.
struct Slow(Arc<AtomicUsize>);

impl Serde for Slow {
    type Item = String;

    fn serialize(&self, item: &String, out: &mut Vec<u8>) -> anyhow::Result<()> {
        Utf8.serialize(item, out)
    }

    fn deserialize(&self, bytes: &[u8]) -> anyhow::Result<String> {
        std::thread::sleep(Duration::from_millis(1));
        self.0.fetch_add(1, Ordering::Relaxed);
        Utf8.deserialize(bytes)
    }
}

async fn a_restore_lets_the_service_run_within_a_fetch(bed: Bed) {
    const ROWS: usize = 200;
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.topic("rows", 1).await);
    bed.produce_keys(&rows, ROWS, 1).await;
    let (mut builder, decoded) = (Topology::builder(), Arc::new(AtomicUsize::new(0)));
    builder.global_store(&rows, StoreBuilder::key_value("rows", Utf8, Slow(decoded.clone())));
    let source = builder.source(input, Utf8, Utf8);
    builder.sink(output, source, Utf8, Utf8);

    // The test's runtime has one thread, so this runs only when the restore yields.
    let service = tokio::spawn(async move {
        let (mut seen, mut most_at_once) = (0, 0);
        while seen < ROWS {
            tokio::task::yield_now().await;
            let before = std::mem::replace(&mut seen, decoded.load(Ordering::Relaxed));
            most_at_once = most_at_once.max(seen - before);
        }
        most_at_once
    });
    let application = bed.start(&builder.build().unwrap()).await;
    // tokio may poll either of two tasks that have yielded first.
    assert!(matches!(within(service).await.unwrap(), 1..=2));
    assert_eq!(finish(application).await.restored, ROWS as u64);
}

async fn a_fed_store_is_restored_only_up_to_its_committed_offset(mut bed: Bed) {
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.topic("rows", 1).await);
    let (topology, mut restored) = (lookup(&bed, false), Vec::new());
    for round in 1..=4 {
        // The question comes between the last round's row and this one's.
        bed.produce(&input, [raw("k", "", round * 10)]).await;
        bed.produce(&rows, [raw("k", round.to_string(), round * 10 + 5)]).await;
        restored.push(finish(bed.start(&topology).await).await.restored);
        if round == 2 {
            bed.lose_state();
        }
    }
    assert_eq!(bed.values(&output).await, ["-", "1", "2", "3"]);
    assert_eq!(restored, [0, 0, 2, 0]);
}

async fn a_topic_that_is_missing_or_not_copartitioned_is_refused(bed: Bed) {
    bed.in_and_out(2).await;
    for global in [true, false] {
        let error = bed.try_start(&lookup(&bed, global), |config| config).await.unwrap_err();
        assert_mentions(&error, &["do not exist", "-rows"]);
    }
    bed.topic("rows", 3).await;
    let error = bed.try_start(&lookup(&bed, false), |config| config).await.unwrap_err();
    assert_mentions(&error, &["\"rows\"", "has 3", "has 2"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_global_store_follows_new_partitions_and_passes_over_aborted_records() {
    use rdkafka::producer::Producer;

    let bed = Bed::kafka();
    let ((input, output), rows) = (bed.in_and_out(1).await, bed.topic("rows", 1).await);
    let (kafka, id, topic) = (bed.broker().clone(), bed.id.clone(), rows.clone());
    crate::kafka::blocking(move || {
        let producer = kafka.transactional(&id);
        crate::kafka::send(&producer, &topic, &raw("aborted", "seen", 1));
        producer.flush(PATIENCE).unwrap();
        producer.abort_transaction(PATIENCE).unwrap();
    })
    .await;
    let often = |config: millbeck::ConfigBuilder| config.set("topics.check.interval.ms", 100);
    let application = bed.start_with(&lookup(&bed, true), often).await;
    within(application.drain()).await.unwrap();

    bed.broker().grow_topic(&rows, 4).await;
    let key = (0..)
        .map(|n| format!("k{n}"))
        .find(|key| millbeck::partition_for_key(key.as_bytes(), 4) == 3)
        .unwrap();
    bed.produce(&rows, [raw(&key, "found", 1)]).await;
    until(async || {
        bed.produce(&input, [raw("aborted", "", 1), raw(&key, "", 1)]).await;
        within(application.drain()).await.unwrap();
        bed.values(&output).await.ends_with(&["-".into(), "found".into()])
    })
    .await;
    application.close().await.unwrap();
    let stats = finish(bed.start(&lookup(&bed, true)).await).await;
    assert_eq!((stats.restored, stats.rebuilt_stores), (0, 0));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_fed_store_whose_topic_has_grown_is_refused() {
    let bed = Bed::kafka();
    let ((input, _), rows) = (bed.in_and_out(1).await, bed.topic("rows", 1).await);
    finish(bed.start(&lookup(&bed, false)).await).await;
    tokio::join!(bed.broker().grow_topic(&input, 2), bed.broker().grow_topic(&rows, 2));
    let error = within(bed.start(&lookup(&bed, false)).await.failed()).await;
    assert_eq!(error.kind(), ErrorKind::Topic);
    assert_mentions(&error, &["filled from 1 partitions", "has 2"]);
}
