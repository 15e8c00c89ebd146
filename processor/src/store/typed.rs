//! The code that all typed store views, such as `KeyValueStore`, share. It encodes keys and values, calls
//! the underlying `ByteStore`, and decodes what that returns.

use std::ops::RangeBounds;

use anyhow::{Context as _, Result, bail, ensure};
use millbeck_core::{Codec, Error, Timestamp};
use millbeck_stores::{ByteStore, KeyRange, Layout, Now, Stamp};

use crate::access::{Access, Held, NotAttached};
use crate::output::check_size;

/// The largest key and value together in a store with no changelog.
const MAX_UNLOGGED_BYTES: usize = 1 << 30;

/// An encoded write, and what the byte store needs to make it.
pub(super) struct Write<'a> {
    pub store: &'a mut ByteStore,
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    pub stamp: &'a Stamp,
    pub now: Now,
}

/// An open store with its serdes. It holds `None` if the store is not attached to this node, and then every
/// use fails with `NotAttached`.
pub(super) struct Typed<'a, K, V>(Option<(&'a Codec<K, V>, Access<'a>)>);

impl<'a, K: Send + 'static, V: Send + 'static> Typed<'a, K, V> {
    #[inline]
    pub fn new(access: Option<Access<'a>>) -> Self {
        Self(access.and_then(|access| Some((access.codec().downcast_ref()?, access))))
    }

    #[inline]
    fn parts(&self) -> Result<(&Codec<K, V>, &Access<'a>)> {
        self.0.as_ref().map(|(codec, access)| (*codec, access)).context(NotAttached)
    }

    pub fn access(&self) -> Result<&Access<'a>> {
        Ok(self.parts()?.1)
    }

    #[inline]
    pub fn layout(&self) -> Result<&Layout> {
        Ok(&self.parts()?.1.plan.layout)
    }

    pub fn is_null(&self, value: &V) -> Result<bool> {
        Ok(self.parts()?.0.value.is_null(value))
    }

    /// Runs `find` with the encoded key and the function that decodes a value.
    #[inline]
    pub fn read<T>(
        &self,
        key: &K,
        find: impl FnOnce(
            &ByteStore,
            &[u8],
            Now,
            &dyn Fn(&[u8]) -> Result<V>,
        ) -> Result<Option<Result<T>>, Error>,
    ) -> Result<Option<T>> {
        let (codec, access) = self.parts()?;
        let [buffer, _] = &mut *access.tools.buffers.borrow_mut();
        let key = codec.encode_store_key(key, buffer)?;
        access.check_key(&*codec.key, key, false)?;
        let decode = |bytes: &[u8]| codec.value.deserialize(bytes);
        let found = access.read(|store| find(store, key, access.now, &decode))?;
        found.transpose().map_err(|cause| access.undecodable(cause))
    }

    /// Encodes a write and, unless it is too large, calls `apply` to make it.
    #[inline]
    pub fn write<T>(
        &mut self,
        key: &K,
        value: Option<&V>,
        apply: impl FnOnce(Write<'_>) -> Result<T, Error>,
    ) -> Result<T> {
        let (codec, access) = self.0.as_mut().context(NotAttached)?;
        let [key_buffer, value_buffer] = &mut *access.tools.buffers.borrow_mut();
        let key = codec.encode_store_key(key, key_buffer)?;
        access.check_key(&*codec.key, key, true)?;
        let Held::Own(store) = &mut access.held else { bail!("a global store is read-only") };
        let value =
            value.map(|value| codec.encode_value(value, value_buffer)).transpose()?.flatten();
        let size = store.spec().logged_size(key, value);
        match store.spec().changelog() {
            Some(changelog) => check_size(size, &changelog.topic, access.tools.max_record_bytes)?,
            None => ensure!(
                size <= MAX_UNLOGGED_BYTES,
                "{size} bytes are too many for one row of a store: the limit is {MAX_UNLOGGED_BYTES}"
            ),
        }
        if let Some(value) = value.filter(|_| access.tools.floors.key_hash.is_some()) {
            access.tools.overdue_timers.note_write(
                &access.tools.floors,
                access.plan.id,
                key,
                value,
            );
        }
        let outcome = apply(Write { store, key, value, stamp: access.stamp, now: access.now });
        outcome.map_err(|error| access.fault(error))
    }

    /// The earliest time of a window or a session that `key`'s old task still retained, before a rescale. The store
    /// itself may retain earlier ones for other keys. `MIN` in most tasks.
    #[inline]
    pub fn old_horizon(&self, key: &K) -> Result<Timestamp> {
        let Access { plan, tools, .. } = self.access()?;
        if tools.floors.is_empty() {
            return Ok(Timestamp::MIN);
        }
        let floor = tools.floors.store_time(plan, &self.bound(key)?);
        Ok(floor.map_or(Timestamp::MIN, |time| plan.layout.horizon_at(time)))
    }

    /// Counts a write that is dropped for being before the [`old_horizon`](Self::old_horizon).
    #[cold]
    pub fn count_expired_write(&mut self) {
        if let Some((_, Access { held: Held::Own(store), .. })) = &mut self.0 {
            store.count_expired_write();
        }
    }

    /// Encodes a key for a scan and, if the record is sampled, checks how the key is partitioned.
    pub fn key(&self, key: &K) -> Result<Vec<u8>> {
        let (bytes, (codec, access)) = (self.bound(key)?, self.parts()?);
        access.check_key(&*codec.key, &bytes, false)?;
        Ok(bytes)
    }

    /// Encodes one end of a range. Its partitioning is not checked, since it need not be a key of this
    /// task.
    fn bound(&self, key: &K) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.parts()?.0.encode_store_key(key, &mut bytes)?;
        Ok(bytes)
    }

    pub fn keys(&self, range: impl RangeBounds<K>) -> Result<KeyRange> {
        KeyRange::encoded(range, |key| self.bound(key))
    }
}
