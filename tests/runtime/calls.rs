//! Async processors in whole applications.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::Utf8;
use millbeck::{Calls, ConfigBuilder, ErrorPolicy, Fault, MemoryCluster, Optimization, Topology};

use crate::bed::*;
use crate::process::example;
use crate::topologies::*;

on_both_clusters!(
    a_call_that_never_returns_holds_up_only_its_task_until_its_timeout,
    a_close_gives_up_on_a_call_and_loses_nothing,
    what_a_cache_releases_at_a_commit_goes_through_calls_in_that_commit,
);

/// Copies `in` and `other` in two sub-topologies. A call for the value "hang" never returns.
fn hanging(bed: &Bed, calls: Calls) -> (Topology, Arc<AtomicU64>) {
    let (builder, started) = (StreamsBuilder::new(), Arc::new(AtomicU64::new(0)));
    let counter = started.clone();
    let call = move |_, value: String| {
        counter.fetch_add(1, Ordering::Relaxed);
        async { if value == "hang" { std::future::pending().await } else { Ok(value) } }
    };
    let results = builder.stream(bed.name("in"), Utf8, Utf8).map_values_async(calls, call);
    results.with_value_serde(Utf8).to(bed.name("out"));
    builder.stream(bed.name("other"), Utf8, Utf8).to(bed.name("copies"));
    (builder.build(Optimization::default()).unwrap(), started)
}

async fn a_call_that_never_returns_holds_up_only_its_task_until_its_timeout(bed: Bed) {
    const RECORDS: usize = 20_000;
    let ((input, output), other, copies, letters) = tokio::join!(
        bed.in_and_out(1),
        bed.topic("other", 1),
        bed.topic("copies", 1),
        bed.topic("dlq", 1)
    );
    // Longer than the transaction and the session, either of which it would otherwise cost.
    let (topology, started) =
        hanging(&bed, Calls::up_to(8).in_partition_order().timeout(Duration::from_secs(8)));
    let values =
        ["hang".to_owned()].into_iter().chain((1..RECORDS).map(|number| number.to_string()));
    bed.produce(&input, values.map(|value| raw(&value, &value, 1))).await;
    let tuned = |config: ConfigBuilder| {
        let config = config.error_policy(ErrorPolicy::dead_letter()).dead_letter_topic(&letters);
        config.transaction_timeout(Duration::from_secs(4)).session_timeout(Duration::from_secs(4))
    };
    let application = bed.start_with(&topology, tuned).await;
    until(async || started.load(Ordering::Relaxed) > 0).await;
    let member = application.metadata().instances[0].name.clone();
    bed.produce(&other, [raw("k", "meanwhile", 1)]).await;
    until(async || bed.values(&copies).await == ["meanwhile"]).await;
    assert!(started.load(Ordering::Relaxed) <= 1024 && bed.records(&output).await.is_empty());

    within(application.drain()).await.unwrap();
    assert_eq!(application.metadata().instances[0].name, member);
    let stats = finish(application).await;
    assert_eq!((stats.rollbacks, stats.dead_letters), (0, 1));
    assert!(
        bed.values(&output).await.into_iter().eq((1..RECORDS).map(|number| number.to_string()))
    );
    let [letter] = &bed.records(&letters).await[..] else { panic!("not one letter") };
    let message = str::from_utf8(letter.headers.get("__streams.errors.message").unwrap()).unwrap();
    assert_eq!(
        (&*utf8(&letter.value), message),
        ("hang", "it did not end within its timeout of 8s")
    );
}

async fn a_close_gives_up_on_a_call_and_loses_nothing(bed: Bed) {
    let ((input, output), ..) =
        tokio::join!(bed.in_and_out(1), bed.topic("other", 1), bed.topic("copies", 1));
    bed.produce(&input, [raw("a", "hang", 1), raw("b", "fine", 1)]).await;
    let (topology, started) = hanging(&bed, Calls::up_to(8).timeout(2 * PATIENCE));
    let application =
        bed.start_with(&topology, |config| config.set("close.timeout.ms", 6000)).await;
    until(async || started.load(Ordering::Relaxed) == 2).await;
    application.close().await.unwrap();
    assert_eq!(bed.records(&output).await, []);

    let (topology, _) = hanging(&bed, Calls::up_to(8).timeout(Duration::from_millis(1)));
    let stats =
        finish(bed.start_with(&topology, |config| config.error_policy(ErrorPolicy::skip())).await)
            .await;
    assert_eq!((stats.skipped, bed.values(&output).await), (1, vec!["fine".to_owned()]));
}

async fn what_a_cache_releases_at_a_commit_goes_through_calls_in_that_commit(bed: Bed) {
    let ((input, output), builder) = (bed.in_and_out(1).await, StreamsBuilder::new());
    let counts = builder.stream(&*input, Utf8, Utf8).group_by_key().count("counts").updates();
    let slow = async |_, count| {
        tokio::time::sleep(Duration::from_millis(300)).await;
        Ok(format!("{count:?}"))
    };
    counts.map_values_async(Calls::up_to(8), slow).with_value_serde(Utf8).to(&*output);
    let topology = builder.build(Optimization::default()).unwrap();
    bed.produce_keys(&input, 1, 50).await;
    let application = bed.start(&topology).await;
    until(async || application.stats().processed == 50).await;
    application.close().await.unwrap();
    assert_mentions(bed.values(&output).await.last().unwrap(), &["50"]);
    assert_eq!(finish(bed.start(&topology).await).await.processed, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_and_dead_letters_commit_with_their_offsets_through_faults() {
    let cluster = MemoryCluster::new();
    let bed = Bed::on(Cluster::Memory(cluster.clone()));
    let ((input, output), letters) = (bed.in_and_out(2).await, bed.topic("dlq", 1).await);
    let topology = counting_around_a_call(&input, &output);
    let tuned = |config: ConfigBuilder| {
        config
            .commit_interval(Duration::from_millis(5))
            .error_policy(ErrorPolicy::dead_letter())
            .dead_letter_topic(&letters)
    };
    let application = bed.start_with(&topology, tuned).await;
    let faults =
        [Fault::EvictMembers, Fault::FailDelivery, Fault::RefuseCommit, Fault::LoseCommitReply];
    for fault in faults {
        let before = application.stats();
        bed.produce(&input, [raw("bad", [0xff], 1)]).await;
        bed.produce_keys(&input, 20, 25).await;
        until(async || application.stats().processed > before.processed).await;
        cluster.inject(fault);
        until(async || application.stats().rollbacks > before.rollbacks).await;
        within(application.drain()).await.unwrap();
    }
    finish(application).await;
    bed.assert_counted(&output, 20, 100).await;
    assert_eq!(bed.records(&letters).await.len(), faults.len());
}

#[test]
fn the_enrich_example_calls_its_service_for_each_record() {
    let output = std::process::Command::new(example("enrich")).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_mentions(&printed, &[r#""profile":{"name":"USER-"#, "2000 visits"]);
}
