//! Database sinks on the test driver.

use std::time::Duration;

use millbeck::database::DatabaseSink;
use millbeck::dsl::StreamsBuilder;
use millbeck::serdes::{I64, Utf8};
use millbeck::{ErrorKind, Optimization, TestDriver, Topic, Topology};

use crate::ledger::{Ledger, Mishap};
use crate::topologies::*;

fn counting_into(sink: impl Into<DatabaseSink>, ledger: &Ledger) -> Topology {
    let builder = StreamsBuilder::new();
    let counts = builder.stream("in", Utf8, Utf8).group_by_key().count("counts");
    counts.updates().to_database(sink, ledger.clone());
    builder.build(Optimization::ALL).unwrap()
}

fn pipe(driver: &mut TestDriver, keys: &str) {
    keys.split(' ').for_each(|key| driver.pipe(&topic("in"), text(key, "", 0)).unwrap());
}

#[tokio::test]
async fn results_are_written_in_order_and_in_batches_and_can_be_read_with_no_database() {
    let ledger = Ledger::default();
    let topology = counting_into(DatabaseSink::named("books").max_batch_records(2), &ledger);
    assert_mentions(&topology.describe(), &["Sink: books-database (database)"]);
    let mut driver = TestDriver::builder(&topology).partitions(3).build().unwrap();
    pipe(&mut driver, "a b a a c a a");
    let results = driver.read(&Topic::new("test-books-repartition", Utf8, I64)).unwrap();
    assert_eq!((values(results), ledger.state().writes.len()), (vec![1, 1, 2, 3, 1, 4, 5], 0));

    driver.write_to_databases().await.unwrap();
    pipe(&mut driver, "b");
    driver.write_to_databases().await.unwrap();
    let counts = Vec::from_iter(ledger.by_key().into_values());
    assert_eq!(counts, [vec![1, 2, 3, 4, 5], vec![1, 2], vec![1]]);
    assert_eq!(ledger.state().writes.iter().map(|write| write.1).max(), Some(2));
}

#[tokio::test]
async fn after_a_failure_the_driver_goes_on_from_the_position_of_the_database() {
    let ledger = Ledger::default();
    let topology = counting_into(DatabaseSink::named("books").max_batch_records(2), &ledger);
    let mut driver = TestDriver::new(&topology).unwrap();
    pipe(&mut driver, "a a a a a");
    ledger.state().mishaps.extend([Mishap::LosesItsAnswer, Mishap::Fails, Mishap::Panics]);
    for cause in ["connection broke", "connection broke", "panicked: a bug in the sink"] {
        assert_mentions(&driver.write_to_databases().await.unwrap_err(), &["\"books\"", cause]);
    }
    driver.write_to_databases().await.unwrap();
    assert_eq!(ledger.by_key()["a"], [1, 2, 3, 4, 5]);

    // Another driver's offsets begin at 0 again.
    let mut driver = TestDriver::new(&topology).unwrap();
    pipe(&mut driver, "b");
    driver.write_to_databases().await.unwrap();
    assert_eq!(ledger.by_key()["b"], [1]);
}

#[tokio::test]
async fn the_driver_finds_a_database_that_does_not_compare_positions() {
    let ledger = Ledger::default();
    ledger.state().ignores_expected = true;
    let mut driver = TestDriver::new(&counting_into("books", &ledger)).unwrap();
    pipe(&mut driver, "a");
    assert_mentions(&driver.write_to_databases().await.unwrap_err(), &["could be written twice"]);
}

#[test]
fn wrong_settings_are_mistakes_of_the_topology() {
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, I64);
    let idle =
        DatabaseSink::named("idle").max_batch_records(0).timeout(Duration::ZERO).partitions(0);
    for sink in [idle, "twice".into(), "twice".into(), "".into(), "a b".into()] {
        builder.database_sink(sink, source.clone(), Utf8, I64, Ledger::default());
    }
    let error = builder.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Topology);
    assert_mentions(
        &error,
        &["max_batch_records", "timeout", "one partition", "named \"twice-", "\"a b-", "\"\""],
    );
}
