//! Joins a record that has many partners, one slice of partners at a time. Its *partners* are the other
//! stream's records with the same key, within the join window.
//!
//! The task can commit between two slices, and can restart after that commit. The record is already in its
//! side's store by then, so the committed progress only has to identify the record and say how many of its
//! partners are done.
//!
//! - A `Slice` is a budget of rows and bytes for one portion of a long job. The job defers the rest with
//!   `ctx.defer`, so that the task can commit in between.
//! - A `Kept`, or *memo*, is a number that is committed with the task's offsets.
//! - `ctx.apart` runs work that is not the input record's own. If the work fails and the error policy skips
//!   the error, only that work is undone.
//! - `Millis` is a number of milliseconds. `time` converts a `Timestamp` to it, and `at` converts back.

use anyhow::Result;
use millbeck_core::partitioner::hash_key;
use millbeck_core::{Record, Timestamp};
use millbeck_processor::store::{Cursor, Windows};
use millbeck_processor::{Context, Processor};

use super::StreamJoin;
use crate::data::{Data, Millis, at, encoded, time};
use crate::step::{Kept, Slice};
use crate::wire::Side;

/// The progress of an unfinished record, as three numbers: its timestamp, its identity (see `identity_of`),
/// and how many of its partners are done. Only the first is a time: `Millis` is the type that a `Kept` holds.
type Progress = [Millis; 3];

/// The state of the record whose partners are not all joined yet. A join has at most one such record.
#[derive(Clone)]
pub(in crate::join) struct FanOut<K, L, R> {
    /// The committed `Progress`. The memos are unset when no record is unfinished.
    memos: [Kept; 3],
    /// The record and its cursor as the last slice left them, which saves finding the record again. They
    /// are valid only while the memos equal this `Progress`.
    rest: Option<(Progress, Pairing<K, L, R>)>,
}

impl<K, L, R> Default for FanOut<K, L, R> {
    fn default() -> Self {
        Self { memos: Default::default(), rest: None }
    }
}

/// A record, and a cursor over its remaining partners in the other side's store.
#[derive(Clone)]
struct Pairing<K, L, R> {
    record: Record<K, Side<L, R>>,
    partners: Side<Partners<K, L>, Partners<K, R>>,
}

type Partners<K, V> = Cursor<Windows<K, V>>;

impl<K: Data, L: Data, R: Data> Pairing<K, L, R> {
    /// The next partner, with its timestamp.
    fn next(
        &mut self,
        ctx: &mut Context<'_, impl Processor>,
    ) -> Result<Option<(Timestamp, Side<L, R>)>> {
        Ok(match &mut self.partners {
            Side::Left(rows) => rows.next(ctx)?.map(|(window, it)| (window.start, Side::Left(it))),
            Side::Right(rows) => {
                rows.next(ctx)?.map(|(window, it)| (window.start, Side::Right(it)))
            }
        })
    }
}

impl<K, L, R> FanOut<K, L, R> {
    /// Loads the committed progress of the join named `join`. The memos' names must be short to fit in the
    /// offsets' metadata, so each is a hash of `join` and a letter: `t` for timestamp, `k` for key, `p` for
    /// partners.
    pub fn new(ctx: &mut Context<'_, impl Processor>, join: &str) -> Result<Self> {
        let mut memo = |kind| Kept::briefly_named(ctx, kind, join);
        Ok(Self { memos: [memo('t')?, memo('k')?, memo('p')?], rest: None })
    }

    /// The timestamp of the record that still has partners to be joined, if there is such a record.
    #[inline]
    pub fn time(&self, ctx: &Context<'_, impl Processor>) -> Option<Timestamp> {
        self.memos[0].get(ctx).map(at)
    }
}

impl<K: Data, L: Data, R: Data, J: Data> StreamJoin<K, L, R, J> {
    /// A number by which a record is found again among those with its timestamp: the hash of its key, with
    /// its side in the lowest bit.
    fn identity_of(&self, key: &K, left: bool) -> Result<Millis> {
        Ok(Millis::from(hash_key(&encoded(&self.serdes.0, key)?)) << 1 | Millis::from(left))
    }

    /// Opens a cursor over all the partners of `record`.
    fn pairing_of(
        &self,
        ctx: &mut Context<'_, Self>,
        record: Record<K, Side<L, R>>,
    ) -> Result<Pairing<K, L, R>> {
        let (key, times) = (encoded(&self.serdes.0, &record.key)?, self.span_of(&record));
        let partners = match record.value {
            Side::Left(_) => {
                let times = ctx.store(self.stores.1).unexpired(&record.key, times)?;
                Side::Right(self.stores.1.cursor_of(&key, times))
            }
            Side::Right(_) => {
                let times = ctx.store(self.stores.0).unexpired(&record.key, times)?;
                Side::Left(self.stores.0.cursor_of(&key, times))
            }
        };
        Ok(Pairing { record, partners })
    }

    /// Pairs a record that has just been stored with the first slice of its partners.
    pub(super) fn begin_pairing(
        &mut self,
        ctx: &mut Context<'_, Self>,
        record: Record<K, Side<L, R>>,
    ) -> Result<()> {
        let (key, timestamp) = (&record.key, record.timestamp);
        let is_stored = match record.value {
            Side::Left(_) => ctx.store(self.stores.0).fetch(key, timestamp)?.is_some(),
            Side::Right(_) => ctx.store(self.stores.1).fetch(key, timestamp)?.is_some(),
        };
        let identity = self.identity_of(key, record.value.is_left())?;
        let (mut pairing, mut slice, mut done) =
            (self.pairing_of(ctx, record)?, Slice::new(ctx), 0);
        // A record that was too late to be stored could not be found again after a restart, so all its
        // partners are joined now.
        while slice.take(ctx) || !is_stored {
            let Some(partner) = pairing.next(ctx)? else { return Ok(()) };
            self.pair(ctx, &pairing.record, &partner)?;
            done += 1;
        }
        self.put_off(ctx, [time(timestamp), identity, done], pairing);
        Ok(())
    }

    /// Saves the progress, and schedules the next slice. Until then, nothing expires from the stores.
    fn put_off(
        &mut self,
        ctx: &mut Context<'_, Self>,
        progress: Progress,
        pairing: Pairing<K, L, R>,
    ) {
        self.fan_out.memos.iter().zip(progress).for_each(|(memo, number)| memo.set(ctx, number));
        self.fan_out.rest = Some((progress, pairing));
        ctx.hold_expiry();
        ctx.defer(Self::resume);
    }

    /// Joins the next slice of partners, if a record has any left.
    pub(super) fn resume_pairing(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        let memos = self.fan_out.memos;
        let [Some(moment), Some(identity), Some(mut done)] = memos.map(|it| it.get(ctx)) else {
            return Ok(());
        };
        memos.iter().for_each(|memo| memo.clear(ctx));
        let rest =
            self.fan_out.rest.take().filter(|(progress, _)| *progress == [moment, identity, done]);
        let found = match rest {
            Some((_, pairing)) => Some(pairing),
            None => self.find_again(ctx, [moment, identity, done])?,
        };
        let (Some(mut pairing), mut slice) = (found, Slice::new(ctx)) else { return Ok(()) };
        while slice.take(ctx) {
            let Some(partner) = pairing.next(ctx)? else { return Ok(()) };
            ctx.apart(|ctx| self.pair(ctx, &pairing.record, &partner))?;
            done += 1;
        }
        self.put_off(ctx, [moment, identity, done], pairing);
        Ok(())
    }

    /// Finds the unfinished record in its store, and skips the partners that are done. The record is the
    /// last one that was stored for its key and timestamp. Its headers are lost, since the store does not
    /// keep them.
    fn find_again(
        &self,
        ctx: &mut Context<'_, Self>,
        [moment, identity, done]: Progress,
    ) -> Result<Option<Pairing<K, L, R>>> {
        let (timestamp, left) = (at(moment), identity & 1 == 1);
        let is_it = |key: &K| self.identity_of(key, left).is_ok_and(|it| it == identity);
        let found = if left {
            last_stored(ctx, self.stores.0, timestamp, is_it)?
                .map(|(key, it)| (key, Side::Left(it)))
        } else {
            last_stored(ctx, self.stores.1, timestamp, is_it)?
                .map(|(key, it)| (key, Side::Right(it)))
        };
        let Some((key, value)) = found else { return Ok(None) };
        let mut pairing = self.pairing_of(ctx, Record::new(key, value, timestamp))?;
        (0..done).try_for_each(|_| pairing.next(ctx).map(drop))?;
        Ok(Some(pairing))
    }
}

/// The last record in `store` that has this timestamp and a key that `is_it` accepts.
fn last_stored<K: Data, V: Data>(
    ctx: &mut Context<'_, impl Processor>,
    store: Windows<K, V>,
    timestamp: Timestamp,
    is_it: impl Fn(&K) -> bool,
) -> Result<Option<(K, V)>> {
    let store = ctx.store(store);
    let mut rows = store.fetch_keys(.., timestamp..=timestamp).rev();
    let found = rows.find(|row| row.as_ref().map_or(true, |(window, _)| is_it(&window.key)));
    Ok(found.transpose()?.map(|(window, value)| (window.key, value)))
}
