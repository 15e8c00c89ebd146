//! The processor of a join of two streams. It stores each record in its side's window store, and joins it
//! to its *partners*: the other side's records with the same key within the join window.
//!
//! Each child module has one part of the processor's state, with the methods that work on it: `fan_out` for
//! records with many partners, and `unmatched` for records with none.
//!
//! - A `Slice` is a budget of rows and bytes for one portion of a long job. The job defers the rest with
//!   `ctx.defer`, so that the task can commit in between.
//! - `Millis` is a number of milliseconds. `time` converts a `Timestamp` to it, and `at` converts back.

mod fan_out;
mod unmatched;

use std::sync::Arc;

use anyhow::Result;
use millbeck_core::{DropReason, Headers, Record, Timestamp};
use millbeck_processor::store::Windows;
use millbeck_processor::{Context, Processor};

use self::fan_out::FanOut;
pub(super) use self::unmatched::Unmatched;
use super::JoinWindows;
use crate::data::{AnySerde, Data, Millis, at, encoded, time};
use crate::wire::Side;

/// A record with more partners than this is joined to them in slices.
const FEW_PARTNERS: usize = 64;

/// The user's joiner, adapted to every kind of join. It returns `None` if a side that it needs is missing.
pub(super) type Joiner<K, L, R, J> =
    Arc<dyn Fn(&K, Option<&L>, Option<&R>) -> Result<Option<J>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Inner,
    Left,
    Outer,
}

impl Kind {
    /// Whether a record of the given side gives a result even if it has no partner.
    fn keeps(self, left: bool) -> bool {
        self == Self::Outer || (self == Self::Left && left)
    }
}

/// The processor of both sides of a join. `L` and `R` are the sides' values, and `J` is the result's.
#[derive(Clone)]
pub(super) struct StreamJoin<K, L, R, J> {
    /// The name of the left store, under which the join commits its progress.
    pub name: String,
    pub kind: Kind,
    pub windows: JoinWindows,
    /// The serdes of the keys, the left values and the right values.
    pub serdes: (AnySerde<K>, AnySerde<L>, AnySerde<R>),
    pub join: Joiner<K, L, R, J>,
    /// The window stores of the left and the right side.
    pub stores: (Windows<K, L>, Windows<K, R>),
    /// Whether this is a self-join whose sides share one store. The left side has then stored each record
    /// before the right side gets it.
    pub single_store: bool,
    /// The records that are waiting for a partner. An inner join has none.
    pub unmatched: Option<Unmatched<L, R>>,
    pub fan_out: FanOut<K, L, R>,
}

impl<K: Data, L: Data, R: Data, J: Data> StreamJoin<K, L, R, J> {
    /// How far back and how far ahead in time a record of the given side looks for partners.
    fn reach(&self, left: bool) -> (Millis, Millis) {
        let JoinWindows { before, after, .. } = self.windows;
        if left { (before, after) } else { (after, before) }
    }

    /// Whether a record of the given side at `moment` can still get a partner at the stream time `now`.
    pub fn is_open(&self, moment: Millis, left: bool, now: Millis) -> bool {
        moment + self.reach(left).1 + self.windows.grace >= now
    }

    /// The range of timestamps that the record's partners can have.
    pub fn span_of(&self, record: &Record<K, Side<L, R>>) -> std::ops::RangeInclusive<Timestamp> {
        let (moment, (back, ahead)) = (time(record.timestamp), self.reach(record.value.is_left()));
        at(moment - back)..=at(moment + ahead)
    }

    /// Calls the joiner with one or both `sides`, given in either order, and forwards its result if it has
    /// one.
    pub fn emit(
        &self,
        ctx: &mut Context<'_, Self>,
        key: &K,
        sides: [Option<&Side<L, R>>; 2],
        (timestamp, headers): (Timestamp, &Headers),
    ) -> Result<()> {
        let (mut left, mut right) = (None, None);
        sides.into_iter().flatten().for_each(|side| match side {
            Side::Left(value) => left = Some(value),
            Side::Right(value) => right = Some(value),
        });
        let Some(joined) = (self.join)(key, left, right)? else { return Ok(()) };
        ctx.forward(Record::new(key.clone(), joined, timestamp).with_headers(headers.clone()))
    }

    /// Emits the result of a record and one of its partners, and removes the partner from the unmatched
    /// records.
    pub fn pair(
        &self,
        ctx: &mut Context<'_, Self>,
        Record { key, value, timestamp, headers, .. }: &Record<K, Side<L, R>>,
        (other_time, other): &(Timestamp, Side<L, R>),
    ) -> Result<()> {
        if let Some(unmatched) =
            self.unmatched.as_ref().filter(|_| self.kind.keeps(other.is_left()))
        {
            unmatched.remove(ctx, *other_time, other.is_left(), &encoded(&self.serdes.0, key)?)?;
        }
        self.emit(ctx, key, [Some(value), Some(other)], (*other_time.max(timestamp), headers))
    }

    /// The record's partners, up to one more than [`FEW_PARTNERS`], which is enough to tell if there are
    /// many.
    fn first_partners(
        &self,
        ctx: &mut Context<'_, Self>,
        record: &Record<K, Side<L, R>>,
    ) -> Result<Vec<(Timestamp, Side<L, R>)>> {
        let (key, times) = (&record.key, self.span_of(record));
        if record.value.is_left() {
            let store = ctx.store(self.stores.1);
            let rows = store.fetch_range(key, times).take(FEW_PARTNERS + 1);
            rows.map(|row| row.map(|(at, it)| (at, Side::Right(it)))).collect()
        } else {
            let store = ctx.store(self.stores.0);
            let rows = store.fetch_range(key, times).take(FEW_PARTNERS + 1);
            rows.map(|row| row.map(|(at, it)| (at, Side::Left(it)))).collect()
        }
    }

    /// Does one slice of the deferred work: an unfinished record's partners, and then the unmatched records
    /// whose windows have closed. The task calls this when it has been deferred, and when stream time has
    /// moved without a record.
    pub fn resume(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        self.resume_pairing(ctx)?;
        self.emit_unmatched(ctx, &Headers::new())
    }

    /// The earliest timestamp of the unmatched records and the unfinished record. The task holds stream time
    /// downstream back to it, so that the results are not late there.
    fn earliest_held(&mut self, ctx: &mut Context<'_, Self>) -> Result<Option<Timestamp>> {
        let unmatched = self.unmatched.as_ref().map(|it| it.earliest_held(ctx)).transpose()?;
        Ok(unmatched.flatten().into_iter().chain(self.fan_out.time(ctx)).min())
    }
}

impl<K: Data, L: Data, R: Data, J: Data> Processor for StreamJoin<K, L, R, J> {
    type In = Record<K, Side<L, R>>;
    type Out = Record<K, J>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        self.fan_out = FanOut::new(ctx, &self.name)?;
        let was_cut_short = self.unmatched.as_mut().map(|it| it.init(ctx)).transpose()?;
        ctx.buffer_by_time(Self::resume, Self::earliest_held);
        if was_cut_short == Some(true) || self.fan_out.time(ctx).is_some() {
            ctx.defer(Self::resume);
        }
        Ok(())
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        // Finish the previous record first. One input record can send several records here, and deferred
        // work does not run between them.
        while self.fan_out.time(ctx).is_some() {
            self.resume_pairing(ctx)?;
        }
        let Record { key, value, timestamp, headers, .. } = &record;
        let (left, moment) = (value.is_left(), time(*timestamp));
        let now =
            self.unmatched.as_ref().map_or(moment, |it| time(ctx.observe(it.clock, *timestamp)));
        let null_value = match value {
            Side::Left(value) => self.serdes.1.is_null(value),
            Side::Right(value) => self.serdes.2.is_null(value),
        };
        if null_value || self.serdes.0.is_null(key) {
            if !null_value && self.kind.keeps(left) {
                return self.emit(ctx, key, [Some(value), None], (*timestamp, headers));
            }
            ctx.count_drop(if null_value { DropReason::NullValue } else { DropReason::NullKey });
            return Ok(());
        }
        let own_time =
            self.unmatched.as_ref().map(|it| ctx.time_for_key(it.clock, &*self.serdes.0, key));
        let own_time = own_time.transpose()?.map_or(now, time);
        if moment >= own_time && self.is_scan_due(ctx, left, now) {
            self.emit_unmatched(ctx, headers)?;
        }

        let partners = self.first_partners(ctx, &record)?;
        match value {
            Side::Left(value) => ctx.store(self.stores.0).put(key, *timestamp, value)?,
            Side::Right(_) if self.single_store => {}
            Side::Right(value) => ctx.store(self.stores.1).put(key, *timestamp, value)?,
        }
        if partners.len() > FEW_PARTNERS {
            return self.begin_pairing(ctx, record);
        }
        if !(partners.is_empty() && self.kind.keeps(left)) {
            return partners.iter().try_for_each(|partner| self.pair(ctx, &record, partner));
        }
        // Java's fault is to leave the grace period out when it decides whether a new record should wait.
        let forgone = if self.windows.repeats_java_faults { self.windows.grace } else { 0 };
        match self.unmatched.as_ref().filter(|_| self.is_open(moment - forgone, left, own_time)) {
            Some(unmatched) => {
                unmatched.add(ctx, *timestamp, &encoded(&self.serdes.0, key)?, value)
            }
            None => self.emit(ctx, key, [Some(value), None], (*timestamp, headers)),
        }
    }
}
