//! What a savepoint holds of a running application, and what going back to it gives.

use std::sync::Once;
use std::time::Duration;

use millbeck::savepoint::Restore;
use millbeck::serdes::{I64, Utf8};
use millbeck::{Guarantee, State, StoreBuilder, Topology};
use rdkafka::producer::Producer;
use serde_json::{Value, json};

use super::ledger::{Ledger, finish_two};
use super::rescaling::counting_windows;
use super::*;
use crate::cli::tool;
use crate::kafka::send;
use crate::topologies::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_clone_of_two_busy_instances_ends_with_the_same_results() {
    let bed = Bed::kafka();
    let (clone, ledger) = (bed.sibling(), Ledger::new(&bed).await);
    let instances = ledger.start_two(&bed, None).await;
    let with_records_under_way = eventually(async || {
        let savepoint = save(&bed).await;
        let contents = savepoint.inspect(QUIETLY).await.unwrap();
        let is_under_way = contents.topics.iter().any(|it| it.store.is_none() && it.records > 0);
        let is_begun = contents.inputs.len() == 8 && contents.inputs.iter().all(|it| it.offset > 0);
        (is_under_way && is_begun).then_some(savepoint)
    });
    let clones = ledger.under_load(&bed, async {
        restore(&clone, &with_records_under_way.await, Restore::new()).await.unwrap();
        ledger.start_two(&clone, None).await
    });
    let clones = clones.await;
    ledger.end(&bed).await;
    tokio::join!(finish_two(instances), finish_two(clones));
    tokio::join!(ledger.assert_exact(&bed), ledger.assert_exact(&clone));
}

/// Counts in a store with a changelog, and in one without.
fn two_counts(bed: &Bed) -> Topology {
    let mut builder = Topology::builder();
    let source = builder.source(&*bed.name("in"), Utf8, Utf8);
    let unlogged = StoreBuilder::key_value("unlogged", Utf8, I64).without_changelog();
    for (store, output) in [(counts_store(), "out"), (unlogged, "unlogged")] {
        let store = builder.store(store);
        let counted = count(&mut builder, source.clone(), &store);
        builder.sink(&*bed.name(output), counted, Utf8, I64);
    }
    builder.build().unwrap()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn going_back_and_reprocessing_gives_20_whatever_the_state_directory_holds() {
    let bed = Bed::kafka();
    let ((input, output), unlogged) = tokio::join!(bed.in_and_out(2), bed.topic("unlogged", 2));
    let (topology, place) = (two_counts(&bed), format!("file://{}", folder(&bed)));
    bed.produce_keys(&input, 4, 10).await;
    let application = bed.start(&topology).await;
    within(application.drain()).await.unwrap();
    let url = command(&bed, "create", &format!("--to {place}")).await.unwrap().trim().to_owned();
    bed.produce_keys(&input, 4, 10).await;
    let (from, execute) = (format!("--from {url}"), format!("--from {url} --execute"));
    assert_mentions(&command(&bed, "restore", &execute).await.unwrap_err(), &["is still running"]);
    finish(application).await;

    let listed = tool(format!("savepoint list {place}")).await.unwrap();
    assert_mentions(&listed, &[&url, &bed.id]);
    let shown = tool(format!("savepoint inspect {url}")).await.unwrap();
    assert_mentions(
        &shown,
        &["intact", &input, &bed.name("counts-changelog"), "unlogged", "starts empty"],
    );
    let before = bed.broker().committed(&bed.id, &input).await;
    let plan = command(&bed, "restore", &from).await.unwrap();
    assert_mentions(&plan, &["Nothing has changed", &input, &bed.name("counts-changelog")]);
    assert_eq!(bed.broker().committed(&bed.id, &input).await, before);

    let settings = bed.broker().topic_settings(&bed.name("counts-changelog")).await;
    let done = command(&bed, "restore", &format!("{execute} --json")).await.unwrap();
    let done: Value = serde_json::from_str(&done).unwrap();
    let sum = |field| {
        done["offsets"].as_array().unwrap().iter().map(|it| it[field].as_i64().unwrap()).sum()
    };
    assert_eq!((sum("from"), sum("to"), &done["executed"]), (80_i64, 40_i64, &json!(true)));
    assert_eq!(rows(&bed, "counts").await, even_rows(4, 10));
    assert_eq!(bed.broker().topic_settings(&bed.name("counts-changelog")).await, settings);

    finish(bed.start(&topology).await).await;
    let twice = Vec::from_iter((1..=20).chain(11..=20));
    assert_eq!(Vec::from_iter(bed.counts(&output).await.into_values()), vec![twice; 4]);
    assert_eq!(bed.counts(&unlogged).await["k0"], Vec::from_iter((1..=20).chain(1..=10)));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_cut_waits_for_an_open_transaction_and_has_nothing_that_was_aborted() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    bed.produce_keys(&input, 2, 3).await;
    let application = bed.start(&counting(&input, &output, counts_store()).0).await;
    within(application.drain()).await.unwrap();
    let zombie = bed.broker().transactional(&bed.name("zombie"));
    send(&zombie, &bed.name("counts-changelog"), &raw("k0", 99_i64.to_be_bytes(), 1000));
    zombie.flush(PATIENCE).unwrap();

    let mut saving = Box::pin(save(&bed));
    assert!(tokio::time::timeout(Duration::from_secs(1), &mut saving).await.is_err());
    zombie.abort_transaction(PATIENCE).unwrap();
    let (savepoint, clone) = (saving.await, bed.sibling());
    assert_eq!(application.state(), State::Running);
    finish(application).await;
    restore(&clone, &savepoint, Restore::new()).await.unwrap();
    assert_eq!(rows(&clone, "counts").await, even_rows(2, 3));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn losses_are_noticed_in_a_savepoint_and_after_a_restore() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(1).await;
    let (topology, changelog) =
        (counting(&input, &output, counts_store()).0, bed.name("counts-changelog"));
    assert_mentions(&try_save(&bed).await.unwrap_err(), &["has nothing of an application"]);
    bed.produce_keys(&input, 2, 3).await;
    let application = bed.start_with(&topology, |it| it.guarantee(Guarantee::AtLeastOnce)).await;
    within(application.drain()).await.unwrap();
    assert_mentions(&try_save(&bed).await.unwrap_err(), &["at least once", "Close every instance"]);
    finish(application).await;
    let savepoint = save(&bed).await;

    restore(&bed, &savepoint, Restore::new()).await.unwrap();
    bed.broker().delete_topic(&changelog).await;
    bed.broker().create_topic(&changelog, 1, &[("cleanup.policy", "compact")]).await;
    assert_mentions(&try_save(&bed).await.unwrap_err(), &["deleted and created again", &changelog]);
    let refusal = bed.try_start(&topology, |config| config).await.err().unwrap();
    assert_mentions(&refusal, &["have been deleted", &changelog, "millbeck savepoint restore"]);

    // The advice holds.
    bed.produce_keys(&input, 2, 1).await;
    restore(&bed, &savepoint, Restore::new()).await.unwrap();
    finish(bed.start(&topology).await).await;
    assert_eq!(rows(&bed, "counts").await, even_rows(2, 4));

    bed.broker().delete_records(&input, 7).await;
    let refusal = restore(&bed, &savepoint, Restore::new()).await.unwrap_err();
    assert_mentions(&refusal, &["have been deleted", &input, "offset 6", "accept.loss.in"]);
    bed.broker().delete_topic(&input).await;
    bed.topic("in", 1).await;
    bed.produce_keys(&input, 2, 4).await;
    assert_mentions(
        &restore(&bed, &savepoint, Restore::new()).await.unwrap_err(),
        &["is not the topic", &input],
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_application_that_reads_its_own_output_is_refused() {
    let bed = Bed::kafka();
    let ((input, output), through) = tokio::join!(bed.in_and_out(1), bed.topic("through", 1));
    let mut builder = Topology::builder();
    for (from, to) in [(&input, &through), (&through, &output)] {
        let source = builder.source(&**from, Utf8, Utf8);
        builder.sink(&**to, source, Utf8, Utf8);
    }
    finish(bed.start(&builder.build().unwrap()).await).await;
    assert_mentions(
        &try_save(&bed).await.unwrap_err(),
        &["reads a topic that it writes", &through],
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_restore_does_not_blind_the_check_for_lost_topics_where_a_task_writes_none() {
    let bed = Bed::kafka();
    let ((input, output), other) = tokio::join!(bed.in_and_out(1), bed.topic("other", 1));
    let mut builder = Topology::builder();
    let (counted, passed) =
        (builder.source(&*input, Utf8, Utf8), builder.source(&*other, Utf8, Utf8));
    let store = builder.store(counts_store());
    count(&mut builder, counted, &store);
    builder.sink(&*output, passed, Utf8, Utf8);
    let topology = builder.build().unwrap();
    bed.produce_keys(&input, 2, 1).await;
    finish(bed.start(&topology).await).await;
    restore(&bed, &save(&bed).await, Restore::new()).await.unwrap();
    bed.broker().delete_topic(&bed.name("counts-changelog")).await;
    until(async || !bed.has_topic("counts-changelog").await).await;
    assert_mentions(
        &bed.try_start(&topology, |config| config).await.err().unwrap(),
        &["have been deleted"],
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn expired_windows_can_be_deleted_from_a_changelog_while_it_is_copied() {
    let bed = Bed::kafka();
    let (input, changelog) = (bed.topic("in", 1).await, bed.name("counts-changelog"));
    bed.produce_keys(&input, 10_000, 1).await;
    finish(bed.start(&counting_windows(&input, false)).await).await;

    // With the least memory budget, the copy has fetched only a small part by then.
    let (config, once) = (bed.config().memory_budget(1 << 20).build().unwrap(), Once::new());
    let purge = || futures::executor::block_on(bed.broker().delete_records(&changelog, 9000));
    let progress = |_, _| once.call_once(purge);
    let savepoint = within(Savepoint::create(&config, &folder(&bed), &progress)).await.unwrap();
    let clone = bed.sibling();
    restore(&clone, &savepoint, Restore::new()).await.unwrap();
    let (kept, copied) = (rows(&bed, "counts").await, rows(&clone, "counts").await);
    assert!((1000..2000).contains(&kept.len()), "{}", kept.len());
    assert!(kept.iter().all(|(window, count)| copied.get(window) == Some(count)));
}
