//! Holding a table's updates back, so that only the last of each key goes on.

use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck_core::{Record, Timestamp};
use millbeck_processor::store::{AnyStore, KeyValue, StoreBuilder, Timer, Timestamped, Windowed};
use millbeck_processor::{Context, Processor};

use super::{Lookup, Table, Update, finish_table};
use crate::data::{AnySerde, Data, HasSerde, Millis, at, encoded, span, time};
use crate::graph::Role;
use crate::step::Kept;
use crate::wire::{HELD_VERSION, Held, HeldSerde};

/// After this many results a commit may come, so that any number of them fits in the memory budget.
const RESULTS_PER_CALL: usize = 1000;

/// Where suppressed updates wait: the store `<name>-store`, on disk. A name converts to one, with no bound.
#[derive(Clone, Debug)]
#[must_use]
pub struct Buffer {
    name: String,
    max_records: Option<u64>,
    max_bytes: Option<u64>,
    emits_early: bool,
}

impl Buffer {
    /// A buffer with no bound. Its name outlives the process.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), max_records: None, max_bytes: None, emits_early: false }
    }

    /// The most keys that each task may hold. One more is an error.
    pub fn max_records(self, records: u64) -> Self {
        Self { max_records: Some(records), ..self }
    }

    /// The most that each task may hold, counted as the bytes of its changelog records. More is an error.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// Has a full buffer let its oldest updates go, rather than fail. Only with a time limit.
    pub fn emit_early_when_full(self) -> Self {
        Self { emits_early: true, ..self }
    }
}

impl From<&str> for Buffer {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl<K: Data, V: Data, VS> Table<K, V, VS> {
    /// Holds each key's update back until stream time is `limit` past the first that is waiting, and
    /// then gives the last. Nothing is let go while no updates come.
    pub fn suppress_for(&self, limit: Duration, buffer: impl Into<Buffer>) -> Self
    where
        VS: HasSerde,
    {
        self.suppress(limit, buffer.into(), None)
    }

    fn suppress(
        &self,
        delay: Duration,
        buffer: Buffer,
        window_end: Option<fn(&K) -> Timestamp>,
    ) -> Self {
        self.handle.graph.require_names("a buffer", &[&buffer.name]);
        self.want_old(true);
        let (parent, key, value) = (self.id(), self.key.known(), self.value.known());
        let handle = self.handle.then(&buffer.name.clone(), Role::Stateful, move |cx| {
            if cx.tables().is_versioned(parent) {
                let (name, fix) = (&buffer.name, "materialize that unversioned first");
                cx.mistakes.push(format!("{name:?} would lose a versioned table's history: {fix}"));
            }
            let serde = || HeldSerde { value: value.clone(), padded: false };
            let store =
                StoreBuilder::timers(&format!("{}-store", buffer.name), key.clone(), serde())
                    .changelog_header(HELD_VERSION.0, HELD_VERSION.1);
            let (store, input) = (cx.topology.store(store), cx.input(0));
            let mut node = cx.processor("", input);
            let held = node.attach(&store);
            let (serdes, delay) = ((key.clone(), std::sync::Arc::new(serde()) as _), span(delay));
            let (clock, earliest, size) = (Kept::default(), Millis::MIN, Size::default());
            let suppress =
                Suppress { held, serdes, buffer, delay, window_end, clock, earliest, size };
            let updates = node.build(move || suppress.clone());
            let derived = cx.lookup::<K, V>(parent).map(|rows| {
                let stores = [&rows.stores[..], &[AnyStore::from(&store)]].concat();
                Lookup::new(stores, None, move |stores, key, _| {
                    match stores.open(held).get(key)? {
                        // When the row that was last let go had its time is not kept.
                        Some(waiting) => Ok(waiting
                            .value
                            .prior
                            .map(|value| Timestamped { value, timestamp: at(-1) })),
                        None => rows.get(stores, key, None),
                    }
                })
            });
            finish_table(cx, updates, key, derived);
        });
        self.derive(handle, self.rowwise_plan(), self.value.clone())
    }
}

impl<K: Data, V: Data, VS> Table<Windowed<K>, V, VS> {
    /// Gives one result for each key and window, once stream time has passed its end and its grace.
    pub fn suppress_until_window_closes(&self, buffer: impl Into<Buffer>) -> Self
    where
        VS: HasSerde,
    {
        let (buffer, graph) = (buffer.into(), &self.handle.graph);
        if buffer.emits_early {
            let (name, fix) = (&buffer.name, "let it fail, or remove its bound");
            graph.mistake(format!("{name:?} gives final results, and cannot emit early: {fix}"));
        }
        if self.closes_after.is_none() {
            graph.mistake(format!(
                "{:?} cannot know when windows close: put it after a windowed aggregation",
                buffer.name
            ));
        }
        self.suppress(self.closes_after.unwrap_or_default(), buffer, Some(|key| key.end))
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    records: u64,
    bytes: u64,
}

#[derive(Clone)]
struct Suppress<K, V> {
    held: KeyValue<K, Timer<Held<V>>>,
    serdes: (AnySerde<K>, AnySerde<Held<V>>),
    buffer: Buffer,
    delay: Millis,
    /// `Some` for final results.
    window_end: Option<fn(&K) -> Timestamp>,
    clock: Kept,
    /// Nothing that waits is due before this.
    earliest: Millis,
    /// Right only if the buffer has a bound.
    size: Size,
}

impl<K: Data, V: Data> Suppress<K, V> {
    fn resize(&mut self, key: &K, held: &Held<V>, change: fn(u64, u64) -> u64) -> Result<()> {
        self.size.records = change(self.size.records, 1);
        if self.buffer.max_bytes.is_some() {
            let bytes =
                encoded(&self.serdes.0, key)?.len() + encoded(&self.serdes.1, held)?.len() + 8;
            self.size.bytes = change(self.size.bytes, bytes as u64);
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        let Buffer { max_records, max_bytes, .. } = self.buffer;
        max_records.is_some_and(|max| self.size.records > max)
            || max_bytes.is_some_and(|max| self.size.bytes > max)
    }

    fn release(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        let due = self.clock.get(ctx).map_or(Millis::MIN, |now| now - self.delay);
        let must_go =
            |this: &Self| this.earliest <= due || (this.buffer.emits_early && this.is_full());
        let mut waiting = None;
        for _ in 0..RESULTS_PER_CALL {
            if !must_go(self) {
                let Size { records, bytes } = self.size;
                ensure!(
                    !self.is_full(),
                    "its buffer is full, with {records} records of {bytes} bytes: raise the bound"
                );
                return Ok(());
            }
            let next =
                waiting.get_or_insert_with(|| self.held.by_time(at(self.earliest)..)).next(ctx)?;
            self.earliest = next.as_ref().map_or(Millis::MAX, |(_, timer)| time(timer.due));
            let Some((key, Timer { value: held, .. })) = next.filter(|_| must_go(self)) else {
                continue;
            };
            ctx.store(self.held).delete(&key)?;
            self.resize(&key, &held, u64::saturating_sub)?;
            // A session that was merged into another has never been seen downstream.
            if held.new.is_some() || self.window_end.is_none() {
                let update = Update { new: held.new, old: held.prior, latest: true };
                ctx.forward(Record::new(key, update, held.timestamp).with_headers(held.headers))?;
            }
        }
        ctx.defer(Self::release);
        Ok(())
    }
}

impl<K: Data, V: Data> Processor for Suppress<K, V> {
    type In = Record<K, Update<V>>;
    type Out = Record<K, Update<V>>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        self.clock = Kept::named(ctx, &format!("{}-store.time", self.buffer.name))?;
        if self.buffer.max_records.or(self.buffer.max_bytes).is_some() {
            for row in ctx.store(self.held).iter() {
                let (key, timer) = row?;
                self.resize(&key, &timer.value, u64::saturating_add)?;
            }
        }
        // A commit may have come in the middle of a release.
        ctx.defer(Self::release);
        Ok(())
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        self.clock.advance(ctx, record.timestamp);
        let mut held = Held::like(&record, ctx.origin());
        let Record { key, value: Update { new, old, .. }, timestamp, .. } = record;
        let before = ctx.store(self.held).get(&key)?;
        let due = before
            .as_ref()
            .map_or_else(|| self.window_end.map_or(timestamp, |end| end(&key)), |it| it.due);
        held.prior = before.as_ref().map_or_else(|| old.clone(), |it| it.value.prior.clone());
        (held.old, held.new) = (old, new);
        let timer = Timer { value: held, due };
        ctx.store(self.held).put(&key, &timer)?;
        before
            .iter()
            .try_for_each(|before| self.resize(&key, &before.value, u64::saturating_sub))?;
        self.resize(&key, &timer.value, u64::saturating_add)?;
        self.earliest = self.earliest.min(time(due));
        self.release(ctx, timestamp)
    }
}
