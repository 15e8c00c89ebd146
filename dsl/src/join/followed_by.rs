//! The operator that tells whether a record is followed by another in time, or has timed out.
//!
//! Each *first* record that still waits is a timer, which is due once stream time has passed its deadline and
//! the grace. Each *follower* is kept in a window store for as long, since a first record may yet arrive out
//! of order.
//!
//! A follower may have more first records than fit in a `Slice`, the work that is done between two chances to
//! commit. It is then *unfinished*: it is kept among the timers until deferred calls have emitted the rest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use millbeck_core::serdes::Bytes;
use millbeck_core::{DropReason, Record, Timestamp};
use millbeck_processor::store::{StoreBuilder, Timer, Timers, Windows};
use millbeck_processor::task::OperatorClock;
use millbeck_processor::topology::Branch;
use millbeck_processor::{Clock, Context, Processor};

use super::Joined;
use crate::data::{AnySerde, Data, HasKeySerde, HasValueSerde, MaybeSerde, Unknown, encoded};
use crate::graph::Role;
use crate::step::{Slice, step};
use crate::stream::Stream;
use crate::wire::{Held, HeldSerde, Side, SideSerde, first_of, paired};

/// The prefix of an unfinished follower's key among the timers. It sorts last, so that timer fires after those
/// of the follower's first records.
const UNFINISHED: &[u8] = &[0xff];
/// The number of the operator's second output, which carries the records that have timed out.
const TIMED_OUT_OUTLET: usize = 1;
const MILLISECOND: Duration = Duration::from_millis(1);

impl<K: Data, V: Data, KS, VS> Stream<K, V, KS, VS> {
    /// Waits, for each record, for one of `other` that has the same key and a timestamp at most `within`
    /// later. Returns two streams, and each record goes to exactly one of them:
    ///
    /// 1. The records that were followed, each with a follower and at that follower's timestamp. A record is
    ///    emitted as soon as it has a follower. One follower serves all the records that it is in time for.
    /// 2. The records that have timed out, each at its deadline. A record is emitted when stream time has
    ///    passed that deadline and the [grace](Joined::grace). One that arrives later still is dropped and
    ///    counted.
    ///
    /// Records with a null key or value are dropped and counted. The stores are `<name>-waiting`
    /// and `<name>-followers`.
    ///
    /// ```
    /// # use millbeck::{dsl::*, serdes::*, *};
    /// # use std::time::Duration;
    /// # let builder = StreamsBuilder::new();
    /// let minute = Duration::from_secs(60);
    /// let (orders, payments) = (builder.stream("orders", Utf8, Utf8), builder.stream("payments", Utf8, Utf8));
    /// let (_paid, unpaid) = orders.followed_by(&payments, 15 * minute, "payment");
    /// unpaid.to("unpaid");
    ///
    /// # let mut driver = TestDriver::new(&builder.build(Optimization::NONE)?)?;
    /// for (topic, id, minutes) in [("orders", "o1", 1), ("orders", "o2", 2), ("payments", "o1", 16), ("payments", "o2", 18)] {
    ///     let record = Record::new(id.into(), "tea".into(), Timestamp::EPOCH + minutes * minute);
    ///     driver.pipe(&Topic::new(topic, Utf8, Utf8), record)?;
    /// }
    /// let unpaid = driver.read(&Topic::new("unpaid", Utf8, Utf8))?;
    /// assert_eq!(unpaid, [Record::new("o2".into(), "tea".into(), Timestamp::EPOCH + 17 * minute)]);
    /// # millbeck::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn followed_by<W: Data>(
        &self,
        other: &Stream<K, W, impl HasKeySerde, impl HasValueSerde>,
        within: Duration,
        joined: impl Into<Joined>,
    ) -> (Stream<K, (V, W), KS, Unknown>, Self)
    where
        KS: HasKeySerde,
        VS: HasValueSerde,
    {
        let Joined { name, stores, grace } = joined.into();
        self.handle.graph.require_names("a join", &[&name, &stores.name]);
        let firsts = self.partitioned(&format!("{name}-left"));
        let followers =
            other.with_key_serde(self.key.known()).partitioned(&format!("{name}-right"));
        let (keys, values) = (self.key.known(), (self.value.known(), other.value.known()));
        let inputs = [&firsts.handle, &followers.handle];
        let handle = self.handle.graph.add(&name, Role::Stateful, &inputs, move |cx| {
            let (firsts, followers) = (cx.input(0), cx.input(1));
            let firsts = cx
                .processor("-left", firsts)
                .build(step(|ctx, it: Record<K, V>| ctx.forward(it.map_value(Side::Left))));
            let followers = cx
                .processor("-right", followers)
                .build(step(|ctx, it: Record<K, W>| ctx.forward(it.map_value(Side::Right))));
            let rows = SideSerde(
                Arc::new(HeldSerde { value: values.0.clone(), padded: false }),
                values.1.clone(),
            );
            let timers = StoreBuilder::timers(&format!("{}-waiting", stores.name), Bytes, rows);
            let timers = cx.topology.store(stores.apply(timers));
            let wait = within.saturating_add(grace.unwrap_or_default()).saturating_add(MILLISECOND);
            let name = format!("{}-followers", stores.name);
            let store =
                StoreBuilder::window(&name, keys.clone(), values.1.clone(), MILLISECOND, wait);
            // With the store's time committed, a replay after a crash finds the followers that it needs.
            let store =
                cx.topology.store(stores.apply(store.with_record_keys().committing_time(true)));
            let wants_timed_out = cx.is_used(TIMED_OUT_OUTLET);
            let mut node = cx.windowing_processor(firsts.merge(followers));
            let (timed_out, timed_out_records) = wants_timed_out.then(|| node.branch()).unzip();
            let clock_name = format!("{}.time", timers.name());
            let followed =
                node.build_with((&timers, &store), move |(timers, followers)| FollowedBy {
                    timers,
                    followers,
                    keys: keys.clone(),
                    values: values.clone(),
                    within,
                    wait,
                    timed_out,
                    clock_name: clock_name.clone(),
                    clock: OperatorClock::default(),
                });
            cx.output(followed);
            timed_out_records.into_iter().for_each(|records| cx.outlet(TIMED_OUT_OUTLET, records));
        });
        let timed_out = firsts.at(handle.outlet(TIMED_OUT_OUTLET));
        (Stream::new(handle, self.key.clone(), MaybeSerde::NONE, false), timed_out)
    }
}

/// The key of a first record's timer. `number` tells a key's first records with one timestamp apart.
fn timer_key(key: &[u8], time: Timestamp, number: u32) -> Vec<u8> {
    let time = (time.as_millis() ^ i64::MIN).to_be_bytes();
    paired(key, &[&time[..], &number.to_be_bytes()].concat())
}

/// The key of an unfinished follower's timer.
fn unfinished_key(key: &[u8], time: Timestamp) -> Vec<u8> {
    [UNFINISHED, &timer_key(key, time, 0)].concat()
}

/// The record's timestamp in either kind of key.
fn time_in(key: &[u8]) -> Result<Timestamp> {
    let time = key.last_chunk::<12>().and_then(|it| it.first_chunk()).context("it has no time")?;
    Ok(Timestamp::from_millis(i64::from_be_bytes(*time) ^ i64::MIN))
}

/// A timer's value: on the left a first record, with its timestamp and headers, or on the right a follower's
/// value.
type Waiting<V, W> = Side<Held<V>, W>;

/// The processor. It gets first records as `Side::Left`, and followers as `Side::Right`.
struct FollowedBy<K, V, W> {
    timers: Timers<Vec<u8>, Waiting<V, W>>,
    followers: Windows<K, W>,
    keys: AnySerde<K>,
    values: (AnySerde<V>, AnySerde<W>),
    within: Duration,
    /// How long after its record's timestamp a timer is due.
    wait: Duration,
    /// The branch for the records that time out, or `None` if no operator reads them.
    timed_out: Option<Branch<Record<K, V>>>,
    clock_name: String,
    /// The time by which followers expire, and so by which records are late.
    clock: OperatorClock,
}

impl<K: Data, V: Data, W: Data> FollowedBy<K, V, W> {
    /// Shows the operator's clock a record, and tells whether the record is late.
    fn observe_is_late(&self, ctx: &mut Context<'_, Self>, record: &Record<K, ()>) -> Result<bool> {
        ctx.observe(self.clock, record.timestamp);
        let now = ctx.time_for_key(self.clock, &*self.keys, &record.key)?;
        Ok(now.since(record.timestamp) >= self.wait)
    }

    /// Emits a first record with its earliest stored follower, or sets its timer if it has none yet.
    fn take_first(&self, ctx: &mut Context<'_, Self>, first: Record<K, V>) -> Result<()> {
        let time = first.timestamp;
        let follower = ctx
            .store(self.followers)
            .fetch_range(&first.key, time..=time + self.within)
            .next()
            .transpose()?;
        if let Some((at, follower)) = follower {
            return ctx.forward(first.map_value(|value| (value, follower)).with_timestamp(at));
        }
        let key = encoded(&self.keys, &first.key)?;
        let twins = timer_key(&key, time, 0)..=timer_key(&key, time, u32::MAX);
        let last = ctx.store(self.timers).range(twins).next_back().transpose()?;
        let number = last.and_then(|(twin, _)| Some(u32::from_be_bytes(*twin.last_chunk()?) + 1));
        let mut held = Held::like(&first, None);
        held.new = Some(first.value);
        ctx.store(self.timers).set(
            &timer_key(&key, time, number.unwrap_or(0)),
            time + self.wait,
            Side::Left(held),
        )
    }

    /// Stores a follower, and emits the records that it follows.
    fn take_follower(&self, ctx: &mut Context<'_, Self>, follower: Record<K, W>) -> Result<()> {
        let (key, time) = (encoded(&self.keys, &follower.key)?, follower.timestamp);
        ctx.store(self.followers).put(&follower.key, time, &follower.value)?;
        if self.emit_slice(ctx, &follower, |ctx, pair| ctx.forward(pair))? {
            return Ok(());
        }
        ctx.defer(Self::resume);
        let unfinished = Side::Right(follower.value);
        ctx.store(self.timers).set(&unfinished_key(&key, time), time + self.wait, unfinished)
    }

    /// Gives `emit` one slice of the waiting records that `follower` is in time for, each paired with it.
    /// Returns whether none is left.
    fn emit_slice(
        &self,
        ctx: &mut Context<'_, Self>,
        follower: &Record<K, W>,
        emit: impl Fn(&mut Context<'_, Self>, Record<K, (V, W)>) -> Result<()>,
    ) -> Result<bool> {
        let (key, time) = (encoded(&self.keys, &follower.key)?, follower.timestamp);
        let waiting = timer_key(&key, time - self.within, 0)..=timer_key(&key, time, u32::MAX);
        let mut slice = Slice::new(ctx);
        while slice.take(ctx) {
            let first = ctx.store(self.timers).range(waiting.clone()).next().transpose()?;
            let Some((timer_key, timer)) = first else { return Ok(true) };
            ctx.store(self.timers).delete(&timer_key)?;
            if let Side::Left(Held { new: Some(value), headers, .. }) = timer.value {
                let pair = Record::new(follower.key.clone(), (value, follower.value.clone()), time);
                emit(ctx, pair.with_headers(headers))?;
            }
        }
        Ok(false)
    }

    /// Emits the next slice of an unfinished follower's records, if there is such a follower.
    fn resume(&mut self, ctx: &mut Context<'_, Self>, _: Timestamp) -> Result<()> {
        let unfinished = ctx.store(self.timers).prefix(UNFINISHED).next().transpose()?;
        let Some((timer_key, Timer { value: Side::Right(value), .. })) = unfinished else {
            return Ok(());
        };
        ctx.defer(Self::resume);
        let key = self.keys.deserialize(first_of(&timer_key[UNFINISHED.len()..])?)?;
        let follower = Record::new(key, value, time_in(&timer_key)?);
        // With `apart`, a pair that fails and is skipped does not undo the others.
        if self
            .emit_slice(ctx, &follower, |ctx, pair| ctx.apart(|ctx| ctx.forward(pair)).map(drop))?
        {
            ctx.store(self.timers).delete(&timer_key)?;
        }
        Ok(())
    }

    /// Handles a timer that is due. A first record times out, unless an unfinished follower is in time for it.
    /// A follower's own timer emits nothing.
    fn time_out(
        &mut self,
        ctx: &mut Context<'_, Self>,
        timer: Record<Vec<u8>, Waiting<V, W>>,
    ) -> Result<()> {
        let Side::Left(Held { new: Some(value), timestamp, headers, .. }) = timer.value else {
            return Ok(());
        };
        let (key, deadline) = (first_of(&timer.key)?, timestamp + self.within);
        let first = Record::new(self.keys.deserialize(key)?, value, deadline).with_headers(headers);
        let in_time = unfinished_key(key, timestamp)..=unfinished_key(key, deadline);
        let follower = ctx.store(self.timers).range(in_time).next().transpose()?;
        match (follower, self.timed_out) {
            (Some((timer_key, Timer { value: Side::Right(follower), .. })), _) => {
                let pair = first.map_value(|value| (value, follower));
                ctx.forward(pair.with_timestamp(time_in(&timer_key)?))
            }
            (_, Some(timed_out)) => ctx.forward_to(timed_out, first),
            (_, None) => Ok(()),
        }
    }

    /// The earliest timestamp of a result to come. The task holds stream time downstream back to it, so that
    /// the results are not late there.
    fn earliest_result(&mut self, ctx: &mut Context<'_, Self>) -> Result<Option<Timestamp>> {
        // A record that times out has its deadline as its timestamp, which is before its timer by the grace.
        let first = self.timers.by_time(..).next_good(ctx)?;
        let mut earliest = first.map(|(_, timer)| timer.due - (self.wait - self.within));
        for unfinished in ctx.store(self.timers).prefix(UNFINISHED) {
            earliest = earliest.into_iter().chain([time_in(&unfinished?.0)?]).min();
        }
        Ok(earliest)
    }
}

impl<K: Data, V: Data, W: Data> Processor for FollowedBy<K, V, W> {
    type In = Record<K, Side<V, W>>;
    type Out = Record<K, (V, W)>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        self.clock = ctx.clock(&self.clock_name, None)?;
        // The timers release the buffered records, so the passing of time needs no callback of its own.
        ctx.buffer_by_time(|_, _, _| Ok(()), Self::earliest_result);
        // The task may have stopped between two slices.
        ctx.defer(Self::resume);
        ctx.on_timer(self.timers, Clock::Stream, Self::time_out)
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Self::In) -> Result<()> {
        let Record { key, value, timestamp, headers, .. } = record;
        let record = Record::new(key, (), timestamp).with_headers(headers);
        let reason = match value {
            _ if self.keys.is_null(&record.key) => DropReason::NullKey,
            Side::Left(value) if self.values.0.is_null(&value) => DropReason::NullValue,
            Side::Right(value) if self.values.1.is_null(&value) => DropReason::NullValue,
            _ if self.observe_is_late(ctx, &record)? => DropReason::Late,
            Side::Left(value) => return self.take_first(ctx, record.with_value(value)),
            Side::Right(value) => return self.take_follower(ctx, record.with_value(value)),
        };
        ctx.count_drop(reason);
        Ok(())
    }
}
