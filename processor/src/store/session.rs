//! The typed API of a session store: `Sessions`, the handle that a processor keeps, and `SessionStore`, the
//! open store.

use std::ops::RangeBounds;
use std::time::Duration;

use anyhow::{Result, ensure};
use millbeck_core::{AsKey, Serde, Timestamp};
use millbeck_stores::{KeyRange, Layout, Selection, Slot, View};

use super::entries::decode_row;
use super::typed::Typed;
use super::window::inclusive;
use super::{Cursor, Entries, StorePlan, Windowed, handle};
use crate::access::RowKind;

handle! {
    /// A processor's handle to a session store, which [`Context::store`](crate::Context::store) opens.
    ///
    /// [`SessionStore`] has an example.
    Sessions opens SessionStore
}

impl<K: Send + 'static, V: Send + 'static> RowKind for Sessions<K, V> {
    type Key = K;
    type RowKey = Windowed<K>;
    type Value = V;

    fn row_key(serde: &dyn Serde<Item = K>, plan: &StorePlan, bytes: &[u8]) -> Result<Windowed<K>> {
        let (end, start) = plan.layout.times(bytes);
        let key = serde.deserialize(&Layout::user_key(bytes))?;
        Ok(Windowed { key, start: Timestamp::from_millis(start), end })
    }
}

impl<K, V> Sessions<K, V> {
    /// A cursor over every key's sessions that end within `ends`.
    pub fn cursor(self, ends: impl RangeBounds<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::of_keys(&KeyRange::default(), inclusive(ends)) }
    }

    /// A cursor over the same sessions as [`cursor`](Self::cursor), ordered by end, start and key. It does
    /// not have to step over sessions outside `ends`. The store needs a [time
    /// index](super::StoreBuilder::with_time_index).
    pub fn by_time(self, ends: impl RangeBounds<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::by_time(inclusive(ends)) }
    }
}

/// A session's place in the byte store, which orders a key's rows by `time`, and equal times by `tie`.
fn slot(key: &[u8], start: Timestamp, end: Timestamp) -> Slot<'_> {
    Slot { key, time: end, tie: start.as_millis() }
}

/// One task's part of a session store: a value for each key, start and end. The store merges nothing.
///
/// A session is retained while its end is less than the retention behind the latest end that was
/// written for any key. After that no read gives it, and a write to it is dropped and counted.
///
/// Scans go by encoded key, then by end and then by start, and run backwards with `.rev()`.
///
/// Every method can also fail as those of a [`KeyValueStore`](super::KeyValueStore) can.
///
/// ```
/// use std::time::Duration;
/// use millbeck::serdes::{I64, Utf8};
/// use millbeck::{Result, StoreBuilder, TestDriver, Timestamp, Windowed};
/// # use millbeck::{Context, Processor, Record};
/// # struct Idle;
/// # impl Processor for Idle {
/// #     type In = Record<String, String>;
/// #     type Out = ();
/// #     fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> millbeck::Result<()> { Ok(()) }
/// # }
/// # let mut builder = millbeck::Topology::builder();
///
/// let store = builder.store(StoreBuilder::session("visits", Utf8, I64, Duration::from_secs(3600)));
/// # let input = builder.source("input", Utf8, Utf8);
/// # let mut node = builder.processor("idle", input);
/// # let _ = (node.attach(&store), node.build(|| Idle));
/// let mut driver = TestDriver::new(&builder.build()?)?;
///
/// let (alice, at) = ("alice".to_owned(), Timestamp::from_millis);
/// let mut visits = driver.store(&store); // In a processor: `ctx.store(handle)`.
/// visits.put(&alice, at(100), at(200), &3)?;
/// visits.put(&alice, at(900), at(950), &1)?;
///
/// let overlapping = visits.find(&alice, at(150)..=at(500)).collect::<Result<Vec<_>>>()?;
/// assert_eq!(overlapping, [(Windowed { key: alice, start: at(100), end: at(200) }, 3)]);
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct SessionStore<'a, K, V>(Typed<'a, K, V>);

millbeck_core::debug_by_name!(SessionStore<'a, K, V>);

impl<K: Send + 'static, V: Send + 'static> SessionStore<'_, K, V> {
    /// The value of the session with exactly this start and end, by one point lookup.
    ///
    /// # Errors
    /// If the key is null or does not encode, or if the stored value does not decode.
    pub fn fetch(&self, key: impl AsKey<K>, start: Timestamp, end: Timestamp) -> Result<Option<V>> {
        let key = &*key.as_key();
        if end < self.0.old_horizon(key)? {
            return Ok(None);
        }
        self.0.read(key, |store, key, _, decode| {
            store.get_slot(View::Latest, slot(key, start, end), decode)
        })
    }

    /// Sets a session's value. A value that encodes as null removes the session.
    ///
    /// # Errors
    /// If the session ends before it starts, the key is null, the key or the value does not encode, or the
    /// pair is too large for the changelog. The store is then unchanged.
    pub fn put(
        &mut self,
        key: impl AsKey<K>,
        start: Timestamp,
        end: Timestamp,
        value: &V,
    ) -> Result<()> {
        let key = &*key.as_key();
        self.write(key, start, end, Some(value))
    }

    /// Removes a session, if it is there.
    ///
    /// # Errors
    /// If the session ends before it starts, or if the key is null, does not encode, or is too large for
    /// the changelog.
    pub fn delete(&mut self, key: impl AsKey<K>, start: Timestamp, end: Timestamp) -> Result<()> {
        let key = &*key.as_key();
        self.write(key, start, end, None)
    }

    /// Deletes a session that [`find`](Self::find) has given, with the `old` start and end, and puts one with the
    /// `new`, which must span those. It is cheaper than the two calls.
    #[doc(hidden)]
    pub fn replace(
        &mut self,
        key: &K,
        old: (Timestamp, Timestamp),
        new: (Timestamp, Timestamp),
        value: &V,
    ) -> Result<()> {
        self.0.write(key, Some(value), |it| {
            let (from, to) = (slot(it.key, old.0, old.1), slot(it.key, new.0, new.1));
            it.store.move_slot(from, to, it.value, it.stamp)
        })
    }

    fn write(
        &mut self,
        key: &K,
        start: Timestamp,
        end: Timestamp,
        value: Option<&V>,
    ) -> Result<()> {
        ensure!(start <= end, "a session cannot start at {start} and end at {end}");
        // With the least retention, an aggregate still counts a session as open that has expired by just 1 ms.
        if end + Duration::from_millis(1) < self.0.old_horizon(key)? {
            value.inspect(|_| self.0.count_expired_write());
            return Ok(());
        }
        self.0
            .write(key, value, |it| it.store.put_slot(slot(it.key, start, end), it.value, it.stamp))
    }

    /// The key's sessions that overlap `times`. `..` stands for all.
    pub fn find(
        &self,
        key: impl AsKey<K>,
        times: impl RangeBounds<Timestamp>,
    ) -> Entries<'_, Windowed<K>, V> {
        let key = &*key.as_key();
        let (earliest_end, latest_start) = inclusive(times).into_inner();
        let rows = || {
            let ends = inclusive(earliest_end.max(self.0.old_horizon(key)?)..);
            Ok(Selection::of_key(&self.0.key(key)?, ends))
        };
        self.scan(rows(), latest_start)
    }

    /// As [`find`](Self::find), for a range of keys. `..` stands for all keys.
    pub fn find_keys(
        &self,
        keys: impl RangeBounds<K>,
        times: impl RangeBounds<Timestamp>,
    ) -> Entries<'_, Windowed<K>, V> {
        let (earliest_end, latest_start) = inclusive(times).into_inner();
        let ends = inclusive(earliest_end..);
        self.scan(self.0.keys(keys).map(|keys| Selection::of_keys(&keys, ends)), latest_start)
    }

    /// Every session that is retained.
    pub fn iter(&self) -> Entries<'_, Windowed<K>, V> {
        self.scan(Ok(Selection::plain(KeyRange::default())), Timestamp::MAX)
    }

    fn scan(
        &self,
        rows: Result<Selection>,
        latest_start: Timestamp,
    ) -> Entries<'_, Windowed<K>, V> {
        let rows = rows.map(|rows| rows.up_to_tie(latest_start.as_millis()));
        self.0.scan(rows, decode_row::<Sessions<K, V>>)
    }
}
