//! Database sinks in whole applications. All but `postgres` write to a `Ledger` in memory.

#[path = "../../support/ledger.rs"]
mod ledger;
mod outages;
mod positions;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
pub mod server;

use millbeck::Topology;
use millbeck::database::DatabaseSink;
use millbeck::serdes::{I64, Utf8};

use self::ledger::Ledger;
use crate::bed::Bed;
use crate::topologies::{count, counts_store};

/// The name of the internal topic, without the application's prefix.
const SINK_TOPIC: &str = "books-repartition";

fn books() -> DatabaseSink {
    DatabaseSink::named("books")
}

/// Counts the keys of `in`, and writes each count to `out` and to the ledger.
fn counting_into(bed: &Bed, sink: DatabaseSink, ledger: &Ledger) -> Topology {
    let mut builder = Topology::builder();
    let (store, source) =
        (builder.store(counts_store()), builder.source(bed.name("in"), Utf8, Utf8));
    let counts = count(&mut builder, source, &store);
    builder.sink(bed.name("out"), counts.clone(), Utf8, I64);
    builder.database_sink(sink, counts, Utf8, I64, ledger.clone());
    builder.build().unwrap()
}

/// The ledger has each key's counts from 1 to `each`, once and in order.
#[track_caller]
fn assert_counted(ledger: &Ledger, keys: usize, each: i64) {
    let expected = (0..keys).map(|key| (format!("k{key}"), Vec::from_iter(1..=each)));
    assert_eq!(ledger.by_key(), expected.collect());
}
