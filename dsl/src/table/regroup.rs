//! The processor that aggregates a grouped table, and expires the groups that are windows.
//!
//! The store is a plain key-value store, as in Kafka Streams, so it has no retention of its own. Instead the
//! processor passes over it now and then, and deletes the rows whose windows can no longer change.
//!
//! - A `Slice` is a budget of rows and bytes for one portion of a long job. The job defers the rest with
//!   `ctx.defer`, so that the task can commit in between.
//! - *Lowering* is the step of `build` in which an operator adds its nodes and stores to the topology.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millbeck_core::serdes::WindowOf;
use millbeck_core::{DropReason, Record, Timestamp};
use millbeck_processor::store::{AnyStore, Cursor, KeyValue, Stores, Timestamped};
use millbeck_processor::task::OperatorClock;
use millbeck_processor::{Context, Processor};

use super::rows::{Rows, Writer};
use crate::data::{AnySerde, Data};
use crate::graph::lowering::Lowering;
use crate::row::Update;
use crate::step::Slice;

/// How a change to one of a group's rows changes the group's aggregate.
pub(super) trait GroupFold<K, V, A>: Send + Sync + 'static {
    /// A store that the fold needs besides the table's own.
    fn own_store(&self) -> Option<&AnyStore> {
        None
    }

    /// Applies one row's `change` to `before`, the group's aggregate so far.
    fn apply(
        &self,
        stores: &mut Stores<'_>,
        group: &K,
        change: Update<V>,
        before: Option<A>,
    ) -> Result<Folded<A>>;

    /// Deletes one row that the fold's own store has for an expired group. Returns `false` if there is none.
    fn forget_one(&self, _: &mut Stores<'_>, _group: &K) -> Result<bool> {
        Ok(false)
    }
}

/// What a change has done to a group's aggregate.
pub(super) enum Folded<A> {
    Unchanged,
    /// The new aggregate, or `None` to delete the group.
    To(Option<A>),
}

/// When the groups of a table that is regrouped from windows expire.
#[derive(Clone)]
pub(super) struct Expiry<K> {
    /// Gives the start and the end of a group's window.
    pub window_of: WindowOf<K>,
    /// For how long after its timestamp a row of the windowed table can still change.
    pub retention: Duration,
}

impl<K> Expiry<K> {
    /// When a group expires whose latest change had this timestamp. The group's window need not be that of
    /// its rows: it can be a longer one, or an earlier one that they are compared with. Hence the margin of
    /// its length.
    fn of(&self, group: &K, timestamp: Timestamp) -> Timestamp {
        let (start, end) = (self.window_of)(group);
        end.max(timestamp) + end.since(start) + self.retention
    }
}

/// Adds the node and the store of a grouped table's aggregate.
pub(super) fn lower<K: Data, V: Data, A: Data>(
    cx: &mut Lowering<'_>,
    serdes: (AnySerde<K>, AnySerde<A>),
    mut expiry: Option<Expiry<K>>,
    fold: impl GroupFold<K, V, A>,
) {
    let Some(mut options) = cx.tables().store(cx.id()) else { return };
    expiry = expiry.filter(|_| options.history.is_none());
    if let Some(Expiry { retention: least, .. }) = &mut expiry
        && let Some(retention) = options.retention.take()
    {
        if retention < *least {
            let name = &options.name;
            cx.mistakes.push(format!("the aggregate {name:?} has a retention of {retention:?}: raise that to its windows', {least:?}"));
        }
        *least = retention;
    }
    let keys = serdes.0.clone();
    let (input, serde, (rows, store)) =
        (cx.input(0), serdes.1.clone(), Rows::register(cx, &options, serdes));
    let mut node =
        if expiry.is_some() { cx.windowing_processor(input) } else { cx.processor("", input) };
    [&store].into_iter().chain(fold.own_store()).for_each(|store| node.attach_any(store));
    let (name, fold) = (store.name().to_owned(), Arc::new(fold));
    let updates = node.build(move || Regroup {
        name: name.clone(),
        rows,
        keys: keys.clone(),
        serde: serde.clone(),
        fold: fold.clone(),
        expiry: expiry.clone(),
        clock: OperatorClock::default(),
        next_pass: Timestamp::MIN,
        pass: None,
    });
    cx.output(updates);
}

/// The processor that applies changes of rows `V` to the aggregates `A` of their groups `K`.
struct Regroup<K, V, A> {
    name: String,
    rows: Rows<K, A>,
    keys: AnySerde<K>,
    serde: AnySerde<A>,
    fold: Arc<dyn GroupFold<K, V, A>>,
    expiry: Option<Expiry<K>>,
    /// The operator's stream time. It is set only if there is an `expiry`.
    clock: OperatorClock,
    /// The *sealed* stream time at which the next pass for expired groups is due. That is the operator's time
    /// when its writes were last handed to a commit, which is how far back a replay can go.
    next_pass: Timestamp,
    pass: Option<Pass<K, A>>,
}

/// A pass over the store that has been interrupted for a commit.
struct Pass<K, A> {
    rest: Cursor<KeyValue<K, Timestamped<A>>>,
    /// The earliest expiry of the groups that the pass has left in place.
    earliest_kept: Timestamp,
}

impl<K: Data, V: Data, A: Data> Regroup<K, V, A> {
    /// Does one slice of a pass.
    fn delete_expired(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        let (Some(expiry), Rows::Latest(store)) = (&self.expiry, self.rows) else { return Ok(()) };
        let (now, mut slice) = (ctx.sealed_time_of(self.clock), Slice::new(ctx));
        let pass = self
            .pass
            .get_or_insert_with(|| Pass { rest: store.cursor(), earliest_kept: Timestamp::MAX });
        while slice.take(ctx) {
            let before = pass.rest.clone();
            let Some((group, row)) = pass.rest.next_good(ctx)? else {
                // Sessions expire at all kinds of times, and must not cause a pass each.
                self.next_pass = pass.earliest_kept.max(now + expiry.retention / 2);
                self.pass = None;
                return Ok(());
            };
            let expires = expiry.of(&group, row.timestamp);
            if expires > now {
                pass.earliest_kept = pass.earliest_kept.min(expires);
            } else if self.fold.forget_one(&mut ctx.stores(), &group)? {
                pass.rest = before;
            } else {
                ctx.store(store).expire(&group)?;
            }
        }
        ctx.defer(Self::delete_expired);
        Ok(())
    }
}

impl<K: Data, V: Data, A: Data> Processor for Regroup<K, V, A> {
    type In = Record<K, Update<V>>;
    type Out = Record<K, Update<A>>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        if self.expiry.is_some() {
            self.clock = ctx.clock(&format!("{}.time", self.name), None)?;
        }
        self.rows.forward_changes(ctx, true)
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, change: Self::In) -> Result<()> {
        let Record { key, value: update, timestamp, headers, .. } = change;
        let mut rows = Writer { ctx, rows: self.rows, serde: &self.serde };
        let before = rows.get(&key)?;
        let latest = before.as_ref().map_or(timestamp, |it| it.timestamp.max(timestamp));
        // The row's timestamp has to follow changes that leave its value as it is, if the expiry depends on
        // it.
        let mut kept_longer = None;
        if let Some(expiry) = &self.expiry {
            let expires = expiry.of(&key, latest);
            rows.ctx.observe(self.clock, timestamp);
            if expires <= rows.ctx.time_for_key(self.clock, &*self.keys, &key)? {
                rows.ctx.count_drop(DropReason::Late);
                return Ok(());
            }
            let sealed = rows.ctx.sealed_time_of(self.clock);
            self.next_pass = self.next_pass.min(expires.max(sealed + expiry.retention / 2));
            if sealed >= self.next_pass {
                rows.ctx.defer(Self::delete_expired);
            }
            kept_longer =
                before.as_ref().filter(|it| expiry.of(&key, it.timestamp) < expires).cloned();
        }
        let folded =
            self.fold.apply(&mut rows.ctx.stores(), &key, update, before.map(|it| it.value))?;
        let sum = match (folded, kept_longer) {
            (Folded::To(sum), _) => sum,
            (Folded::Unchanged, Some(row)) => Some(row.value),
            (Folded::Unchanged, None) => return Ok(()),
        };
        rows.put(Record::new(key, sum, latest).with_headers(headers))
    }
}
