//! The processor of a windowed aggregate, for all kinds of window. The logic for sliding windows is in
//! `sliding`, and that for final results in `finals`.
//!
//! - A *sum* is an aggregate of any type.
//! - A *pane* is a part of a hopping window that overlapping windows share (see `panes`).
//! - `closed_to` is stream time minus the windows' *delay*: their grace period, plus the gap for sessions.
//! - `Millis` is a number of milliseconds. `time` converts a `Timestamp` to it, and `at` converts back.

mod sliding;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millbeck_core::{DropReason, Headers, Record, Timestamp};
use millbeck_processor::store::{Sessions, Timestamped, Windowed, Windows};
use millbeck_processor::task::OperatorClock;
use millbeck_processor::topology::Branch;
use millbeck_processor::{Context, Processor};

use super::Fold;
use super::custom::windows_at;
use super::finals::Finals;
use super::panes::Panes;
use super::store::AggregateStore;
use super::windowing::{Hops, Shape, Windowing};
use crate::data::{AnySerde, Data, Millis, at, time};
use crate::row::{Row, Update};
use crate::table::forward_changes;

/// When results are emitted: on every update, or once when the window closes.
#[derive(Clone, Copy)]
pub(super) enum Emit {
    Updates,
    /// With `idle`, stream time follows the wall clock once no record has arrived for that long.
    OnClose {
        idle: Option<Duration>,
    },
}

/// Adds a record to the aggregate of the window with the given start, with the help of other stores.
pub(super) type AddInWindow<K, V, A> = Arc<
    dyn Fn(&mut Context<'_, Aggregator<K, V, A>>, &Record<K, V>, Timestamp, Option<A>) -> Result<A>
        + Send
        + Sync,
>;

/// The processor that adds values `V` to the aggregates `A` of their key's windows.
pub(super) struct Aggregator<K, V, A> {
    pub fold: Fold<K, V, A>,
    /// If set, this function is called instead of the fold's `add`. `count_distinct` uses it.
    pub add_in_window: Option<AddInWindow<K, V, A>>,
    /// Whether a record can be merged into a session that has already closed. That is a fault of Kafka
    /// Streams, which only the conformance cases turn on.
    pub merges_closed_sessions: bool,
    keys: AnySerde<K>,
    windowing: Windowing,
    emit: Emit,
    aggregates: AggregateStore<K, A>,
    /// The length of a pane, or 0 if the windows are not in panes.
    pane: Millis,
    /// The branch for late records, if the user has asked for them.
    late: Option<Branch<Record<K, V>>>,
    /// The stream time of each input. As in Java, each input of a cogroup has its own.
    clocks: Vec<OperatorClock>,
    /// The progress of final results. `init` sets it if the operator emits on close.
    finals: Option<Finals<K, A>>,
}

impl<K: Data, V: Data, A: Data> Aggregator<K, V, A> {
    pub fn new(
        fold: Fold<K, V, A>,
        keys: AnySerde<K>,
        windowing: Windowing,
        emit: Emit,
        aggregates: AggregateStore<K, A>,
        late: Option<Branch<Record<K, V>>>,
    ) -> Self {
        let (clocks, finals, merges_closed_sessions, add_in_window) = Default::default();
        let pane = if let Shape::Paned(hops) = windowing.shape { hops.pane() } else { 0 };
        Self {
            fold,
            pane,
            add_in_window,
            merges_closed_sessions,
            keys,
            windowing,
            emit,
            aggregates,
            late,
            clocks,
            finals,
        }
    }

    /// Adds a record to `before`, the aggregate so far of the window at `start`, and stores the result.
    #[inline]
    pub fn add_to_window(
        &self,
        ctx: &mut Context<'_, Self>,
        windows: Windows<K, Timestamped<A>>,
        record: &Record<K, V>,
        start: Millis,
        before: Row<A>,
    ) -> Result<()> {
        let timestamp =
            before.as_ref().map_or(record.timestamp, |it| it.timestamp.max(record.timestamp));
        let before = before.map(|it| it.value);
        let value = match &self.add_in_window {
            None => (self.fold.add)(&record.key, &record.value, before),
            Some(add) => add(ctx, record, at(start), before),
        }?;
        ctx.store(windows).put(&record.key, at(start), &Timestamped { value, timestamp })
    }

    /// Adds a record to each of `bounds`, the starts and ends of its windows, that is still open. Returns
    /// whether any was. `closed_to` is stream time minus the windows' delay.
    #[inline]
    fn add_to_open(
        &self,
        ctx: &mut Context<'_, Self>,
        windows: Windows<K, Timestamped<A>>,
        record: &Record<K, V>,
        bounds: impl Iterator<Item = (Millis, Millis)>,
        closed_to: Millis,
    ) -> Result<bool> {
        let mut taken = false;
        for (start, end) in bounds {
            if end > closed_to {
                let before = ctx.store(windows).fetch(&record.key, at(start))?;
                self.add_to_window(ctx, windows, record, start, before)?;
                taken = true;
            } else {
                ctx.count_drop(DropReason::Late);
            }
        }
        Ok(taken)
    }

    /// Adds a record to its pane, if any of its windows is open, and returns whether one was.
    fn add_to_pane(
        &mut self,
        ctx: &mut Context<'_, Self>,
        panes: Windows<K, Timestamped<A>>,
        record: &Record<K, V>,
        hops: Hops,
        clock: Timestamp,
    ) -> Result<bool> {
        let (moment, closed_to) = (time(record.timestamp), time(clock) - self.windowing.delay());
        if moment < closed_to {
            let closed = hops.holding(moment).take_while(|&(_, end)| end <= closed_to);
            let missed = closed.map(|_| ctx.count_drop(DropReason::Late)).count();
            if hops.holding(moment).nth(missed).is_none() {
                return Ok(false);
            }
            // The pane is also a part of the closed windows, whose results must not include the record.
            while let Some(finals) = self.finals.as_mut().filter(|_| missed > 0)
                && !finals.emit(ctx, clock, &record.headers)?
            {}
        }
        let start = hops.round_down(moment, self.pane);
        let before = ctx.store(panes).fetch(&record.key, at(start))?;
        self.add_to_window(ctx, panes, record, start, before).map(|()| true)
    }

    /// Merges the record and the open sessions within `gap` of it into one session. Returns `false` if the
    /// record is late.
    fn add_to_session(
        &self,
        ctx: &mut Context<'_, Self>,
        sessions: Sessions<K, A>,
        record: &Record<K, V>,
        gap: Millis,
        closed_to: Millis,
    ) -> Result<bool> {
        let (key, moment) = (&record.key, record.timestamp);
        let mut near = ctx
            .store(sessions)
            .find(key, at(time(moment) - gap)..=at(time(moment) + gap))
            .collect::<Result<Vec<_>>>()?;
        // Ignore closed sessions. The store can still have them if its retention is longer than the
        // minimum, or while its time is behind the operator's.
        near.retain(|(session, _)| time(session.end) >= closed_to || self.merges_closed_sessions);
        let start = near.iter().map(|(session, _)| session.start).fold(moment, Timestamp::min);
        let end = near.iter().map(|(session, _)| session.end).fold(moment, Timestamp::max);
        if time(end) < closed_to {
            ctx.count_drop(DropReason::Late);
            return Ok(false);
        }
        // Under at-least-once, a crash can leave a session in the store beside the larger one that it was
        // merged into. Its aggregate must not be counted twice.
        let is_absorbed = |it: &Windowed<K>| {
            let within = |other: &Windowed<K>| other.start <= it.start && it.end <= other.end;
            near.iter().filter(|(other, _)| within(other)).count() > 1
        };
        let mut aggregates = near.iter().filter(|(session, _)| !is_absorbed(session));
        let sum = aggregates.try_fold(None, |sum, (_, other)| {
            (self.fold.merge)(key, sum, other.clone()).map(Some)
        })?;
        let sum = (self.fold.add)(key, &record.value, sum)?;

        let mut store = ctx.store(sessions);
        let Some(((last, _), others)) = near.split_last().filter(|_| start != end) else {
            return store.put(key, start, end, &sum).map(|()| true);
        };
        others.iter().try_for_each(|(session, _)| store.delete(key, session.start, session.end))?;
        store.replace(key, (last.start, last.end), (start, end), &sum).map(|()| true)
    }

    /// Emits final results when there is no record: after time has moved, or to continue deferred work.
    fn release(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        let clock = self.clocks.iter().map(|&clock| ctx.time_of(clock)).max();
        self.emit_closed(ctx, clock.unwrap_or(Timestamp::MIN), &Headers::new())
    }

    /// Emits a limited number of the final results that are due, and defers the rest so that the task can
    /// commit in between.
    #[inline]
    fn emit_closed(
        &mut self,
        ctx: &mut Context<'_, Self>,
        clock: Timestamp,
        headers: &Headers,
    ) -> Result<()> {
        if let Some(finals) = &mut self.finals
            && !finals.emit(ctx, clock, headers)?
        {
            ctx.defer(Self::release);
        }
        Ok(())
    }

    /// A lower bound on the timestamps of the final results still to come. The task holds stream time
    /// downstream back to it, so that the results are not late there.
    fn earliest_held(&mut self, ctx: &mut Context<'_, Self>) -> Result<Option<Timestamp>> {
        self.finals.as_ref().map_or(Ok(None), |finals| finals.earliest_held(ctx))
    }
}

impl<K: Data, V: Data, A: Data> Processor for Aggregator<K, V, A> {
    type In = Record<K, V>;
    type Out = Record<Windowed<K>, Update<A>>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        let name = &self.fold.store.name;
        let clock =
            |input| if input == 0 { format!("{name}.time") } else { format!("{name}.time{input}") };
        let idle = if let Emit::OnClose { idle } = self.emit { idle } else { None };
        self.clocks = (0..self.fold.inputs.0)
            .map(|input| ctx.clock(&clock(input), idle))
            .collect::<Result<_>>()?;
        match (self.emit, self.aggregates) {
            (Emit::Updates, AggregateStore::Windows(windows)) => {
                forward_changes(ctx, windows, true)
            }
            (Emit::Updates, AggregateStore::Sessions(sessions)) => {
                ctx.on_change(sessions, |_, ctx, change| {
                    let (end, update) = (
                        change.key.end,
                        Update { new: change.value.new, old: change.value.old, latest: true },
                    );
                    ctx.forward(Record::new(change.key, update, end))
                })
            }
            (Emit::OnClose { .. }, _) => {
                let was_misdated = ctx.was_misdated(self.clocks[0]);
                let panes = match (self.aggregates, &self.windowing.shape) {
                    (AggregateStore::Windows(store), &Shape::Paned(hops)) => Some(Panes {
                        store,
                        hops,
                        keys: self.keys.clone(),
                        merge: self.fold.merge.clone(),
                    }),
                    _ => None,
                };
                let (store, windowing) =
                    ((&**name, self.aggregates, panes), self.windowing.clone());
                self.finals = Some(Finals::new(ctx, store, windowing, was_misdated)?);
                ctx.buffer_by_time(Self::release, Self::earliest_held);
                ctx.defer(Self::release);
                Ok(())
            }
        }
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        // As in Java, only sliding windows drop null values.
        let sliding = matches!(self.windowing.shape, Shape::Sliding { .. });
        let null_value =
            (sliding && (self.fold.is_null)(&record.value)).then_some(DropReason::NullValue);
        if let Some(reason) =
            self.keys.is_null(&record.key).then_some(DropReason::NullKey).or(null_value)
        {
            ctx.count_drop(reason);
            return Ok(());
        }
        let clock = ctx.observe(self.clocks[self.fold.inputs.1(&record.value)], record.timestamp);
        let closed_to = time(clock) - self.windowing.delay();
        // Closed windows are emitted before the record is stored, because the write could expire them.
        self.emit_closed(ctx, clock, &record.headers)?;
        let taken = match (self.aggregates, &self.windowing.shape) {
            (AggregateStore::Windows(windows), Shape::Hopping(hops)) => self.add_to_open(
                ctx,
                windows,
                &record,
                hops.holding(time(record.timestamp)),
                closed_to,
            )?,
            (AggregateStore::Windows(panes), &Shape::Paned(hops)) => {
                self.add_to_pane(ctx, panes, &record, hops, clock)?
            }
            (AggregateStore::Windows(windows), Shape::Custom(rule)) => {
                let own = windows_at(&**rule, record.timestamp)?;
                if own.is_empty() {
                    ctx.count_drop(DropReason::NoWindow);
                    return Ok(());
                }
                let bounds = own.iter().map(|it| (time(it.start), time(it.end)));
                self.add_to_open(ctx, windows, &record, bounds, closed_to)?
            }
            (AggregateStore::Windows(windows), &Shape::Sliding { difference }) => {
                self.add_sliding(ctx, windows, &record, difference, closed_to)?
            }
            (AggregateStore::Sessions(sessions), &Shape::Session { gap }) => {
                self.add_to_session(ctx, sessions, &record, gap, closed_to)?
            }
            _ => unreachable!("the store is chosen by the shape"),
        };
        self.late.filter(|_| !taken).map_or(Ok(()), |late| ctx.forward_to(late, record))
    }
}
