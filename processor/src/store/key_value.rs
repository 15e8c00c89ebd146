use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use anyhow::{Context as _, Result};
use millbeck_core::{Codec, Error, RawRecord};
use millbeck_stores::{Blob, KeyRange, Scan, View};

use super::{Access, NOT_ATTACHED, StoreKind};
use crate::task::output::check_size;
use crate::topology::Id;
use crate::{Context, Processor};

/// A processor's handle to a key-value store, which [`Context::store`] opens.
pub struct KeyValue<K, V>(Id, PhantomData<fn() -> (K, V)>);

impl<K: Send + 'static, V: Send + 'static> StoreKind for KeyValue<K, V> {
    type View<'a> = KeyValueStore<'a, K, V>;

    fn handle(id: Id) -> Self {
        Self(id, PhantomData)
    }

    fn id(self) -> Id {
        self.0
    }

    #[inline]
    fn view(access: Option<Access<'_>>) -> KeyValueStore<'_, K, V> {
        KeyValueStore(access.and_then(|access| Some((access.codec.downcast_ref()?, access))))
    }
}

impl<K, V> KeyValue<K, V> {
    /// A scan of the whole store that borrows nothing, so the loop around it can write and forward.
    pub fn cursor(self) -> Cursor<K, V> {
        Cursor { store: self, rest: KeyRange::ALL }
    }
}

impl<K, V> Clone for KeyValue<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for KeyValue<K, V> {}

impl<K, V> std::fmt::Debug for KeyValue<K, V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeyValue").finish_non_exhaustive()
    }
}

/// A key's value after and before a change. `None` means that the key is absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change<V> {
    /// The value now.
    pub new: Option<V>,
    /// The value at the previous change that was handed on.
    pub old: Option<V>,
}

/// One task's part of a key-value store. Reads see the task's own writes at once; those commit
/// with the record that made them, or not at all.
///
/// Scans follow the byte order of encoded keys, in which negative numbers come last.
pub struct KeyValueStore<'a, K, V>(Option<(&'a Codec<K, V>, Access<'a>)>);

impl<K: Send + 'static, V: Send + 'static> KeyValueStore<'_, K, V> {
    #[inline]
    fn parts(&self) -> Result<(&Codec<K, V>, &Access<'_>)> {
        self.0.as_ref().map(|(codec, access)| (*codec, access)).context(NOT_ATTACHED)
    }

    /// The key's value, if it has one.
    #[inline]
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let (codec, access) = self.parts()?;
        let [buffer, _] = &mut *access.buffers.borrow_mut();
        let key = encode_key(codec, key, buffer)?;
        let found = access.bytes.get(View::Latest, key, |bytes| codec.value.deserialize(bytes));
        found.map_err(|error| access.fault(error))?.transpose().with_context(|| undecodable(access))
    }

    /// Sets the key's value. A value that encodes as null deletes the key.
    ///
    /// Fails, and changes nothing, if the key is null or the pair is too large for the changelog.
    #[inline]
    pub fn put(&mut self, key: &K, value: &V) -> Result<()> {
        self.write(key, Some(value))
    }

    /// Removes the key, if it is there.
    pub fn delete(&mut self, key: &K) -> Result<()> {
        self.write(key, None)
    }

    #[inline]
    fn write(&mut self, key: &K, value: Option<&V>) -> Result<()> {
        let (codec, access) = self.0.as_mut().context(NOT_ATTACHED)?;
        let [key_buffer, value_buffer] = &mut *access.buffers.borrow_mut();
        let key = encode_key(codec, key, key_buffer)?;
        let value =
            value.map(|value| codec.encode_value(value, value_buffer)).transpose()?.flatten();
        if let Some(changelog) = &access.bytes.spec().changelog {
            let timestamp = access.stamp.timestamp;
            let mut record = RawRecord { key: Some(key), value, timestamp, ..RawRecord::default() };
            record.escape_timestamp(true);
            check_size(&record, &changelog.topic, access.max_record_bytes)?;
        }
        access.bytes.put(key, value, access.stamp).map_err(|error| access.fault(error))
    }

    /// Every key and value. Like the other scans, it runs backwards with `.rev()`.
    pub fn iter(&self) -> Entries<'_, K, V> {
        self.scan(Ok(KeyRange::ALL))
    }

    /// The keys in `range`, with their values. An inverted range is empty.
    pub fn range(&self, range: impl RangeBounds<K>) -> Entries<'_, K, V> {
        let encode = |bound: Bound<&K>| -> Result<Bound<Blob>> {
            let blob = |key| -> Result<Blob> {
                Ok(encode_key(self.parts()?.0, key, &mut Vec::new())?.into())
            };
            Ok(match bound {
                Bound::Included(key) => Bound::Included(blob(key)?),
                Bound::Excluded(key) => Bound::Excluded(blob(key)?),
                Bound::Unbounded => Bound::Unbounded,
            })
        };
        let ends =
            encode(range.start_bound()).and_then(|start| Ok((start, encode(range.end_bound())?)));
        self.scan(ends.map(|(start, end)| KeyRange { start, end }))
    }

    /// The keys whose encoding starts with `prefix`, with their values.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Entries<'_, K, V> {
        self.scan(Ok(KeyRange::prefix(prefix.as_ref())))
    }

    fn scan(&self, range: Result<KeyRange>) -> Entries<'_, K, V> {
        let started = self.parts().and_then(|(codec, access)| {
            Ok(Started { codec, access, scan: access.bytes.scan(View::Latest, range?) })
        });
        Entries(started.map_err(Some))
    }
}

#[inline]
fn encode_key<'a, K: Send + 'static, V: Send + 'static>(
    codec: &Codec<K, V>,
    key: &K,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8]> {
    codec.encode_key(key, buffer)?.context("a store's key cannot be null")
}

fn undecodable(access: &Access<'_>) -> String {
    format!("what the store {:?} holds does not decode with its serdes", access.bytes.spec().name)
}

/// The keys and values of a scan, from either end.
#[must_use = "a scan does nothing until it is iterated"]
pub struct Entries<'a, K, V>(Result<Started<'a, K, V>, Option<anyhow::Error>>);

struct Started<'a, K, V> {
    codec: &'a Codec<K, V>,
    access: &'a Access<'a>,
    scan: Scan<'a>,
}

type Row = Result<(Blob, Blob), Error>;

impl<'a, K: Send + 'static, V: Send + 'static> Entries<'a, K, V> {
    fn step(&mut self, pull: impl FnOnce(&mut Scan<'a>) -> Option<Row>) -> Option<Result<(K, V)>> {
        let Started { codec, access, scan } = match &mut self.0 {
            Ok(started) => started,
            Err(error) => return error.take().map(Err),
        };
        Some(pull(scan)?.map_err(|error| access.fault(error)).and_then(|(key, value)| {
            let decoded = codec
                .key
                .deserialize(&key)
                .and_then(|key| Ok((key, codec.value.deserialize(&value)?)));
            decoded.with_context(|| undecodable(access))
        }))
    }
}

impl<K: Send + 'static, V: Send + 'static> Iterator for Entries<'_, K, V> {
    type Item = Result<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(Scan::next)
    }
}

impl<K: Send + 'static, V: Send + 'static> DoubleEndedIterator for Entries<'_, K, V> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.step(Scan::next_back)
    }
}

/// A place in a key-value store, from [`KeyValue::cursor`]. Each step costs a seek, and sees the
/// writes made ahead of it.
pub struct Cursor<K, V> {
    store: KeyValue<K, V>,
    rest: KeyRange,
}

impl<K: Send + 'static, V: Send + 'static> Cursor<K, V> {
    /// The next key and its value.
    pub fn next<P: Processor>(&mut self, ctx: &mut Context<'_, P>) -> Result<Option<(K, V)>> {
        let store = ctx.store(self.store);
        let mut entries = store.scan(Ok(self.rest.clone()));
        let pull = |scan: &mut Scan<'_>| {
            let row = scan.next();
            if let Some(Ok((key, _))) = &row {
                self.rest.start = Bound::Excluded(key.clone());
            }
            row
        };
        entries.step(pull).transpose()
    }
}
