//! Streams, and the operators that keep no state.

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Result;
use millbeck_core::{DropReason, Record, Serde};
use millbeck_processor::topology::{Node, Repartition, Sink};

use crate::data::{Data, HasSerde, Known, MaybeSerde, Unknown};
use crate::graph::{Handle, Role};
use crate::step::{Ctx, step};
use crate::table::{Table, TablePlan, Update, finish_table};

/// Records, each an event of its own. It can be used any number of times.
///
/// `KS` and `VS` say whether the serdes of its keys and values are [`Known`]. They travel with the
/// stream until an operator changes the type, and a sink or a stateful operator compiles only with both.
///
/// A closure's error or panic goes to the [`ErrorPolicy`](millbeck_processor::ErrorPolicy). A key or
/// value is null if its serde writes it so.
#[must_use = "a stream does nothing until it leads to a sink, a table or `for_each`"]
pub struct Stream<K, V, KS = Known, VS = Known> {
    pub(crate) handle: Handle,
    pub(crate) key: MaybeSerde<K>,
    pub(crate) value: MaybeSerde<V>,
    /// Whether a key may be in another task than the one that owns it.
    pub(crate) rekeyed: bool,
    serdes: PhantomData<(KS, VS)>,
}

millbeck_core::debug_by_name!(Stream<K, V, KS, VS>);

impl<K, V, KS, VS> Clone for Stream<K, V, KS, VS> {
    fn clone(&self) -> Self {
        Self::new(self.handle.clone(), self.key.clone(), self.value.clone(), self.rekeyed)
    }
}

impl<K, V, KS, VS> Stream<K, V, KS, VS> {
    pub(crate) fn new(
        handle: Handle,
        key: MaybeSerde<K>,
        value: MaybeSerde<V>,
        rekeyed: bool,
    ) -> Self {
        Self { handle, key, value, rekeyed, serdes: PhantomData }
    }

    pub(crate) fn at(&self, handle: Handle) -> Self {
        Self { handle, ..self.clone() }
    }
}

impl<K: Data, V: Data, KS, VS> Stream<K, V, KS, VS> {
    /// The same keys in the same tasks, with other values.
    pub(crate) fn with_values<W: Data>(&self, handle: Handle) -> Stream<K, W, KS, Unknown> {
        Stream::new(handle, self.key.clone(), MaybeSerde::NONE, self.rekeyed)
    }

    /// If they are `wanted`, has every repartition upstream let null keys through.
    pub(crate) fn keeping_null_keys(self, wanted: bool) -> Self {
        if wanted {
            self.handle.graph.edit(|graph| graph.keep_null_keys(self.handle.port.op));
        }
        self
    }

    pub(crate) fn then<Out: Send + 'static>(
        &self,
        name: &str,
        role: Role,
        process: impl Fn(&mut Ctx<'_, Record<K, V>, Out>, Record<K, V>) -> Result<()>
        + Send
        + Sync
        + 'static,
    ) -> Handle {
        self.handle.then(name, role, |cx| {
            let input = cx.input(0);
            let output = cx.processor("", input).build(step(process));
            cx.output(output);
        })
    }

    /// Names the operator that gives this stream, for logs, errors and the description.
    pub fn named(self, name: &str) -> Self {
        self.handle.rename(name);
        self
    }

    /// The same stream, with this serde for its keys. Another encoding than they were read in moves
    /// them to other partitions, which takes a [`repartition`](Self::repartition).
    pub fn with_key_serde(&self, serde: impl Serde<Item = K>) -> Stream<K, V, Known, VS> {
        Stream::new(self.handle.clone(), MaybeSerde::of(serde), self.value.clone(), self.rekeyed)
    }

    /// The same stream, with this serde for its values.
    pub fn with_value_serde(&self, serde: impl Serde<Item = V>) -> Stream<K, V, KS, Known> {
        Stream::new(self.handle.clone(), self.key.clone(), MaybeSerde::of(serde), self.rekeyed)
    }

    /// The records that pass `test`.
    pub fn filter(&self, test: impl Fn(&K, &V) -> Result<bool> + Send + Sync + 'static) -> Self {
        self.at(self.then("filter", Role::Passes, move |ctx, record| {
            if test(&record.key, &record.value)? { ctx.forward(record) } else { Ok(()) }
        }))
    }

    /// The records that fail `test`.
    pub fn filter_not(
        &self,
        test: impl Fn(&K, &V) -> Result<bool> + Send + Sync + 'static,
    ) -> Self {
        self.filter(move |key, value| Ok(!test(key, value)?)).named("filter-not")
    }

    /// Shows each record to `look` on its way. After a failure a record can be shown again.
    pub fn peek(&self, look: impl Fn(&K, &V) -> Result<()> + Send + Sync + 'static) -> Self {
        self.filter(move |key, value| look(key, value).map(|()| true)).named("peek")
    }

    /// Ends the stream in `take`. After a failure a record can be given again.
    pub fn for_each(&self, take: impl Fn(K, V) -> Result<()> + Send + Sync + 'static) {
        self.then::<()>("for-each", Role::Stateless, move |_, record| {
            take(record.key, record.value)
        });
    }

    /// Another value for each record. The keys stay, so nothing needs to be repartitioned.
    pub fn map_values<W: Data>(
        &self,
        map: impl Fn(&K, V) -> Result<W> + Send + Sync + 'static,
    ) -> Stream<K, W, KS, Unknown> {
        self.with_values(self.then("map-values", Role::Stateless, move |ctx, record| {
            let Record { key, value, timestamp, headers, .. } = record;
            let value = map(&key, value)?;
            ctx.forward(Record::new(key, value, timestamp).with_headers(headers))
        }))
    }

    /// Any number of values for each record.
    pub fn flat_map_values<W: Data, I: IntoIterator<Item = W>>(
        &self,
        map: impl Fn(&K, V) -> Result<I> + Send + Sync + 'static,
    ) -> Stream<K, W, KS, Unknown> {
        self.with_values(self.then("flat-map-values", Role::Stateless, move |ctx, record| {
            let Record { key, value, timestamp, headers, .. } = record;
            map(&key, value)?.into_iter().try_for_each(|value| {
                ctx.forward(
                    Record::new(key.clone(), value, timestamp).with_headers(headers.clone()),
                )
            })
        }))
    }

    /// Another key for each record. A stateful operator downstream repartitions first.
    pub fn select_key<L: Data>(
        &self,
        select: impl Fn(K, &V) -> Result<L> + Send + Sync + 'static,
    ) -> Stream<L, V, Unknown, VS> {
        let mapped = self.map(move |key, value| Ok((select(key, &value)?, value)));
        Stream::new(mapped.named("select-key").handle, MaybeSerde::NONE, self.value.clone(), true)
    }

    /// Another key and value for each record. A stateful operator downstream repartitions first.
    pub fn map<L: Data, W: Data>(
        &self,
        map: impl Fn(K, V) -> Result<(L, W)> + Send + Sync + 'static,
    ) -> Stream<L, W, Unknown, Unknown> {
        self.flat_map(move |key, value| map(key, value).map(Some)).named("map")
    }

    /// Any number of keys and values for each record. A stateful operator downstream repartitions first.
    pub fn flat_map<L: Data, W: Data, I: IntoIterator<Item = (L, W)>>(
        &self,
        map: impl Fn(K, V) -> Result<I> + Send + Sync + 'static,
    ) -> Stream<L, W, Unknown, Unknown> {
        let handle = self.then("flat-map", Role::Stateless, move |ctx, record| {
            let Record { key, value, timestamp, headers, .. } = record;
            map(key, value)?.into_iter().try_for_each(|(key, value)| {
                ctx.forward(Record::new(key, value, timestamp).with_headers(headers.clone()))
            })
        });
        Stream::new(handle, MaybeSerde::NONE, MaybeSerde::NONE, true)
    }

    /// The records of both streams, with this one's serdes.
    pub fn merge<OK, OV>(&self, other: &Stream<K, V, OK, OV>) -> Self {
        let handle =
            self.handle.graph.add("merge", Role::Merges, &[&self.handle, &other.handle], |cx| {
                let both = cx.input::<Record<K, V>>(0).merge(cx.input(1));
                // A node of its own keeps its children in their place in the order of both parents'.
                let output = cx
                    .processor("", both)
                    .build(step(|ctx, record: Record<K, V>| ctx.forward(record)));
                cx.output(output);
            });
        Self { rekeyed: self.rekeyed || other.rekeyed, ..self.at(handle) }
    }

    /// Starts to split the stream into branches, of which each record takes the first that it fits.
    pub fn split(&self) -> Split<K, V, KS, VS> {
        let tests: Tests<K, V> = Default::default();
        let shared = tests.clone();
        let handle = self.handle.then("split", Role::Passes, move |cx| {
            let (input, tests) = (cx.input(0), shared.take());
            let used = Vec::from_iter((0..tests.len()).map(|outlet| cx.is_used(outlet)));
            let mut node = cx.processor("", input);
            let (branches, outputs): (Vec<_>, Vec<_>) =
                used.into_iter().map(|used| used.then(|| node.branch()).unzip()).unzip();
            let _: Node<()> = node.build(step(move |ctx, record: Record<K, V>| {
                for (test, branch) in tests.iter().zip(&branches) {
                    if test(&record.key, &record.value)? {
                        return branch.map_or(Ok(()), |branch| ctx.forward_to(branch, record));
                    }
                }
                Ok(())
            }));
            for (outlet, output) in outputs.into_iter().enumerate() {
                output.into_iter().for_each(|output| cx.outlet(outlet, output));
            }
        });
        Split { stream: self.at(handle), tests }
    }
}

type Test<K, V> = Arc<dyn Fn(&K, &V) -> Result<bool> + Send + Sync>;
type Tests<K, V> = std::rc::Rc<std::cell::RefCell<Vec<Test<K, V>>>>;

/// A stream that is being [split](Stream::split). A record that fits no branch goes nowhere.
#[must_use]
pub struct Split<K, V, KS = Known, VS = Known> {
    stream: Stream<K, V, KS, VS>,
    tests: Tests<K, V>,
}

millbeck_core::debug_by_name!(Split<K, V, KS, VS>);

impl<K: Data, V: Data, KS, VS> Split<K, V, KS, VS> {
    /// The records that pass `test`, and fit no earlier branch.
    pub fn branch(
        &self,
        test: impl Fn(&K, &V) -> Result<bool> + Send + Sync + 'static,
    ) -> Stream<K, V, KS, VS> {
        let mut tests = self.tests.borrow_mut();
        tests.push(Arc::new(test));
        self.stream.at(self.stream.handle.outlet(tests.len() - 1))
    }

    /// The records that fit no branch.
    pub fn otherwise(self) -> Stream<K, V, KS, VS> {
        self.branch(|_, _| Ok(true))
    }
}

impl<K: Data, V: Data, KS, VS> Stream<K, V, KS, VS> {
    /// Writes the stream to a topic, or to a [`Sink`] that chooses topics or partitions.
    pub fn to(&self, sink: impl Into<Sink<K, V>>)
    where
        KS: HasSerde,
        VS: HasSerde,
    {
        let (sink, key, value) = (sink.into(), self.key.known(), self.value.known());
        self.handle.then("sink", Role::Stateless, |cx| {
            let input = cx.input(0);
            cx.topology.sink(sink, input, key, value);
        });
    }

    /// Sends the stream through an internal topic now. As in Java, null keys are dropped, unless a
    /// left or outer join follows.
    pub fn repartition(&self, repartition: impl Into<Repartition<K, V>>) -> Self
    where
        KS: HasSerde,
        VS: HasSerde,
    {
        self.through(repartition.into(), Role::Exchange)
    }

    /// The stream with each key in the task that owns it.
    pub(crate) fn partitioned(&self, name: &str) -> Self {
        if !self.rekeyed {
            return self.clone();
        }
        self.through(
            name.into(),
            Role::Shuffle { serdes: [self.key.type_id(), self.value.type_id()] },
        )
    }

    fn through(&self, repartition: Repartition<K, V>, role: Role) -> Self {
        let (key, value) = (self.key.known(), self.value.known());
        let handle = self.handle.then("repartition", role, |cx| {
            let mut input = cx.input(0);
            let can_be_null = key.null().is_some();
            if can_be_null && !cx.op().keeps_null_keys {
                let key = key.clone();
                input =
                    cx.processor("-filter", input).build(step(move |ctx, record: Record<K, V>| {
                        if !key.is_null(&record.key) {
                            return ctx.forward(record);
                        }
                        ctx.count_drop(DropReason::NullKey);
                        Ok(())
                    }));
            }
            let output = cx.topology.repartition(repartition, input, key, value);
            cx.output(output);
        });
        Self { rekeyed: false, ..self.at(handle) }
    }

    /// Each key's latest value. A null value deletes its key, and a record with a null key is dropped.
    ///
    /// `name` is that of the repartition, if the keys have changed. The table has a store only if it
    /// is [materialized](Table::materialize), or if an operator needs one, which is then `<name>-store`.
    pub fn to_table(&self, name: &str) -> Table<K, V>
    where
        KS: HasSerde,
        VS: HasSerde,
    {
        let (key, value) = (self.key.known(), self.value.known());
        self.handle.graph.require_names("`to_table`", &[name]);
        let handle = self.partitioned(name).handle.then(name, Role::Stateful, |cx| {
            let (input, serde) = (cx.input(0), key.clone());
            let updates = cx.processor("", input).build(step(move |ctx, record: Record<K, V>| {
                if !key.is_null(&record.key) {
                    let non_null = |new: V| Update::to((!value.is_null(&new)).then_some(new));
                    return ctx.forward(record.map_value(non_null));
                }
                ctx.count_drop(DropReason::NullKey);
                Ok(())
            }));
            finish_table(cx, updates, serde, None);
        });
        Table::new(
            handle,
            TablePlan::origin(format!("{name}-store")),
            self.key.clone(),
            self.value.clone(),
        )
    }
}
