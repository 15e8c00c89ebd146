//! Suppression: holds a table's updates in a buffer, so that only the latest of each key goes downstream.
//!
//! The buffer is a store of *timers*: rows that can be read by key or in the order of a time that each has.
//!
//! - A `Kept` is a number that the task holds for the operator, and restores if a record is skipped. A named
//!   one is committed with the task's offsets, and an `unnamed` one is not.
//! - A `Slice` is a budget of rows and bytes for one portion of a long job. The job defers the rest with
//!   `ctx.defer`, so that the task can commit in between.
//! - `ctx.apart` runs work that is not the input record's own. If the work fails and the error policy skips
//!   the error, only that work is undone.
//! - A *mistake* is an error in the user's topology, which is recorded for `build` to report.
//! - `Millis` is a number of milliseconds. `time` converts a `Timestamp` to it, and `at` converts back.
//!   `span` converts a `Duration` to it.

use std::ops::{Add, Sub};
use std::time::Duration;

use anyhow::{Result, anyhow};
use millbeck_core::{Record, Timestamp};
use millbeck_processor::store::{
    AnyStore, BadRow, Cursor, KeyValue, StoreBuilder, Timer, Timestamped, Windowed,
};
use millbeck_processor::task::OperatorClock;
use millbeck_processor::{Context, Processor};

use super::{Table, finish_table};
use crate::data::{AnySerde, Data, HasValueSerde, Millis, at, encoded, span, time};
use crate::graph::Role;
use crate::row::{Lookup, Update};
use crate::step::{Kept, Slice};
use crate::wire::{HELD_VERSION, Held, HeldSerde};

/// The name and the bounds of the buffer in which suppressed updates wait. For an unbounded buffer, pass
/// just the name.
///
/// The buffer is the store `<name>-store`, which is on disk.
///
/// ```
/// # use millbeck::{dsl::*, serdes::*, *};
/// # use std::time::Duration;
/// # let builder = StreamsBuilder::new();
/// let buffer = Buffer::named("calm").max_records(10_000).max_bytes(64 << 20);
/// let prices = builder.table("prices", Utf8, I64);
/// prices.suppress_for(Duration::from_secs(60), buffer).to_stream().to("calm-prices");
/// # builder.build(Optimization::NONE).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Buffer {
    name: String,
    max_records: Option<u64>,
    max_bytes: Option<u64>,
    emits_early: bool,
}

impl Buffer {
    /// An unbounded buffer. The name identifies its store and changelog, so a new name means a new, empty
    /// buffer.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), max_records: None, max_bytes: None, emits_early: false }
    }

    /// Limits how many keys each task's buffer may hold. Exceeding the limit is an error, unless the buffer
    /// [emits early](Self::emit_early_when_full).
    ///
    /// After a repartition, a fast upstream task can send updates that are ahead of this task's stream
    /// time. Those updates count neither towards this limit nor towards [`max_bytes`](Self::max_bytes).
    pub fn max_records(self, records: u64) -> Self {
        Self { max_records: Some(records), ..self }
    }

    /// Limits the size of each task's buffer, measured as the bytes of its changelog records. Exceeding the
    /// limit is an error, unless the buffer [emits early](Self::emit_early_when_full).
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// Makes a full buffer emit its oldest updates early instead of failing. Only [`Table::suppress_for`]
    /// allows this, because a window's early result would not be final.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let buffer = Buffer::named("calm").max_records(1).emit_early_when_full();
    /// let prices = builder.table("prices", Utf8, I64);
    /// prices.suppress_for(Duration::from_secs(60), buffer).updates().to("calm-prices");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// driver.pipe(&Topic::new("prices", Utf8, I64), Record::new("tea".into(), 300, at(1)))?;
    /// driver.pipe(&Topic::new("prices", Utf8, I64), Record::new("jam".into(), 450, at(2)))?;
    /// let output = driver.read(&Topic::new("calm-prices", Utf8, I64))?;
    /// assert_eq!(Vec::from_iter(output.iter().map(|record| &*record.key)), ["tea"]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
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
    /// Limits the rate of each key's updates. Once a key has an update waiting, the key is held back until
    /// stream time is `limit` past that update. Then only the key's latest update is emitted.
    ///
    /// Stream time moves only with updates, so nothing is emitted while none arrive, unless
    /// `stream.time.idle.ms` is set.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let prices = builder.table("prices", Utf8, I64);
    /// prices.suppress_for(Duration::from_secs(60), "calm").updates().to("calm-prices");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// for (cents, second) in [(300, 10), (310, 20), (320, 70), (330, 80)] {
    ///     driver.pipe(&Topic::new("prices", Utf8, I64), Record::new("tea".into(), cents, at(second)))?;
    /// }
    /// let output = driver.read(&Topic::new("calm-prices", Utf8, I64))?;
    /// assert_eq!(Vec::from_iter(output.iter().map(|record| record.value)), [320]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn suppress_for(&self, limit: Duration, buffer: impl Into<Buffer>) -> Self
    where
        VS: HasValueSerde,
    {
        self.suppress(limit, buffer.into(), None)
    }

    /// Adds the operator of either kind of suppression. `window` is `Some` for final results.
    fn suppress(&self, delay: Duration, buffer: Buffer, window: Option<Bounds<K>>) -> Self {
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
                    .with_record_keys_from(0)
                    .changelog_header(HELD_VERSION.0, HELD_VERSION.1);
            let (store, input) = (cx.topology.store(store), cx.input(0));
            let mut node = cx.processor("", input);
            let held = node.attach(&store);
            let (serdes, delay) = ((key.clone(), std::sync::Arc::new(serde()) as _), span(delay));
            let (clock, earliest, size) = Default::default();
            let suppress = Suppress { held, serdes, buffer, delay, window, clock, earliest, size };
            let updates = node.build(move || suppress.clone());
            let derived = cx.lookup::<K, V>(parent).map(|rows| {
                let stores = [&rows.stores[..], &[AnyStore::from(&store)]].concat();
                Lookup::new(stores, None, move |stores, key, _| {
                    match stores.open(held).get(key)? {
                        // Downstream still has the row that was last emitted. That row's timestamp is not
                        // kept.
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
        let retention = self.retention.map(|it| it.saturating_add(delay));
        Table { retention, ..self.derive(handle, self.rowwise_plan(), self.value.clone()) }
    }
}

impl<K: Data, V: Data, VS> Table<Windowed<K>, V, VS> {
    /// Emits one final result for each key and window, once stream time has passed the window's end plus
    /// its grace period. The table must come from a windowed aggregate.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let minute = Duration::from_secs(60);
    /// let clicks = builder.stream("clicks", Utf8, Utf8).group_by_key();
    /// let counts = clicks.windowed_by(TimeWindows::tumbling(minute)).count("counts");
    /// counts.suppress_until_window_closes("finals").updates().to("per-minute");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// let at = |second: i64| Timestamp::from_millis(second * 1000);
    /// for second in [10, 20, 70] {
    ///     driver.pipe(&Topic::new("clicks", Utf8, Utf8), Record::new("ann".into(), "/".into(), at(second)))?;
    /// }
    /// let output = driver.read(&Topic::new("per-minute", TimeWindowed::new(Utf8, minute), I64))?;
    /// let results = output.iter().map(|record| (record.key.start, record.value));
    /// assert_eq!(Vec::from_iter(results), [(at(0), 2)]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn suppress_until_window_closes(&self, buffer: impl Into<Buffer>) -> Self
    where
        VS: HasValueSerde,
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
        self.suppress(
            self.closes_after.unwrap_or_default(),
            buffer,
            Some(|key| (key.start, key.end)),
        )
    }
}

/// Gives the start and the end of a key's window.
type Bounds<K> = fn(&K) -> (Timestamp, Timestamp);

/// The size of a buffer, or of some of its rows.
#[derive(Clone, Copy, Default)]
struct Size {
    records: u64,
    bytes: u64,
}

impl Size {
    /// The size of a row that does not decode.
    fn of_bad(row: &BadRow) -> Self {
        Self { records: 1, bytes: row.bytes() as u64 }
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { records: self.records + other.records, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let records = self.records.saturating_sub(other.records);
        Self { records, bytes: self.bytes.saturating_sub(other.bytes) }
    }
}

/// The processor that buffers each key's latest update until it is due.
#[derive(Clone)]
struct Suppress<K, V> {
    /// Each key's waiting update. Its timer is the first update's timestamp, or for final results the
    /// window's end.
    held: KeyValue<K, Timer<Held<V>>>,
    serdes: (AnySerde<K>, AnySerde<Held<V>>),
    buffer: Buffer,
    /// How far stream time must be past a row's timer for the row to be emitted.
    delay: Millis,
    /// Extracts a key's window. It is `Some` if the operator emits final results.
    window: Option<Bounds<K>>,
    /// The operator's stream time. It is *held* while a slower task upstream keeps it behind a timestamp that
    /// the operator has seen.
    clock: OperatorClock,
    /// A lower bound on the timers of the waiting rows, at which scans start.
    earliest: Kept,
    /// The buffer's number of records and of bytes. They are accurate only if the buffer has a bound.
    size: [Kept; 2],
}

impl<K: Data, V: Data> Suppress<K, V> {
    /// The size of one row. Its bytes, with 8 for the timer, are counted only if the buffer has a bound on
    /// bytes.
    fn size_of(&self, key: &K, held: &Held<V>) -> Result<Size> {
        let mut size = Size { records: 1, bytes: 0 };
        if self.buffer.max_bytes.is_some() {
            let bytes = encoded(&self.serdes.0, key)?.len() + encoded(&self.serdes.1, held)?.len();
            size.bytes = bytes as u64 + 8;
        }
        Ok(size)
    }

    fn size(&self, ctx: &Context<'_, Self>) -> Size {
        let [records, bytes] = self.size.map(|it| it.number(ctx) as u64);
        Size { records, bytes }
    }

    fn resize(&self, ctx: &mut Context<'_, Self>, more: Size, less: Size) {
        let Size { records, bytes } = self.size(ctx) + more - less;
        self.size.iter().zip([records, bytes]).for_each(|(kept, it)| kept.set(ctx, it.into()));
    }

    /// Whether the buffer exceeds a bound. `ahead` is the size of the rows that are ahead of the operator's
    /// stream time, which do not count.
    fn is_full(&self, ctx: &Context<'_, Self>, ahead: Size) -> bool {
        let (Buffer { max_records, max_bytes, .. }, size) = (&self.buffer, self.size(ctx) - ahead);
        max_records.is_some_and(|max| size.records > max)
            || max_bytes.is_some_and(|max| size.bytes > max)
    }

    /// A cursor over the buffered rows, in the order of their timers.
    fn waiting(&self, ctx: &Context<'_, Self>) -> Cursor<KeyValue<K, Timer<Held<V>>>> {
        self.held.by_time(at(self.earliest.number(ctx))..)
    }

    /// Removes a row that does not decode from the buffer and from its size.
    fn discard(&self, ctx: &mut Context<'_, Self>, bad: BadRow) -> Result<()> {
        self.resize(ctx, Size::default(), Size::of_bad(&bad));
        bad.discard(ctx)
    }

    /// Returns the update that is waiting for `key`. A stored row that does not decode is discarded, so
    /// that the key's new update can replace it.
    fn take_up(&self, ctx: &mut Context<'_, Self>, key: &K) -> Result<Option<Timer<Held<V>>>> {
        let cause = match ctx.store(self.held).get(key) {
            Err(cause) => cause,
            found => return found,
        };
        match self.held.cursor_from(&encoded(&self.serdes.0, key)?).next_or_bad(ctx)? {
            Some(Err(bad)) => self.discard(ctx, bad).map(|()| None),
            _ => Err(cause),
        }
    }

    /// The earliest timestamp that a waiting row can have when it is emitted.
    fn start_of(&self, key: &K, timer: &Timer<Held<V>>) -> Timestamp {
        self.window.map_or(timer.due.min(timer.value.timestamp), |window| window(key).0)
    }

    /// Emits due rows when there is no record: after time has moved, or to continue deferred work. It first
    /// works out the size of the rows that are ahead of stream time, which do not count towards the bound.
    fn release(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        let mut ahead = Size::default();
        if ctx.is_held(self.clock) && self.is_full(ctx, ahead) {
            ahead = self.size(ctx);
            let now = ctx.time_of(self.clock);
            let (mut rows, mut counted) = (self.waiting(ctx), 0);
            // Stop counting once more rows are due than one slice emits. The bound is then not checked
            // until the next call.
            while counted < Slice::RESULTS
                && let Some((key, timer)) = rows.next_good(ctx)?
                && self.start_of(&key, &timer) <= now
            {
                counted += usize::from(time(timer.due) <= time(now) - self.delay);
                ahead = ahead - self.size_of(&key, &timer.value)?;
            }
        }
        self.give_due(ctx, ahead)
    }

    /// The earliest timestamp that the first buffered row can be emitted with. The task holds stream time
    /// downstream back to it, so that the results are not late there.
    fn earliest_held(&mut self, ctx: &mut Context<'_, Self>) -> Result<Option<Timestamp>> {
        let first = self.waiting(ctx).next_good(ctx)?;
        Ok(first.map(|(key, timer)| self.start_of(&key, &timer)))
    }

    /// Emits one slice of the rows that are due, and of those that a full buffer must emit early.
    fn give_due(&self, ctx: &mut Context<'_, Self>, ahead: Size) -> Result<()> {
        let due = time(ctx.time_of(self.clock)) - self.delay;
        let must_go = |ctx: &Context<'_, Self>| {
            self.earliest.number(ctx) <= due
                || (self.buffer.emits_early && self.is_full(ctx, ahead))
        };
        let mut release = None;
        while must_go(ctx) {
            let (waiting, slice) =
                release.get_or_insert_with(|| (self.waiting(ctx), Slice::new(ctx)));
            if !slice.take(ctx) {
                ctx.defer(Self::release);
                return Ok(());
            }
            let (key, Timer { value: held, due }) = match waiting.next_or_bad(ctx)? {
                Some(Ok(row)) => row,
                Some(Err(bad)) => {
                    self.discard(ctx, bad)?;
                    continue;
                }
                None => {
                    self.earliest.set(ctx, Millis::MAX);
                    break;
                }
            };
            self.earliest.set(ctx, time(due));
            if !must_go(ctx) {
                break;
            }
            ctx.store(self.held).delete(&key)?;
            self.resize(ctx, Size::default(), self.size_of(&key, &held)?);
            // A window's deletion is not a final result. The session was merged into another, and has never
            // been emitted.
            if held.new.is_some() || self.window.is_none() {
                let update = Update { new: held.new, old: held.prior, latest: true };
                let update = Record::new(key, update, held.timestamp).with_headers(held.headers);
                ctx.apart(|ctx| ctx.forward(update))?;
            }
        }
        if self.is_full(ctx, ahead) {
            let Size { records, bytes } = self.size(ctx);
            let full = anyhow!(
                "its buffer is full, with {records} records of {bytes} bytes: raise the bound"
            );
            ctx.or_none::<()>(Err(full))?;
        }
        Ok(())
    }
}

impl<K: Data, V: Data> Processor for Suppress<K, V> {
    type In = Record<K, Update<V>>;
    type Out = Record<K, Update<V>>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        self.clock = ctx.clock(&format!("{}-store.time", self.buffer.name), None)?;
        self.earliest = Kept::unnamed(ctx, Millis::MIN);
        self.size = [0; 2].map(|size| Kept::unnamed(ctx, size));
        let mut rows = self.held.cursor();
        while self.buffer.max_records.or(self.buffer.max_bytes).is_some()
            && let Some(row) = rows.next_or_bad(ctx)?
        {
            let size = match row {
                Ok((key, timer)) => self.size_of(&key, &timer.value)?,
                Err(bad) => Size::of_bad(&bad),
            };
            self.resize(ctx, size, Size::default());
        }
        ctx.buffer_by_time(Self::release, Self::earliest_held);
        ctx.defer(Self::release);
        Ok(())
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        ctx.observe(self.clock, record.timestamp);
        let mut held = Held::like(&record, ctx.origin());
        let Record { key, value: Update { new, old, .. }, timestamp, .. } = record;
        let before = self.take_up(ctx, &key)?;
        let due = before
            .as_ref()
            .map_or_else(|| self.window.map_or(timestamp, |window| window(&key).1), |it| it.due);
        held.prior = before.as_ref().map_or_else(|| old.clone(), |it| it.value.prior.clone());
        (held.old, held.new) = (old, new);
        let timer = Timer { value: held, due };
        ctx.store(self.held).put(&key, &timer)?;
        let replaced = before.map(|it| self.size_of(&key, &it.value)).transpose()?;
        self.resize(ctx, self.size_of(&key, &timer.value)?, replaced.unwrap_or_default());
        self.earliest.set(ctx, self.earliest.number(ctx).min(time(due)));
        // While the operator's stream time is held back, nothing counts towards the bound here. `release`
        // works out what counts each time the clock moves.
        let ahead = if ctx.is_held(self.clock) { self.size(ctx) } else { Size::default() };
        self.give_due(ctx, ahead)
    }
}
