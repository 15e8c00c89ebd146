//! A sink's database has gone back, has lost its positions, or has those of a topic that is gone.

use std::time::Duration;

use millbeck::savepoint::{Restore, Savepoint};
use millbeck::{ConfigBuilder, Error, Topology};

use super::ledger::{Ledger, Tables};
use super::{SINK_TOPIC, assert_counted, books, counting_into};
use crate::bed::*;
use crate::savepoints::{restore, save};
use crate::topologies::assert_mentions;

fn purging(config: ConfigBuilder) -> ConfigBuilder {
    config.set("repartition.purge.interval.ms", 100)
}

/// The error with which a start fails. The database must be left as it was.
async fn refusal(bed: &Bed, topology: &Topology, ledger: &Ledger) -> Error {
    let before = ledger.state().tables.clone();
    let application = bed.start(topology).await;
    let error = within(application.failed()).await;
    drop(application.close().await);
    assert_eq!(ledger.state().tables, before);
    error
}

fn advised_position(error: &impl ToString) -> String {
    error.to_string().split([' ', '.']).find(|word| word.starts_with("v1:")).unwrap().into()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_database_that_goes_back_is_given_its_results_again_though_no_input_comes() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (input, _) = bed.in_and_out(2).await;
    let application = bed.start_with(&counting_into(&bed, books(), &ledger), purging).await;
    bed.produce_keys(&input, 6, 10).await;
    within(application.drain()).await.unwrap();
    let backup = ledger.state().tables.clone();
    bed.produce_keys(&input, 6, 10).await;
    within(application.drain()).await.unwrap();

    ledger.state().tables = backup;
    until(async || ledger.state().tables.rows.len() >= 120).await;
    finish(application).await;
    assert_counted(&ledger, 6, 20);
    let extents = bed.broker().watermarks(&bed.name(SINK_TOPIC)).await;
    assert!(extents.iter().all(|&(start, _)| start == 0), "{extents:?}");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_database_that_is_behind_the_purge_is_refused_until_the_loss_is_accepted() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let ((input, _), topic) = (bed.in_and_out(1).await, bed.name(SINK_TOPIC));
    let topology = counting_into(&bed, books().keep_for(Duration::ZERO), &ledger);
    let application = bed.start_with(&topology, purging).await;
    bed.produce_keys(&input, 1, 2).await;
    within(application.drain()).await.unwrap();
    let backup = ledger.state().tables.clone();
    bed.produce_keys(&input, 1, 2).await;
    within(application.drain()).await.unwrap();
    until(async || bed.broker().watermarks(&topic).await.iter().all(|it| it.0 == it.1)).await;
    application.close().await.unwrap();

    ledger.state().tables = backup;
    let error = refusal(&bed, &topology, &ledger).await;
    assert_mentions(&error, &["has gone back", "purged", &format!("accept.loss.in={topic}")]);
    bed.produce_keys(&input, 1, 1).await;
    let accepting = bed.start_with(&topology, |it| it.set("accept.loss.in", &topic)).await;
    assert_eq!(finish(accepting).await.offset_resets, 1);
    assert_eq!(ledger.by_key()["k0"], [1, 2, 5]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_position_that_is_lost_damaged_or_ahead_is_refused_and_the_advice_mends_it() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let ((input, _), topology) = (bed.in_and_out(1).await, counting_into(&bed, books(), &ledger));
    bed.produce_keys(&input, 1, 5).await;
    finish(bed.start(&topology).await).await;

    let stored = ledger.state().tables.positions.remove(&0).unwrap();
    let lost = refusal(&bed, &topology, &ledger).await.to_string();
    assert_mentions(&lost, &["has no position", "store the position v1:"]);

    let mut ahead = Vec::from_iter(stored.split(':'));
    ahead[2] = "5000";
    for (position, complaint) in
        [("5".into(), "cannot read its position"), (ahead.join(":"), "cut short")]
    {
        ledger.state().tables.positions.insert(0, position);
        assert_mentions(&refusal(&bed, &topology, &ledger).await, &[complaint]);
    }

    ledger.state().tables.positions.insert(0, advised_position(&lost));
    bed.produce_keys(&input, 1, 5).await;
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 1, 10);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn after_a_reset_nothing_is_written_again_until_the_positions_are_deleted() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let ((input, _), topology) = (bed.in_and_out(1).await, counting_into(&bed, books(), &ledger));
    bed.produce_keys(&input, 2, 5).await;
    finish(bed.start(&topology).await).await;
    let (id, address) = (&bed.id, &bed.broker().address);
    crate::cli::tool(format!("reset {id} --execute --bootstrap-server {address}")).await.unwrap();
    until(async || !bed.has_topic("millbeck-control").await).await;

    let error = refusal(&bed, &topology, &ledger).await;
    assert_mentions(&error, &["an earlier topic", "delete the sink's positions"]);
    ledger.state().tables = Tables::default();
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 2, 5);
}

/// An application with four partitions whose database has each key's first 5 counts. The next 5 wait in Kafka.
async fn with_results_under_way(bed: &Bed, ledger: &Ledger) -> (String, Topology, Savepoint) {
    let ((input, output), topology) =
        (bed.in_and_out(4).await, counting_into(bed, books(), ledger));
    let application = bed.start(&topology).await;
    bed.produce_keys(&input, 20, 5).await;
    within(application.drain()).await.unwrap();
    ledger.state().is_down = true;
    bed.produce_keys(&input, 20, 5).await;
    until(async || bed.records(&output).await.len() == 200).await;
    application.close().await.unwrap();
    ledger.state().is_down = false;
    (input, topology, save(bed).await)
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_sink_goes_on_through_a_savepoint_that_gives_it_more_partitions() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (input, topology, savepoint) = with_results_under_way(&bed, &ledger).await;
    bed.broker().grow_topic(&input, 6).await;
    restore(&bed, &savepoint, Restore::new().partitions(6).keyed_by_record("counts"))
        .await
        .unwrap();
    bed.produce_keys(&input, 20, 5).await;
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 20, 15);
    assert_eq!(ledger.state().tables.positions.len(), 6);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_database_that_is_ahead_of_a_savepoint_gets_nothing_until_it_has_gone_back_too() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (input, topology, savepoint) = with_results_under_way(&bed, &ledger).await;
    let backup = ledger.state().tables.clone();
    finish(bed.start(&topology).await).await;
    bed.broker().grow_topic(&input, 6).await;
    restore(&bed, &savepoint, Restore::new().partitions(6).keyed_by_record("counts"))
        .await
        .unwrap();

    // The two new partitions have no position, and must not write either.
    assert_mentions(&refusal(&bed, &topology, &ledger).await, &["an earlier topic"]);
    ledger.state().tables = backup;
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 20, 10);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn after_a_restore_an_empty_database_is_refused_at_every_start_and_after_further_restores() {
    let (bed, ledger, wrong) = (Bed::kafka(), Ledger::default(), Ledger::default());
    let ((input, _), topology) = (bed.in_and_out(2).await, counting_into(&bed, books(), &ledger));
    let refuses_the_wrong_database = async || {
        let error = refusal(&bed, &counting_into(&bed, books(), &wrong), &wrong).await;
        assert_mentions(&error, &["has no position", "the right database", "accept.loss.in="]);
    };
    let restore_anew = async || restore(&bed, &save(&bed).await, Restore::new()).await.unwrap();
    bed.produce_keys(&input, 6, 5).await;
    finish(bed.start(&topology).await).await;

    // The second savepoint is from before the sink has reached its database again.
    restore_anew().await;
    restore_anew().await;
    refuses_the_wrong_database().await;

    // From here on the sink's topic is empty, and only the database has the earlier results.
    let before = ledger.state().writes.len();
    let application = bed.start(&topology).await;
    until(async || ledger.state().writes.len() >= before + 2).await;
    finish(application).await;
    refuses_the_wrong_database().await;
    restore_anew().await;
    refuses_the_wrong_database().await;

    bed.produce_keys(&input, 6, 5).await;
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 6, 10);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_empty_database_is_taken_by_a_clone_or_with_consent() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (_, topology, savepoint) = with_results_under_way(&bed, &ledger).await;
    let later_counts = (0..20).map(|key| (format!("k{key}"), Vec::from_iter(6..=10))).collect();

    let (clone, own) = (bed.sibling(), Ledger::default());
    restore(&clone, &savepoint, Restore::new()).await.unwrap();
    finish(clone.start(&counting_into(&bed, books(), &own)).await).await;
    assert_eq!(own.by_key(), later_counts);

    restore(&bed, &savepoint, Restore::new()).await.unwrap();
    ledger.state().tables = Tables::default();
    finish(bed.start_with(&topology, |it| it.set("accept.loss.in", bed.name(SINK_TOPIC))).await)
        .await;
    assert_eq!(ledger.by_key(), later_counts);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn going_back_without_a_backup_takes_the_position_that_the_error_gives() {
    let (bed, ledger) = (Bed::kafka(), Ledger::default());
    let (_, topology, savepoint) = with_results_under_way(&bed, &ledger).await;
    finish(bed.start(&topology).await).await;
    restore(&bed, &savepoint, Restore::new()).await.unwrap();

    let error = refusal(&bed, &topology, &ledger).await;
    assert_mentions(&error, &["will be produced again", "for partition 0"]);
    ledger.state().tables.rows.retain(|&(_, count)| count <= 5);
    ledger.state().tables.positions.insert(0, advised_position(&error));
    finish(bed.start(&topology).await).await;
    assert_counted(&ledger, 20, 10);
}
