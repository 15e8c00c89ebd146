//! The join of two streams within a window of time. This file has its public methods, and sets up its stores
//! and nodes. The processor is in `pairs`.
//!
//! - *Lowering* is the step of `build` in which an operator adds its nodes and stores to the topology.
//! - A *mistake* is an error in the user's topology, which is recorded for `build` to report.

use std::sync::Arc;

use anyhow::Result;
use millbeck_core::Record;
use millbeck_core::serdes::Bytes;
use millbeck_processor::store::{Store, StoreBuilder, Windows};

use super::pairs::{Joiner, Kind, StreamJoin, Unmatched};
use super::{JoinWindows, Joined};
use crate::data::{AnySerde, Data, HasKeySerde, HasValueSerde, Unknown, duration};
use crate::graph::Role;
use crate::graph::lowering::Lowering;
use crate::materialized::StoreOptions;
use crate::step::step;
use crate::stream::Stream;
use crate::wire::{List, Side, SideSerde};

impl<K: Data, L: Data, KS, VS> Stream<K, L, KS, VS> {
    /// Joins two streams. Each pair of records that have the same key and lie within `windows` of each
    /// other gives a result, with the later of their timestamps. A record with a null key or value is
    /// dropped and counted.
    ///
    /// The streams must have the same number of partitions, unless the keys of one have changed, in which
    /// case that stream is repartitioned to match.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let (orders, payments) = (builder.stream("orders", Utf8, Utf8), builder.stream("payments", Utf8, I64));
    /// let windows = JoinWindows::within(Duration::from_secs(60));
    /// orders
    ///     .join(&payments, windows, "paid", |_, product, cents| Ok(format!("{product}: {cents}")))
    ///     .with_value_serde(Utf8)
    ///     .to("receipts");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// driver.pipe(&Topic::new("orders", Utf8, Utf8), Record::new("o1".into(), "tea".into(), at(10)))?;
    /// driver.pipe(&Topic::new("payments", Utf8, I64), Record::new("o1".into(), 450, at(30)))?;
    /// driver.pipe(&Topic::new("payments", Utf8, I64), Record::new("o1".into(), 999, at(200)))?;
    /// let output = driver.read(&Topic::new("receipts", Utf8, Utf8))?;
    /// assert_eq!(Vec::from_iter(output.iter().map(|record| &*record.value)), ["tea: 450"]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn join<R: Data, J: Data>(
        &self,
        other: &Stream<K, R, impl HasKeySerde, impl HasValueSerde>,
        windows: JoinWindows,
        joined: impl Into<Joined>,
        join: impl Fn(&K, &L, &R) -> Result<J> + Send + Sync + 'static,
    ) -> Stream<K, J, KS, Unknown>
    where
        KS: HasKeySerde,
        VS: HasValueSerde,
    {
        let join = move |key: &K, left: Option<&L>, right: Option<&R>| {
            left.zip(right).map(|(left, right)| join(key, left, right)).transpose()
        };
        self.stream_join(other, Kind::Inner, windows, joined.into(), Arc::new(join))
    }

    /// Like [`join`](Self::join), but a record of this stream that has found no partner by the time its
    /// window closes gives a result too, for which `join` gets `None`. A record of this stream with a null
    /// key gives such a result at once.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let (orders, payments) = (builder.stream("orders", Utf8, Utf8), builder.stream("payments", Utf8, I64));
    /// let windows = JoinWindows::within(Duration::from_secs(60));
    /// let paid = orders.left_join(&payments, windows, "paid", |_, _, cents| Ok(cents.is_some()));
    /// paid.with_value_serde(Bool).to("is-paid");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// // The second order moves stream time past the first order's window.
    /// driver.pipe(&Topic::new("orders", Utf8, Utf8), Record::new("o1".into(), "tea".into(), at(10)))?;
    /// driver.pipe(&Topic::new("orders", Utf8, Utf8), Record::new("o2".into(), "jam".into(), at(100)))?;
    /// driver.pipe(&Topic::new("payments", Utf8, I64), Record::new("o2".into(), 300, at(110)))?;
    /// let output = driver.read(&Topic::new("is-paid", Utf8, Bool))?;
    /// let results = output.iter().map(|record| (&*record.key, record.value));
    /// assert_eq!(Vec::from_iter(results), [("o1", false), ("o2", true)]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn left_join<R: Data, J: Data>(
        &self,
        other: &Stream<K, R, impl HasKeySerde, impl HasValueSerde>,
        windows: JoinWindows,
        joined: impl Into<Joined>,
        join: impl Fn(&K, &L, Option<&R>) -> Result<J> + Send + Sync + 'static,
    ) -> Stream<K, J, KS, Unknown>
    where
        KS: HasKeySerde,
        VS: HasValueSerde,
    {
        let join = move |key: &K, left: Option<&L>, right: Option<&R>| {
            left.map(|left| join(key, left, right)).transpose()
        };
        self.stream_join(other, Kind::Left, windows, joined.into(), Arc::new(join))
    }

    /// Like [`left_join`](Self::left_join), but the unmatched records of both streams give results.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let (bills, payments) = (builder.stream("bills", Utf8, I64), builder.stream("payments", Utf8, I64));
    /// let windows = JoinWindows::within(Duration::from_secs(60));
    /// bills
    ///     .outer_join(&payments, windows, "due", |_, due, paid| Ok(due.unwrap_or(&0) - paid.unwrap_or(&0)))
    ///     .with_value_serde(I64)
    ///     .to("owed");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// driver.pipe(&Topic::new("bills", Utf8, I64), Record::new("b1".into(), 450, at(10)))?;
    /// driver.pipe(&Topic::new("payments", Utf8, I64), Record::new("b2".into(), 300, at(20)))?;
    /// driver.pipe(&Topic::new("bills", Utf8, I64), Record::new("b3".into(), 100, at(200)))?;
    /// let output = driver.read(&Topic::new("owed", Utf8, I64))?;
    /// let results = output.iter().map(|record| (&*record.key, record.value));
    /// assert_eq!(Vec::from_iter(results), [("b1", 450), ("b2", -300)]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn outer_join<R: Data, J: Data>(
        &self,
        other: &Stream<K, R, impl HasKeySerde, impl HasValueSerde>,
        windows: JoinWindows,
        joined: impl Into<Joined>,
        join: impl Fn(&K, Option<&L>, Option<&R>) -> Result<J> + Send + Sync + 'static,
    ) -> Stream<K, J, KS, Unknown>
    where
        KS: HasKeySerde,
        VS: HasValueSerde,
    {
        let join =
            move |key: &K, left: Option<&L>, right: Option<&R>| join(key, left, right).map(Some);
        self.stream_join(other, Kind::Outer, windows, joined.into(), Arc::new(join))
    }

    /// Adds the operator of any kind of join to the graph, after repartitioning each side whose keys have
    /// changed.
    fn stream_join<R: Data, J: Data>(
        &self,
        other: &Stream<K, R, impl HasKeySerde, impl HasValueSerde>,
        kind: Kind,
        windows: JoinWindows,
        Joined { name, stores, grace }: Joined,
        join: Joiner<K, L, R, J>,
    ) -> Stream<K, J, KS, Unknown> {
        self.handle.graph.require_names("a join", &[&name, &stores.name]);
        if grace.is_some() {
            self.handle.graph.mistake(format!(
                "the join {name:?} is of two streams: give its grace to its `JoinWindows`"
            ));
        }
        let left = self.partitioned(&format!("{name}-left")).keeping_null_keys(kind != Kind::Inner);
        let right =
            other.partitioned(&format!("{name}-right")).keeping_null_keys(kind != Kind::Inner);
        let serdes = (self.key.known(), self.value.known(), other.value.known());
        let windows =
            JoinWindows { repeats_java_faults: self.handle.graph.repeats_java_faults(), ..windows };
        let role = if kind == Kind::Inner {
            Role::InnerJoin { single_store: false }
        } else {
            Role::Stateful
        };
        left.with_values(self.handle.graph.add(
            &name,
            role,
            &[&left.handle, &right.handle],
            move |cx| {
                lower(cx, kind, windows, &stores, serdes, join);
            },
        ))
    }
}

/// Adds the join to the topology: a node for each input that tags its values with their side, a window store
/// for each side, and the one processor that gets both sides. A left or outer join also gets a store for its
/// unmatched records.
fn lower<K: Data, L: Data, R: Data, J: Data>(
    cx: &mut Lowering<'_>,
    kind: Kind,
    windows: JoinWindows,
    options: &StoreOptions,
    serdes: (AnySerde<K>, AnySerde<L>, AnySerde<R>),
    join: Joiner<K, L, R, J>,
) {
    let (lefts, rights) = (cx.input(0), cx.input(1));
    let lefts = cx
        .processor("-left", lefts)
        .build(step(|ctx, it: Record<K, L>| ctx.forward(it.map_value(Side::Left))));
    let rights = cx
        .processor("-right", rights)
        .build(step(|ctx, it: Record<K, R>| ctx.forward(it.map_value(Side::Right))));

    let size = windows.before + windows.after;
    let (size, retention) = (duration(size), duration((size + windows.grace).max(1)));
    // If the window reaches only one way, a partner can be exactly as old as the whole retention.
    let keeps_boundary = windows.before.min(windows.after) == 0 && !windows.repeats_java_faults;
    // The stores have Java's names, so that either library can take over the other's changelogs. "this" is
    // the left side and "other" the right. "-outer" marks a side that may be missing from a result.
    let name = |outer: bool, side: &str| {
        format!("{}{}-{side}-join-store", options.name, if outer { "-outer" } else { "" })
    };
    let store = StoreBuilder::window(
        &name(kind == Kind::Outer, "this"),
        serdes.0.clone(),
        serdes.1.clone(),
        size,
        retention,
    );
    // `with_record_keys` declares that the store is keyed like its input, so equal keys must reach one task.
    // `with_duplicates` keeps every record of a key and timestamp, and not only the last.
    let left_store =
        cx.topology
            .store(options.apply(
                store.with_record_keys().with_duplicates().keeping_boundary(keeps_boundary),
            ));
    // The downcast succeeds for a self-join, whose sides have the same value type.
    let shared = (&left_store as &dyn std::any::Any).downcast_ref::<Store<Windows<K, R>>>();
    let shared = shared.filter(|_| *cx.role() == Role::InnerJoin { single_store: true }).cloned();
    let single_store = shared.is_some();
    let right_store = shared.unwrap_or_else(|| {
        let store = StoreBuilder::window(
            &name(kind != Kind::Inner, "other"),
            serdes.0.clone(),
            serdes.2.clone(),
            size,
            retention,
        );
        cx.topology.store(
            options
                .apply(store.with_record_keys().with_duplicates().keeping_boundary(keeps_boundary)),
        )
    });
    let unmatched_name = format!(
        "{}-{}-shared-join-store",
        options.name,
        if kind == Kind::Left { "left" } else { "outer" }
    );
    let unmatched = (kind != Kind::Inner).then(|| {
        let store = StoreBuilder::key_value(
            &unmatched_name,
            Bytes,
            List::new(SideSerde(serdes.1.clone(), serdes.2.clone())),
        );
        // Each key begins with a timestamp and a byte for the side.
        cx.topology.store(options.apply(store.with_record_keys_from(size_of::<i64>() + 1)))
    });

    let mut node = cx.windowing_processor(lefts.merge(rights));
    let unmatched = unmatched.map(|store| Unmatched::new(node.attach(&store), unmatched_name));
    let (name, stores) =
        (left_store.name().into(), (node.attach(&left_store), node.attach(&right_store)));
    let fan_out = Default::default();
    let processor =
        StreamJoin { name, kind, windows, serdes, join, stores, single_store, unmatched, fan_out };
    let output = node.build(move || processor.clone());
    cx.output(output);
}
