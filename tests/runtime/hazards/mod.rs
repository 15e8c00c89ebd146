//! Situations in which stream processors are known to go wrong, by the rule that each puts at risk.

mod changes;
mod commits;
mod growth;
mod hangs;
mod records;
mod results;
mod state;

use millbeck::serdes::{Nullable, Utf8};
use millbeck::{KeyValue, Node, Record, Store, StoreBuilder, Topology};

use crate::topologies::run;

pub type Rows = KeyValue<String, String>;

pub fn rows_store() -> StoreBuilder<Rows> {
    StoreBuilder::key_value("rows", Utf8, Utf8)
}

/// Keeps each key's latest value. A null deletes its key.
pub fn keeping_rows(input: &str, store: StoreBuilder<Rows>) -> (Topology, Store<Rows>) {
    let mut builder = Topology::builder();
    let (store, source) = (builder.store(store), builder.source(input, Utf8, Nullable(Utf8)));
    let mut node = builder.processor("keep", source);
    let rows = node.attach(&store);
    let _: Node<()> =
        node.build(run(rows, |rows, ctx, row: Record<String, Option<String>>| match &row.value {
            Some(value) => ctx.store(*rows).put(&row.key, value),
            None => ctx.store(*rows).delete(&row.key),
        }));
    (builder.build().unwrap(), store)
}
