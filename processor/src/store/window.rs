//! The typed API of a window store: `Windows`, the handle that a processor keeps, and `WindowStore`, the open
//! store.
//!
//! The byte store underneath finds a window by its `Slot`: the key, the start, and a `tie` that numbers
//! duplicates and is otherwise 0.

use std::ops::{Bound, RangeBounds, RangeInclusive};

use anyhow::{Context as _, Result};
use millbeck_core::{AsKey, Codec, Serde, Timestamp};
use millbeck_stores::{Blob, KeyRange, Layout, Selection, Shape, Slot, View};

use super::entries::decode_row;
use super::typed::{Typed, Write};
use super::{Cursor, Entries, StorePlan, handle};
use crate::access::{NotAttached, RowKind};

/// A key in a window or a session.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Windowed<K> {
    /// The key.
    pub key: K,
    /// The first moment.
    pub start: Timestamp,
    /// The first moment after a window, or the last moment of a session.
    pub end: Timestamp,
}

impl<K> Windowed<K> {
    /// The same window for another key.
    pub fn with_key<L>(&self, key: L) -> Windowed<L> {
        Windowed { key, start: self.start, end: self.end }
    }
}

handle! {
    /// A processor's handle to a window store, which [`Context::store`](crate::Context::store) opens.
    ///
    /// [`WindowStore`] has an example.
    Windows opens WindowStore
}

impl<K: Send + 'static, V: Send + 'static> RowKind for Windows<K, V> {
    type Key = K;
    type RowKey = Windowed<K>;
    type Value = V;

    fn row_key(serde: &dyn Serde<Item = K>, plan: &StorePlan, bytes: &[u8]) -> Result<Windowed<K>> {
        let start = plan.layout.times(bytes).0;
        let end = match (&plan.grid, plan.layout.shape) {
            (Some(grid), _) => (grid.end_of)(start),
            (None, Shape::Window { size, .. }) => start + size,
            (None, _) => start,
        };
        Ok(Windowed { key: serde.deserialize(&Layout::user_key(bytes))?, start, end })
    }
}

impl<K, V> Windows<K, V> {
    /// A cursor over every key's windows that start within `starts`.
    pub fn cursor(self, starts: impl RangeBounds<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::of_keys(&KeyRange::default(), inclusive(starts)) }
    }

    /// As `cursor`, for one key, which is given encoded.
    #[doc(hidden)]
    pub fn cursor_of(self, key: &[u8], starts: RangeInclusive<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::of_key(key, starts) }
    }

    /// A cursor over the same windows as [`cursor`](Self::cursor), ordered by start and then by key. It
    /// does not have to step over windows outside `starts`. The store needs a [time
    /// index](super::StoreBuilder::with_time_index).
    pub fn by_time(self, starts: impl RangeBounds<Timestamp>) -> Cursor<Self> {
        Cursor { store: self, rest: Selection::by_time(inclusive(starts)) }
    }
}

/// Converts any range of times to an inclusive one.
pub fn inclusive(times: impl RangeBounds<Timestamp>) -> RangeInclusive<Timestamp> {
    let end = |bound: Bound<&Timestamp>, inward: i64, unbounded: i64| match bound {
        Bound::Included(time) => Some(time.as_millis()),
        Bound::Excluded(time) => time.as_millis().checked_add(inward),
        Bound::Unbounded => Some(unbounded),
    };
    let ends = end(times.start_bound(), 1, i64::MIN).zip(end(times.end_bound(), -1, i64::MAX));
    let (from, to) = ends.unwrap_or((1, 0));
    Timestamp::from_millis(from)..=Timestamp::from_millis(to)
}

/// One task's part of a window store: a value for each key and window start.
///
/// A window is retained while its start is less than the retention behind the latest start that was
/// written for any key. After that no read gives it, and a write to it is dropped and counted.
///
/// Scans go by encoded key and then by start, and run backwards with `.rev()`. Duplicates come in
/// the order of their puts.
///
/// Every method can also fail as those of a [`KeyValueStore`](super::KeyValueStore) can.
///
/// ```
/// use std::time::Duration;
/// use millbeck::serdes::{I64, Utf8};
/// use millbeck::{StoreBuilder, TestDriver, Timestamp};
/// # use millbeck::{Context, Processor, Record};
/// # struct Idle;
/// # impl Processor for Idle {
/// #     type In = Record<String, String>;
/// #     type Out = ();
/// #     fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> millbeck::Result<()> { Ok(()) }
/// # }
/// # let mut builder = millbeck::Topology::builder();
///
/// let (size, retention) = (Duration::from_secs(60), Duration::from_secs(300));
/// let store = builder.store(StoreBuilder::window("views", Utf8, I64, size, retention));
/// # let input = builder.source("input", Utf8, Utf8);
/// # let mut node = builder.processor("idle", input);
/// # let _ = (node.attach(&store), node.build(|| Idle));
/// let mut driver = TestDriver::new(&builder.build()?)?;
///
/// let (page, start) = ("home".to_owned(), Timestamp::EPOCH);
/// let mut views = driver.store(&store); // In a processor: `ctx.store(handle)`.
/// views.put(&page, start, &3)?;
/// assert_eq!(views.fetch(&page, start)?, Some(3));
///
/// // A window that starts a whole retention later expires the first one.
/// views.put(&page, start + retention, &1)?;
/// assert_eq!(views.fetch(&page, start)?, None);
/// # millbeck::Result::<()>::Ok(())
/// ```
pub struct WindowStore<'a, K, V>(Typed<'a, K, V>);

millbeck_core::debug_by_name!(WindowStore<'a, K, V>);

impl<K: Send + 'static, V: Send + 'static> WindowStore<'_, K, V> {
    #[inline]
    fn has_duplicates(&self) -> Result<bool> {
        Ok(matches!(self.0.layout()?.shape, Shape::Window { duplicates: true, .. }))
    }

    /// One window's value, by one point lookup. In a store with duplicates it gives the last value that was
    /// put, which takes a seek.
    ///
    /// # Errors
    /// If the key is null or does not encode, or if the stored value does not decode.
    #[inline]
    pub fn fetch(&self, key: impl AsKey<K>, start: Timestamp) -> Result<Option<V>> {
        let key = &*key.as_key();
        if self.has_duplicates()? {
            let last = self.fetch_range(key, start..=start).next_back().transpose()?;
            return Ok(last.map(|(_, value)| value));
        }
        if start < self.0.old_horizon(key)? {
            return Ok(None);
        }
        self.0.read(key, |store, key, _, decode| {
            store.get_slot(View::Latest, Slot { key, time: start, tie: 0 }, decode)
        })
    }

    /// Sets a window's value, or in a store with duplicates adds one. A value that encodes as null deletes
    /// the window; with duplicates, as in Java, it changes nothing.
    ///
    /// # Errors
    /// If the key is null, the key or the value does not encode, or the pair is too large for the
    /// changelog. The store is then unchanged.
    #[inline]
    pub fn put(&mut self, key: impl AsKey<K>, start: Timestamp, value: &V) -> Result<()> {
        let key = &*key.as_key();
        let duplicates = self.has_duplicates()?;
        if start < self.0.old_horizon(key)? {
            self.0.count_expired_write();
            return Ok(());
        }
        self.0.write(key, Some(value), |Write { store, key, value, stamp, .. }| {
            if duplicates {
                store.put_duplicate(key, start, value, stamp)
            } else {
                store.put_slot(Slot { key, time: start, tie: 0 }, value, stamp)
            }
        })
    }

    /// Removes a window, with all its duplicates.
    ///
    /// # Errors
    /// If the key is null, does not encode, or is too large for the changelog.
    pub fn delete(&mut self, key: impl AsKey<K>, start: Timestamp) -> Result<()> {
        let key = &*key.as_key();
        let duplicates = self.has_duplicates()?;
        if start < self.0.old_horizon(key)? {
            return Ok(());
        }
        self.0.write(key, None, |Write { store, key, stamp, .. }| {
            if duplicates {
                store.delete_duplicates(key, start, stamp)
            } else {
                store.put_slot(Slot { key, time: start, tie: 0 }, None, stamp)
            }
        })
    }

    /// The start and the value of each of a key's windows that starts within `starts`.
    pub fn fetch_range(
        &self,
        key: impl AsKey<K>,
        starts: impl RangeBounds<Timestamp>,
    ) -> Entries<'_, Timestamp, V> {
        let key = &*key.as_key();
        let decode = |plan: &StorePlan, key: &[u8], value: &[u8]| {
            let codec: &Codec<K, V> = plan.codec().context(NotAttached)?;
            Ok((plan.layout.times(key).0, codec.value.deserialize(value)?))
        };
        let rows = || Ok(Selection::of_key(&self.0.key(key)?, self.unexpired(key, starts)?));
        self.0.scan(rows(), decode)
    }

    /// Those of `starts` that had not expired in the key's old task, before a rescale.
    #[doc(hidden)]
    #[inline]
    pub fn unexpired(
        &self,
        key: &K,
        starts: impl RangeBounds<Timestamp>,
    ) -> Result<RangeInclusive<Timestamp>> {
        let (from, to) = inclusive(starts).into_inner();
        Ok(from.max(self.0.old_horizon(key)?)..=to)
    }

    /// The windows of a range of keys that start within `starts`. `..` stands for all keys.
    pub fn fetch_keys(
        &self,
        keys: impl RangeBounds<K>,
        starts: impl RangeBounds<Timestamp>,
    ) -> Entries<'_, Windowed<K>, V> {
        let rows = self.0.keys(keys).map(|keys| Selection::of_keys(&keys, inclusive(starts)));
        self.0.scan(rows, decode_row::<Windows<K, V>>)
    }

    /// The values of the windows that start within `starts`, each with its key still encoded. The scan
    /// begins behind the encoded key `after`.
    #[doc(hidden)]
    pub fn fetch_encoded(
        &self,
        after: Option<&[u8]>,
        starts: RangeInclusive<Timestamp>,
    ) -> Entries<'_, Blob, V> {
        let decode = |plan: &StorePlan, key: &[u8], value: &[u8]| {
            let codec: &Codec<K, V> = plan.codec().context(NotAttached)?;
            Ok((Layout::user_key(key), codec.value.deserialize(value)?))
        };
        let keys = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let keys = KeyRange::encoded::<&[u8], _>(keys, |key| Ok(key.to_vec()));
        self.0.scan(keys.map(|keys| Selection::of_keys(&keys, starts)), decode)
    }

    /// Every window that is retained.
    pub fn iter(&self) -> Entries<'_, Windowed<K>, V> {
        self.fetch_keys(.., ..)
    }
}
