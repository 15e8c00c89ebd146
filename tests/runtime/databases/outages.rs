//! A sink's database fails, hangs, refuses a result or is down, or Kafka refuses a commit.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{I64, Pending, Utf8};
use millbeck::{
    Application, ConfigBuilder, ErrorKind, ErrorPolicy, Fault, Guarantee, Optimization, Result,
    Routes, Serde, Topology,
};

use super::ledger::{Ledger, Mishap};
use super::{assert_counted, books, counting_into};
use crate::bed::*;
use crate::topologies::{assert_mentions, counting, counts_store};

on_both_clusters!(
    writes_that_fail_lose_their_answer_or_arrive_late_leave_each_result_once,
    a_refused_result_stops_the_application_at_its_offset_whatever_the_policy,
    a_close_waits_for_neither_an_outage_nor_a_write_that_hangs,
);

async fn writes_that_fail_lose_their_answer_or_arrive_late_leave_each_result_once(bed: Bed) {
    let ((input, _), ledger) = (bed.in_and_out(2).await, Ledger::default());
    let mishaps = [Mishap::LosesItsAnswer, Mishap::ArrivesLate, Mishap::Fails];
    ledger.state().mishaps.extend(mishaps.repeat(2));
    bed.produce_keys(&input, 10, 100).await;
    let sink = books().max_batch_records(64).timeout(Duration::from_millis(300));
    let stats = finish(bed.start(&counting_into(&bed, sink, &ledger)).await).await;
    assert_counted(&ledger, 10, 100);
    let state = ledger.state();
    assert_eq!((state.mishaps.len(), stats.rollbacks), (0, 0));
    assert_eq!(state.writes.iter().map(|write| write.1).max(), Some(64));
}

async fn a_refused_result_stops_the_application_at_its_offset_whatever_the_policy(bed: Bed) {
    let ((input, _), ledger) = (bed.in_and_out(1).await, Ledger::default());
    ledger.state().refused_value = Some(70);
    bed.produce_keys(&input, 1, 100).await;
    let topology = counting_into(&bed, books(), &ledger);
    let application = bed.start_with(&topology, |it| it.error_policy(ErrorPolicy::skip())).await;
    let error = within(application.failed()).await;
    assert_mentions(&error, &["\"books\" cannot write a result", "not allowed", "Nothing is lost"]);
    // Transaction markers take offsets too.
    assert!(error.kind() == ErrorKind::Produce && error.offset() >= Some(69), "{error}");
    assert_counted(&ledger, 1, 69);
    drop(application.close().await);

    ledger.state().refused_value = None;
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 1, 100);
}

async fn readiness(application: &Application) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/health/ready", listener.local_addr().unwrap());
    let mut serving = tokio::task::JoinSet::new();
    serving.spawn(axum::serve(listener, Routes::new(application).health::<()>()).into_future());
    let answer =
        reqwest::Client::builder().no_proxy().build().unwrap().get(url).send().await.unwrap();
    format!("{} {}", answer.status().as_u16(), answer.text().await.unwrap())
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_long_outage_shows_in_health_holds_input_back_and_is_waited_out() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (input, output) = bed.in_and_out(1).await;
    let topology = counting_into(&bed, books().max_backlog(50), &ledger);
    // Shorter than the 5 s after which an outage shows.
    let timeout = Duration::from_secs(4);
    let tuned =
        |config: ConfigBuilder| config.transaction_timeout(timeout).session_timeout(timeout);
    let application = bed.start_with(&topology, tuned).await;
    bed.produce_keys(&input, 1, 10).await;
    within(application.drain()).await.unwrap();
    assert_eq!(readiness(&application).await, "200 Running");

    ledger.state().is_down = true;
    bed.produce_keys(&input, 1, 40).await;
    until(async || bed.records(&output).await.len() == 50).await;
    bed.produce_keys(&input, 1, 100).await;
    until(async || application.is_stalled()).await;
    assert_eq!(readiness(&application).await, "503 Running, and waiting for a database");

    // A second application with the same input tells when these records could have been processed.
    bed.produce_keys(&input, 1, 50).await;
    let witness = bed.sibling();
    let (counting, _) = counting(&input, &witness.topic("out", 1).await, counts_store());
    assert_eq!(finish(witness.start(&counting).await).await.processed, 200);
    assert!(bed.records(&output).await.len() <= 150, "the input was not held back");

    ledger.state().is_down = false;
    within(application.drain()).await.unwrap();
    until(async || !application.is_stalled()).await;
    assert_eq!(finish(application).await.rollbacks, 0);
    assert_counted(&ledger, 1, 200);
}

async fn a_close_waits_for_neither_an_outage_nor_a_write_that_hangs(bed: Bed) {
    let ((input, output), ledger) = (bed.in_and_out(1).await, Ledger::default());
    let topology = counting_into(&bed, books().timeout(2 * PATIENCE), &ledger);
    bed.produce_keys(&input, 3, 10).await;
    ledger.state().is_down = true;
    let application = bed.start(&topology).await;
    until(async || bed.records(&output).await.len() == 30).await;
    application.close().await.unwrap();

    ledger.state().is_down = false;
    ledger.state().mishaps.push_back(Mishap::ArrivesLate);
    let application = bed.start(&topology).await;
    until(async || ledger.state().mishaps.is_empty()).await;
    application.close().await.unwrap();
    assert_counted(&ledger, 0, 0);

    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 3, 10);
}

#[tokio::test]
async fn behind_a_cached_aggregate_the_database_gets_only_what_kafka_has_committed() {
    let (bed, ledger) = (Bed::memory(), Ledger::default());
    let ((input, output), builder) = (bed.in_and_out(2).await, StreamsBuilder::new());
    let Cluster::Memory(cluster) = &bed.cluster else { unreachable!() };
    let counts = builder.stream(&*input, Utf8, Utf8).group_by_key().count("counts").updates();
    counts.to(&*output);
    counts.to_database("books", ledger.clone());
    let application = bed.start(&builder.build(Optimization::NONE).unwrap()).await;
    let faults =
        [Fault::RefuseCommit, Fault::FailDelivery, Fault::LoseCommitReply, Fault::EvictMembers];
    for fault in faults {
        within(application.drain()).await.unwrap();
        let rollbacks = application.stats().rollbacks;
        cluster.inject(fault);
        bed.produce_keys(&input, 6, 5).await;
        until(async || application.stats().rollbacks > rollbacks).await;
        bed.produce_keys(&input, 6, 5).await;
    }
    finish(application).await;
    assert_eq!(ledger.by_key(), bed.counts(&output).await);
    assert_eq!(ledger.by_key()["k0"].last(), Some(&40));
}

#[tokio::test]
async fn an_instance_that_is_evicted_while_it_connects_does_not_take_the_partition_over() {
    let (bed, ledger) = (Bed::memory(), Ledger::default());
    let (input, _) = bed.in_and_out(1).await;
    let Cluster::Memory(cluster) = &bed.cluster else { unreachable!() };
    let cluster = cluster.clone();
    ledger.state().on_position = Some(Box::new(move || cluster.inject(Fault::EvictMembers)));
    bed.produce_keys(&input, 2, 5).await;
    finish(bed.start(&counting_into(&bed, books(), &ledger)).await).await;
    assert_counted(&ledger, 2, 5);
    assert!(ledger.state().writes.iter().all(|&(connection, _)| connection > 1));
}

/// Reads nothing at the first three attempts, and never reads the number 4.
struct Fussy(AtomicU32);

impl Serde for Fussy {
    type Item = i64;

    fn serialize(&self, item: &i64, out: &mut Vec<u8>) -> Result<()> {
        I64.serialize(item, out)
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<i64> {
        anyhow::ensure!(self.0.fetch_add(1, Ordering::Relaxed) >= 3, Pending::new("a schema"));
        let number = I64.deserialize(bytes)?;
        anyhow::ensure!(number != 4, "it is unlucky");
        Ok(number)
    }
}

#[tokio::test]
async fn a_serde_that_is_not_ready_is_waited_for_and_a_result_that_does_not_decode_is_not_skipped()
{
    let (bed, ledger) = (Bed::memory(), Ledger::default());
    let (input, mut builder) = (bed.topic("in", 1).await, Topology::builder());
    let source = builder.source(&*input, Utf8, I64);
    builder.database_sink("books", source, Utf8, Fussy(AtomicU32::new(0)), ledger.clone());
    let topology = builder.build().unwrap();
    let application = bed.start_with(&topology, |it| it.error_policy(ErrorPolicy::skip())).await;
    let number = |number: i64| raw("k0", number.to_be_bytes(), 1);
    bed.produce(&input, (1..=3).map(number)).await;
    within(application.drain()).await.unwrap();
    bed.produce(&input, (4..=5).map(number)).await;
    let error = within(application.failed()).await;
    assert_eq!(error.kind(), ErrorKind::Decode);
    assert_mentions(&error, &["\"books\" does not decode", "unlucky", "offset"]);
    assert_counted(&ledger, 1, 3);
}

#[tokio::test]
async fn a_panic_stops_the_application_and_at_least_once_is_refused() {
    let (bed, ledger) = (Bed::memory(), Ledger::default());
    let ((input, _), topology) = (bed.in_and_out(1).await, counting_into(&bed, books(), &ledger));
    let lax = bed.try_start(&topology, |config| config.guarantee(Guarantee::AtLeastOnce)).await;
    assert_mentions(&lax.unwrap_err(), &["\"books\"", "twice", "exactly_once_v2"]);

    ledger.state().mishaps.push_back(Mishap::Panics);
    bed.produce_keys(&input, 1, 1).await;
    assert_mentions(&within(bed.start(&topology).await.failed()).await, &["panicked: a bug"]);
}
