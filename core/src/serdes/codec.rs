//! Encodes and decodes whole records with a pair of serdes, and handles null keys and values for them.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Envelope, Serde};
use crate::{Headers, RawRecord, Record};

/// A key serde and a value serde as trait objects, so that only the types of key and value remain.
pub struct Codec<K, V> {
    /// The serde of keys.
    pub key: Arc<dyn Serde<Item = K>>,
    /// The serde of values.
    pub value: Arc<dyn Serde<Item = V>>,
    /// Whether the records are those of a repartition topic.
    is_repartition: bool,
}

impl<K: Send + 'static, V: Send + 'static> Codec<K, V> {
    /// Pairs two serdes.
    pub fn new(key: impl Serde<Item = K>, value: impl Serde<Item = V>) -> Self {
        Self { key: erased(key), value: erased(value), is_repartition: false }
    }

    /// Pairs the serdes of a repartition topic.
    pub fn for_repartition(key: impl Serde<Item = K>, value: impl Serde<Item = V>) -> Self {
        Self { is_repartition: true, ..Self::new(key, value) }
    }

    #[inline(always)]
    fn value_envelope<'a>(&self, topic: &'a str, headers: &'a mut Headers) -> Envelope<'a> {
        Envelope { is_repartition: self.is_repartition, ..Envelope::of_value(topic, headers) }
    }

    /// Decodes a record of `topic`.
    #[inline(always)]
    pub fn decode(&self, topic: &str, raw: RawRecord<'_>) -> Result<Record<K, V>> {
        let mut headers = raw.headers;
        let key = decode(&*self.key, raw.key, Envelope::of_key(topic, &mut headers));
        let key = key.context("the key")?;
        let value = decode(&*self.value, raw.value, self.value_envelope(topic, &mut headers));
        Ok(Record::new(key, value.context("the value")?, raw.timestamp).with_headers(headers))
    }

    /// Encodes a record for `topic` into `buffers`, which are reused from one record to the next.
    #[inline(always)]
    pub fn encode<'a>(
        &self,
        topic: &str,
        record: &Record<K, V>,
        buffers: &'a mut [Vec<u8>; 2],
    ) -> Result<RawRecord<'a>> {
        let ([key, value], mut headers) = (buffers, record.headers.clone());
        let key = encode(&*self.key, &record.key, key, Some(Envelope::of_key(topic, &mut headers)));
        let key = key.context("the key")?;
        let value = encode(
            &*self.value,
            &record.value,
            value,
            Some(self.value_envelope(topic, &mut headers)),
        );
        Ok(RawRecord {
            key,
            value: value.context("the value")?,
            timestamp: record.timestamp,
            headers,
        })
    }

    /// Encodes a key into `buffer`, unless it is null.
    #[inline]
    pub fn encode_key<'a>(&self, key: &K, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        encode(&*self.key, key, buffer, None).context("the key")
    }

    /// Encodes a key that may not be null.
    #[inline]
    pub fn encode_store_key<'a>(&self, key: &K, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        self.encode_key(key, buffer)?.context("a store's key cannot be null")
    }

    /// Encodes a value into `buffer`, unless it is null.
    #[inline]
    pub fn encode_value<'a>(&self, value: &V, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        encode(&*self.value, value, buffer, None).context("the value")
    }
}

/// Hides a serde's type. One whose type is hidden already is not wrapped again, which would double every call.
fn erased<S: Serde>(serde: S) -> Arc<dyn Serde<Item = S::Item>> {
    (&serde as &dyn Any)
        .downcast_ref::<Arc<dyn Serde<Item = S::Item>>>()
        .cloned()
        .unwrap_or_else(|| Arc::new(serde))
}

impl<K, V> Clone for Codec<K, V> {
    fn clone(&self) -> Self {
        Self { key: self.key.clone(), value: self.value.clone(), ..*self }
    }
}

#[inline]
fn decode<T: Send + 'static>(
    serde: &dyn Serde<Item = T>,
    bytes: Option<&[u8]>,
    mut envelope: Envelope<'_>,
) -> Result<T> {
    match bytes {
        Some(bytes) => serde.deserialize_in(bytes, &mut envelope),
        None => {
            serde.null().context("it is null, which only a serde wrapped in `Nullable` accepts")
        }
    }
}

#[inline(always)]
fn encode<'a, T: Send + 'static>(
    serde: &dyn Serde<Item = T>,
    item: &T,
    buffer: &'a mut Vec<u8>,
    envelope: Option<Envelope<'_>>,
) -> Result<Option<&'a [u8]>> {
    if serde.is_null(item) {
        return Ok(None);
    }
    buffer.clear();
    match envelope {
        Some(mut envelope) => serde.serialize_in(item, buffer, &mut envelope)?,
        None => serde.serialize(item, buffer)?,
    }
    Ok(Some(buffer))
}
