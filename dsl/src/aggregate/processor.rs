//! The processor of a windowed aggregate.

use std::time::Duration;

use anyhow::Result;
use millbeck_core::{DropReason, Headers, Record, Timestamp};
use millbeck_processor::store::{Sessions, Timestamped, Windowed, Windows};
use millbeck_processor::topology::Branch;
use millbeck_processor::{Context, Every, Processor};

use super::Fold;
use super::windows::{Shape, Windowing};
use crate::data::{AnySerde, Data, Millis, at, span, time};
use crate::step::Kept;
use crate::table::{Row, Update, forward_changes};

/// How often an operator that closes windows by the wall clock looks at it, at the least and at the most.
const IDLE_CHECKS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));

#[derive(Clone, Copy)]
pub(super) enum Emit {
    Updates,
    OnClose { idle: Option<Duration> },
}

pub(super) enum Sums<K, A> {
    Windows(Windows<K, Timestamped<A>>),
    Sessions(Sessions<K, A>),
}

impl<K, A> Clone for Sums<K, A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, A> Copy for Sums<K, A> {}

#[derive(Clone)]
pub(super) struct Aggregator<K, V, A> {
    pub fold: Fold<K, V, A>,
    keys: AnySerde<K>,
    windowing: Windowing,
    emit: Emit,
    sums: Sums<K, A>,
    late: Option<Branch<Record<K, V>>>,
    /// As in Java, each input of a cogroup has its own.
    clocks: Vec<Kept>,
    /// The closing time up to which final results have been given.
    emitted: Kept,
    /// The wall clock and the operator's own when the last record came, or it started.
    last_heard: (Timestamp, Option<Millis>),
}

impl<K: Data, V: Data, A: Data> Aggregator<K, V, A> {
    pub fn new(
        fold: Fold<K, V, A>,
        keys: AnySerde<K>,
        windowing: Windowing,
        emit: Emit,
        sums: Sums<K, A>,
        late: Option<Branch<Record<K, V>>>,
    ) -> Self {
        let (clocks, emitted, last_heard) = Default::default();
        Self { fold, keys, windowing, emit, sums, late, clocks, emitted, last_heard }
    }

    /// Adds a record to what a window had, and writes the window.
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
        let value = (self.fold.add)(&record.key, &record.value, before.map(|it| it.value))?;
        ctx.store(windows).put(&record.key, at(start), &Timestamped { value, timestamp })
    }

    /// Like the two for the other shapes, it tells whether any window was open for the record.
    fn add_hopping(
        &self,
        ctx: &mut Context<'_, Self>,
        windows: Windows<K, Timestamped<A>>,
        record: &Record<K, V>,
        (size, advance): (Millis, Millis),
        closed_to: Millis,
    ) -> Result<bool> {
        let (moment, mut taken) = (time(record.timestamp), false);
        let mut start = (moment - size + advance).max(0) / advance * advance;
        while start <= moment {
            if start + size > closed_to {
                let before = ctx.store(windows).fetch(&record.key, at(start))?;
                self.add_to_window(ctx, windows, record, start, before)?;
                taken = true;
            } else {
                ctx.count_drop(DropReason::Late);
            }
            start += advance;
        }
        Ok(taken)
    }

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
        if let Emit::OnClose { idle: Some(_) } = self.emit {
            // The wall clock closes sessions without moving the store's time, which would hide them.
            near.retain(|(session, _)| time(session.end) >= closed_to);
        }
        let start = near.iter().map(|(session, _)| session.start).fold(moment, Timestamp::min);
        let end = near.iter().map(|(session, _)| session.end).fold(moment, Timestamp::max);
        if time(end) < closed_to {
            ctx.count_drop(DropReason::Late);
            return Ok(false);
        }
        // At least once, a crash can leave a session beside the one that it was merged into.
        let is_absorbed = |it: &Windowed<K>| {
            let within = |other: &Windowed<K>| other.start <= it.start && it.end <= other.end;
            near.iter().filter(|(other, _)| within(other)).count() > 1
        };
        let mut sums = near.iter().filter(|(session, _)| !is_absorbed(session));
        let sum = sums.try_fold(None, |sum, (_, other)| {
            (self.fold.merge)(key, sum, other.clone()).map(Some)
        })?;
        let sum = (self.fold.add)(key, &record.value, sum)?;

        let mut store = ctx.store(sessions);
        for (session, _) in near.iter().filter(|_| start != end) {
            store.delete(key, session.start, session.end)?;
        }
        // Java's results have the removals first, so a refused put has to undo them.
        store.put(key, start, end, &sum).or_else(|refusal| {
            near.iter().try_for_each(|(old, sum)| store.put(key, old.start, old.end, sum))?;
            Err(refusal)
        })?;
        Ok(true)
    }

    /// Gives the results of the windows that have closed. It comes before the write that could expire them.
    fn emit_closed(
        &mut self,
        ctx: &mut Context<'_, Self>,
        closed_to: Millis,
        headers: &Headers,
    ) -> Result<()> {
        // The latest start, or for sessions the latest end, of what is closed at such a time.
        let last_closed = |closed_to: Millis| match self.windowing.shape {
            Shape::Hopping { size, advance } => (closed_to - size).div_euclid(advance) * advance,
            Shape::Sliding { difference } => closed_to - difference - 1,
            Shape::Session { .. } => closed_to - 1,
        };
        let (from, to) =
            (self.emitted.get(ctx).map_or(0, |it| last_closed(it) + 1), last_closed(closed_to));
        if from > to {
            return Ok(());
        }
        self.emitted.set(ctx, closed_to);
        let result = |window, sum, timestamp| {
            Record::new(window, Update::to(Some(sum)), timestamp).with_headers(headers.clone())
        };
        match self.sums {
            Sums::Windows(windows) => {
                let mut closed = windows.by_time(at(from)..=at(to));
                while let Some((window, sum)) = closed.next(ctx)? {
                    ctx.forward(result(window, sum.value, sum.timestamp))?;
                }
            }
            Sums::Sessions(sessions) => {
                let mut closed = sessions.by_time(at(from)..=at(to));
                while let Some((session, sum)) = closed.next(ctx)? {
                    let end = session.end;
                    ctx.forward(result(session, sum, end))?;
                }
            }
        }
        Ok(())
    }

    fn close_if_idle(&mut self, ctx: &mut Context<'_, Self>, now: Timestamp) -> Result<()> {
        let (Emit::OnClose { idle: Some(idle) }, (heard, Some(clock))) =
            (self.emit, self.last_heard)
        else {
            return Ok(());
        };
        if !ctx.is_caught_up() {
            self.last_heard = (now, self.clocks[0].get(ctx));
            return Ok(());
        }
        if now.since(heard) < idle {
            return Ok(());
        }
        let clock = self.clocks[0].advance(ctx, at(clock + span(now.since(heard))));
        self.emit_closed(ctx, clock - self.windowing.delay(), &Headers::new())
    }
}

impl<K: Data, V: Data, A: Data> Processor for Aggregator<K, V, A> {
    type In = Record<K, V>;
    type Out = Record<Windowed<K>, Update<A>>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        let name = &self.fold.store.name;
        let clock =
            |input| if input == 0 { format!("{name}.time") } else { format!("{name}.time{input}") };
        self.clocks = (0..self.fold.inputs.0)
            .map(|input| Kept::named(ctx, &clock(input)))
            .collect::<Result<_>>()?;
        self.last_heard = (ctx.wall_clock(), self.clocks[0].get(ctx));
        match (self.emit, self.sums) {
            (Emit::Updates, Sums::Windows(windows)) => forward_changes(ctx, windows, true),
            (Emit::Updates, Sums::Sessions(sessions)) => {
                ctx.on_change(sessions, |_, ctx, change| {
                    let (end, update) = (
                        change.key.end,
                        Update { new: change.value.new, old: change.value.old, latest: true },
                    );
                    ctx.forward(Record::new(change.key, update, end))
                })
            }
            (Emit::OnClose { idle }, _) => {
                // Under the name that Java gives it.
                self.emitted = Kept::named(ctx, name)?;
                let every =
                    idle.map(|idle| Every::wall_clock(idle.clamp(IDLE_CHECKS.0, IDLE_CHECKS.1)));
                every.map_or(Ok(()), |every| ctx.schedule(every, Self::close_if_idle).map(drop))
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
        let clock = self.clocks[self.fold.inputs.1(&record.value)].advance(ctx, record.timestamp);
        let closed_to = clock - self.windowing.delay();
        if let Emit::OnClose { .. } = self.emit {
            self.last_heard = (ctx.wall_clock(), Some(clock));
            self.emit_closed(ctx, closed_to, &record.headers)?;
        }
        let taken = match (self.sums, self.windowing.shape) {
            (Sums::Windows(windows), Shape::Hopping { size, advance }) => {
                self.add_hopping(ctx, windows, &record, (size, advance), closed_to)?
            }
            (Sums::Windows(windows), Shape::Sliding { difference }) => {
                self.add_sliding(ctx, windows, &record, difference, closed_to)?
            }
            (Sums::Sessions(sessions), Shape::Session { gap }) => {
                self.add_to_session(ctx, sessions, &record, gap, closed_to)?
            }
            _ => unreachable!("the store is chosen by the shape"),
        };
        self.late.filter(|_| !taken).map_or(Ok(()), |late| ctx.forward_to(late, record))
    }
}
