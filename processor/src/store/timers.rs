//! Keyed timers: a key-value store that is indexed by due time, and the loop that fires what is due.
//! `task::time::timers` decides when that loop runs.

use std::ops::RangeBounds;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use millbeck_core::{AsKey, Record, Serde, Timestamp};
use millbeck_stores::Selection;

use super::window::inclusive;
use super::{Cursor, KeyValue, KeyValueStore};
use crate::access::{NotAttached, StoreKind};
use crate::floors::OverdueTimer;
use crate::plan::StorePlace;
use crate::processor::{Context, Processor, Slice, TimerHook};
use crate::punctuation::Clock;

/// A processor's handle to a store of [timers](super::StoreBuilder::timers).
pub type Timers<K, V> = KeyValue<K, Timer<V>>;

/// A value in a store of [timers](super::StoreBuilder::timers), with the time at which it is due.
///
/// A processor [sets](KeyValueStore::set) and [cancels](KeyValueStore::cancel) one timer for each key, and
/// registers the callback that they fire with [`Context::on_timer`].
///
/// ```
/// use std::time::Duration;
/// use millbeck::{Clock, Context, Processor, Record, Result, StoreBuilder, Timers};
/// # use millbeck::{TestDriver, Timestamp, Topic, Topology, serdes::Utf8};
///
/// /// Repeats each user's latest note a minute later.
/// struct Remind(Timers<String, String>);
///
/// impl Processor for Remind {
///     type In = Record<String, String>;
///     type Out = Record<String, String>;
///
///     fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
///         ctx.on_timer(self.0, Clock::Wall, |_, ctx, note| ctx.forward(note))
///     }
///
///     fn process(&mut self, ctx: &mut Context<'_, Self>, note: Self::In) -> Result<()> {
///         let due = ctx.wall_clock() + Duration::from_secs(60);
///         ctx.store(self.0).set(&note.key, due, note.value)
///     }
/// }
///
/// let mut builder = Topology::builder();
/// let store = builder.store(StoreBuilder::timers("waiting", Utf8, Utf8));
/// let notes = builder.source("notes", Utf8, Utf8);
/// let reminders = builder.processor("remind", notes).build_with(&store, Remind);
/// builder.sink("reminders", reminders, Utf8, Utf8);
///
/// # let mut driver = TestDriver::new(&builder.build()?)?;
/// let (notes, reminders) = (Topic::new("notes", Utf8, Utf8), Topic::new("reminders", Utf8, Utf8));
/// driver.pipe(&notes, Record::new("alice".into(), "tea".into(), Timestamp::EPOCH))?;
/// driver.advance_wall_clock(Duration::from_secs(59))?;
/// assert_eq!(driver.read(&reminders)?, []);
/// driver.advance_wall_clock(Duration::from_secs(1))?;
/// assert_eq!(driver.read(&reminders)?[0].value, "tea");
/// # millbeck::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timer<V> {
    /// The value.
    pub value: V,
    /// When the timer is due.
    pub due: Timestamp,
}

impl<K, V> KeyValue<K, Timer<V>> {
    /// A cursor over the timers that are due within `times`, by that time and then by encoded key.
    pub fn by_time(self, times: impl RangeBounds<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::by_time(inclusive(times)) }
    }
}

impl<K: Send + 'static, V: Send + 'static> KeyValueStore<'_, K, Timer<V>> {
    /// Sets the key's timer, and replaces the one that the key had.
    ///
    /// # Errors
    /// If `value` is null, and otherwise as [`put`](Self::put).
    pub fn set(&mut self, key: impl AsKey<K>, due: Timestamp, value: V) -> Result<()> {
        let timer = Timer { value, due };
        ensure!(!self.0.is_null(&timer)?, "a timer's value cannot be null");
        self.put(&*key.as_key(), &timer)
    }

    /// Removes the key's timer, and returns it. `None` if the key has none, or if it has fired.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    pub fn cancel(&mut self, key: impl AsKey<K>) -> Result<Option<Timer<V>>> {
        let key = &*key.as_key();
        self.get(key)?.map(|timer| self.delete(key).map(|()| timer)).transpose()
    }
}

type OnTimer<P, K, V> = fn(&mut P, &mut Context<'_, P>, Record<K, V>) -> Result<()>;

impl<P: Processor> Context<'_, P> {
    /// Makes the timers in a store fire: when `clock` reaches a timer's due time, the timer is removed and
    /// `callback` gets its key and value, with the due time as the timestamp. Call this in `init`. [`Timer`]
    /// has an example.
    ///
    /// Timers fire in the order of their due times, between records, and a large number is spread over
    /// several commits. A timer's removal commits together with what its callback did. So under
    /// exactly-once each timer fires once, whatever restarts and moves come in between.
    ///
    /// A timer on stream time fires before the record that takes stream time to its due time. Records can
    /// also run ahead of stream time, as they do behind a repartition. Such a record finds the timer still
    /// set, and can compare its own timestamp with [`Timer::due`].
    ///
    /// The callback can set timers that are due later than its own. An earlier one could fire for ever, and
    /// is an error of the callback.
    ///
    /// # Errors
    /// If the store is not attached to this processor, was not built with `StoreBuilder::timers`, or already
    /// has a callback.
    pub fn on_timer<K: Send + 'static, V: Send + 'static>(
        &mut self,
        timers: Timers<K, V>,
        clock: Clock,
        callback: OnTimer<P, K, V>,
    ) -> Result<()> {
        let flow = self.flow();
        let Some(StorePlace::Own(store)) = flow.plan().store_place(timers.id()) else {
            bail!(NotAttached);
        };
        let (plan, timetable) = (&flow.graph.stores[store], &mut flow.env.timetable);
        ensure!(plan.layout.indexed, "build the store {:?} with `StoreBuilder::timers`", plan.name);
        let is_first = timetable.timer_stores.iter().all(|it| it.store != store);
        ensure!(is_first, "the store {:?} already has an `on_timer` callback", plan.name);
        let punctuator = timetable.add_timer_store(store, clock, flow.node);
        flow.env.state.stores[store].set_timers_from(Timestamp::MIN);
        let firing = Firing { timers, store, clock, callback };
        self.add_timer_hook(Arc::new(firing), punctuator);
        Ok(())
    }
}

/// A store of timers with its callback.
struct Firing<P, K, V> {
    timers: Timers<K, V>,
    /// The store's index in the task's state.
    store: usize,
    clock: Clock,
    callback: OnTimer<P, K, V>,
}

impl<P: Processor, K: Send + 'static, V: Send + 'static> Firing<P, K, V> {
    /// The store's lower bound on its timers' due times. Setting a timer lowers it as needed.
    fn timers_from(&self, ctx: &mut Context<'_, P>) -> Timestamp {
        ctx.flow().env.state.stores[self.store].timers_from()
    }

    fn set_timers_from(&self, ctx: &mut Context<'_, P>, time: Timestamp) {
        ctx.flow().env.state.stores[self.store].set_timers_from(time);
    }

    /// Runs the callback for one timer, and fails if it sets a timer that is not due later.
    fn fire(&self, processor: &mut P, ctx: &mut Context<'_, P>, timer: Record<K, V>) -> Result<()> {
        let due = timer.timestamp;
        // The bound then shows the earliest timer that the callback has set.
        self.set_timers_from(ctx, Timestamp::MAX);
        ctx.as_of(due, self.clock, |ctx| (self.callback)(processor, ctx, timer))?;
        let set = self.timers_from(ctx);
        ensure!(
            set > due,
            "the callback of a timer for {due} has set one for {set}, which is not later"
        );
        Ok(())
    }

    /// Fires a timer that is due by the time which its key had reached before a rescale, if it is still set.
    #[cold]
    fn fire_overdue(&self, processor: &mut P, ctx: &mut Context<'_, P>) -> Result<()> {
        let flow = ctx.flow();
        let Some(OverdueTimer { due, key, key_hash }) =
            flow.env.tools.overdue_timers.take(self.store)
        else {
            return Ok(());
        };
        let codec = flow.graph.stores[self.store].codec::<K, Timer<V>>().context(NotAttached)?;
        let key = codec.key.deserialize(&key)?;
        let Some(timer) = ctx.store(self.timers).get(&key)?.filter(|it| it.due == due) else {
            return Ok(());
        };
        ctx.store(self.timers).delete(&key)?;
        let earliest = self.timers_from(ctx).min(due);
        ctx.apart(|ctx| {
            ctx.flow().env.tools.floors.key_hash = Some(key_hash);
            self.fire(processor, ctx, Record::new(key, timer.value, due))
        })?;
        self.set_timers_from(ctx, earliest);
        Ok(())
    }
}

impl<P: Processor, K: Send + 'static, V: Send + 'static> TimerHook<P> for Firing<P, K, V> {
    fn fire_due(&self, processor: &mut P, ctx: &mut Context<'_, P>, now: Timestamp) -> Result<()> {
        let mut slice = Slice::new(ctx);
        ctx.flow().env.note_buffers_changed();
        while ctx.flow().env.tools.overdue_timers.has_any(self.store) {
            if !slice.take(ctx) {
                return ctx.call_again();
            }
            self.fire_overdue(processor, ctx)?;
        }
        let mut pending = self.timers.by_time(self.timers_from(ctx)..);
        while let Some(row) = pending.next_or_bad(ctx)? {
            let (key, Timer { value, due }) = match row {
                Ok(row) => row,
                Err(bad) => {
                    bad.discard(ctx)?;
                    continue;
                }
            };
            if due > now || !slice.take(ctx) {
                self.set_timers_from(ctx, due);
                return if due > now { Ok(()) } else { ctx.call_again() };
            }
            ctx.store(self.timers).delete(&key)?;
            ctx.apart(|ctx| self.fire(processor, ctx, Record::new(key, value, due)))?;
        }
        self.set_timers_from(ctx, Timestamp::MAX);
        Ok(())
    }

    fn holds_stream_time(&self) -> bool {
        self.clock == Clock::Stream
    }

    fn earliest_due(&self, ctx: &mut Context<'_, P>) -> Result<Option<Timestamp>> {
        let first = self.timers.by_time(self.timers_from(ctx)..).next_good(ctx)?;
        Ok(first.map(|(_, timer)| timer.due))
    }
}

/// A serde that appends a timer's due time to its value, where the store's time index expects it.
pub(super) struct WithDue<S>(pub S);

impl<S: Serde> Serde for WithDue<S> {
    type Item = Timer<S::Item>;

    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        self.0.serialize(&item.value, out)?;
        out.extend_from_slice(&item.due.as_millis().to_be_bytes());
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<Self::Item> {
        let (value, &due) = bytes.split_last_chunk().context("it has no due time")?;
        let due = Timestamp::from_millis(i64::from_be_bytes(due));
        Ok(Timer { value: self.0.deserialize(value)?, due })
    }

    fn is_null(&self, item: &Self::Item) -> bool {
        self.0.is_null(&item.value)
    }
}
