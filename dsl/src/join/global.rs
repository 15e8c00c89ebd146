use anyhow::Result;
use millbeck_core::{DropReason, Record};
use millbeck_processor::store::{KeyValue, ReadOnly, Store, StoreBuilder};

use crate::data::{AnySerde, Data, HasSerde, MaybeSerde, Unknown};
use crate::graph::{Role, Shared};
use crate::materialized::StoreOptions;
use crate::step::step;
use crate::stream::Stream;

/// A table of which every instance has all rows, from
/// [`StreamsBuilder::global_table`](crate::StreamsBuilder::global_table).
#[derive(Clone)]
#[must_use]
pub struct GlobalTable<K, V> {
    store: Store<ReadOnly<KeyValue<K, V>>>,
    keys: AnySerde<K>,
}

millbeck_core::debug_by_name!(GlobalTable<K, V>);

impl<K: Data, V: Data> GlobalTable<K, V> {
    pub(crate) fn new(
        graph: &Shared,
        topic: &str,
        key: MaybeSerde<K>,
        value: MaybeSerde<V>,
        options: StoreOptions,
    ) -> Self {
        if options.retention.or(options.history).is_some() {
            graph.mistake(format!(
                "the global table {:?} can have no retention or history",
                options.name
            ));
        }
        let store =
            options.apply(StoreBuilder::key_value(&options.name, key.known(), value.known()));
        Self {
            store: graph.edit(|graph| graph.topology.global_store(topic, store)),
            keys: key.known(),
        }
    }

    /// Its store, to attach to a processor.
    pub fn store(&self) -> &Store<ReadOnly<KeyValue<K, V>>> {
        &self.store
    }
}

impl<K: Data, V: Data, KS, VS> Stream<K, V, KS, VS> {
    /// Joins each record to the row with the key that `select` gives, if there is one. Nothing is
    /// repartitioned. A record with a null value, or for which the key is null, is dropped and counted.
    pub fn join_global<G: Data, W: Data, R: Data>(
        &self,
        table: &GlobalTable<G, W>,
        select: impl Fn(&K, &V) -> Result<G> + Send + Sync + 'static,
        join: impl Fn(&K, V, W) -> Result<R> + Send + Sync + 'static,
    ) -> Stream<K, R, KS, Unknown>
    where
        VS: HasSerde,
    {
        self.global_join(table, false, select, move |key, value, row| {
            row.map(|row| join(key, value, row)).transpose()
        })
    }

    /// As [`join_global`](Self::join_global), with a result for each record whose value is not null.
    pub fn left_join_global<G: Data, W: Data, R: Data>(
        &self,
        table: &GlobalTable<G, W>,
        select: impl Fn(&K, &V) -> Result<G> + Send + Sync + 'static,
        join: impl Fn(&K, V, Option<W>) -> Result<R> + Send + Sync + 'static,
    ) -> Stream<K, R, KS, Unknown>
    where
        VS: HasSerde,
    {
        self.global_join(table, true, select, move |key, value, row| {
            join(key, value, row).map(Some)
        })
    }

    fn global_join<G: Data, W: Data, R: Data>(
        &self,
        table: &GlobalTable<G, W>,
        keeps_left: bool,
        select: impl Fn(&K, &V) -> Result<G> + Send + Sync + 'static,
        join: impl Fn(&K, V, Option<W>) -> Result<Option<R>> + Send + Sync + 'static,
    ) -> Stream<K, R, KS, Unknown> {
        let (GlobalTable { store, keys }, values) = (table.clone(), self.value.known());
        let input = self.clone().keeping_null_keys(keeps_left);
        self.with_values(input.handle.then("join-global", Role::Stateless, move |cx| {
            let input = cx.input(0);
            let mut node = cx.processor("", input);
            let rows = node.attach(&store);
            let output = node.build(step(move |ctx, record: Record<K, V>| {
                let Record { key, value, timestamp, headers, .. } = record;
                if values.is_null(&value) {
                    ctx.count_drop(DropReason::NullValue);
                    return Ok(());
                }
                let wanted = Some(select(&key, &value)?).filter(|wanted| !keys.is_null(wanted));
                if wanted.is_none() && !keeps_left {
                    ctx.count_drop(DropReason::NullKey);
                    return Ok(());
                }
                let row = wanted.map(|wanted| ctx.store(rows).get(&wanted)).transpose()?.flatten();
                let Some(joined) = join(&key, value, row)? else { return Ok(()) };
                ctx.forward(Record::new(key, joined, timestamp).with_headers(headers))
            }));
            cx.output(output);
        }))
    }
}
