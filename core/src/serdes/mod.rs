//! Serdes, which turn values into bytes and back. Each one that has a counterpart in Java's `Serdes` writes
//! the same bytes as that counterpart.

mod codec;
mod finite;
mod json;
mod migrations;
mod numbers;
mod text;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub use codec::Codec;
pub use json::Json;
pub use migrations::Migrations;
pub use numbers::{Bool, EpochMillis, F32, F64, I16, I32, I64};
pub use text::{Bytes, Utf8, Uuid};

use crate::{Headers, Timestamp};

/// What a serde can see of the record whose key or value it is reading from a topic or writing to one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Envelope<'a> {
    /// The topic's full name.
    pub topic: &'a str,
    /// Whether the serde is working on the record's key, rather than its value.
    pub is_key: bool,
    /// The record's headers. The record keeps any change that the serde makes to them.
    pub headers: &'a mut Headers,
    /// Whether the topic is one of the application's repartition topics, which nothing else reads.
    is_repartition: bool,
}

impl<'a> Envelope<'a> {
    /// The envelope for a record's value.
    pub fn of_value(topic: &'a str, headers: &'a mut Headers) -> Self {
        Self { topic, is_key: false, headers, is_repartition: false }
    }

    /// The envelope for a record's key.
    pub fn of_key(topic: &'a str, headers: &'a mut Headers) -> Self {
        Self { topic, is_key: true, headers, is_repartition: false }
    }
}

/// Encodes and decodes one type.
///
/// A serde never sees a null. Unless it is wrapped in [`Nullable`], a null is a decoding error.
///
/// The methods return `millbeck::Result`, which holds an [`anyhow::Error`], so `?` works on any error type.
///
/// ```
/// use std::net::Ipv4Addr;
/// use millbeck::{Result, Serde};
///
/// struct Address;
///
/// impl Serde for Address {
///     type Item = Ipv4Addr;
///
///     fn serialize(&self, address: &Ipv4Addr, out: &mut Vec<u8>) -> Result<()> {
///         out.extend(address.octets());
///         Ok(())
///     }
///
///     fn deserialize(&self, bytes: &[u8]) -> Result<Ipv4Addr> {
///         Ok(<[u8; 4]>::try_from(bytes)?.into())
///     }
/// }
///
/// assert_eq!(Address.deserialize(&[127, 0, 0, 1])?, Ipv4Addr::LOCALHOST);
/// assert!(Address.deserialize(&[127]).is_err());
/// # millbeck::Result::<()>::Ok(())
/// ```
pub trait Serde: Send + Sync + 'static {
    /// The type that is encoded.
    type Item: Send + 'static;

    /// Appends the encoding of `item` to `out`.
    ///
    /// # Errors
    /// If `item` has no encoding. In a sink, the error goes to the error policy as
    /// [`ErrorKind::Produce`](crate::ErrorKind::Produce).
    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()>;

    /// Decodes all of `bytes`.
    ///
    /// # Errors
    /// If `bytes` is not the encoding of an item. In a source, the error goes to the error policy as
    /// [`ErrorKind::Decode`](crate::ErrorKind::Decode). Return [`Pending`] if the bytes may be valid, but
    /// the serde has to fetch something first.
    fn deserialize(&self, bytes: &[u8]) -> Result<Self::Item>;

    /// Takes the place of [`serialize`](Self::serialize) in a sink, for a serde that needs the topic
    /// or the headers. A store has neither, and always uses the plain methods.
    ///
    /// # Errors
    /// As [`serialize`](Self::serialize).
    #[inline]
    fn serialize_in(
        &self,
        item: &Self::Item,
        out: &mut Vec<u8>,
        _envelope: &mut Envelope<'_>,
    ) -> Result<()> {
        self.serialize(item, out)
    }

    /// Takes the place of [`deserialize`](Self::deserialize) in a source.
    ///
    /// # Errors
    /// As [`deserialize`](Self::deserialize).
    #[inline]
    fn deserialize_in(&self, bytes: &[u8], _envelope: &mut Envelope<'_>) -> Result<Self::Item> {
        self.deserialize(bytes)
    }

    /// The item that a null stands for, if the type has one.
    fn null(&self) -> Option<Self::Item> {
        None
    }

    /// Whether `item` is written as a null.
    fn is_null(&self, _item: &Self::Item) -> bool {
        false
    }

    /// The part of an encoded key that decides its partition in a sink's topic. By default this is the
    /// whole key. The serde of a windowed key leaves the window out.
    fn partition_key<'a>(&self, encoded: &'a [u8]) -> &'a [u8] {
        encoded
    }

    /// For the serde of a windowed key, the function that gives a key's window.
    #[doc(hidden)]
    fn window_of(&self) -> Option<WindowOf<Self::Item>> {
        None
    }

    /// Whether this is a [`Migrations`], or wraps one.
    #[doc(hidden)]
    fn has_versions(&self) -> bool {
        false
    }
}

/// Gives the start and the end of a key's window.
#[doc(hidden)]
pub type WindowOf<K> = fn(&K) -> (Timestamp, Timestamp);

/// The error of a serde that cannot decode yet, because it is fetching something in the background.
///
/// It never counts as a bad record. A source waits and tries the record again; anywhere else the
/// task goes back to its last commit.
#[derive(Clone, Debug)]
pub struct Pending {
    what: String,
    /// Whether the wait ends only when a newer deployment replaces this instance.
    needs_newer_code: bool,
}

impl Pending {
    /// The pause before a record is decoded again, when its serde is not ready.
    #[doc(hidden)]
    pub const RETRY_PAUSE: Duration = Duration::from_millis(20);

    /// An error that says `what` the serde is waiting for.
    pub fn new(what: impl Into<String>) -> Self {
        Self { what: what.into(), needs_newer_code: false }
    }

    fn for_newer_code(what: String) -> Self {
        Self { what, needs_newer_code: true }
    }

    /// Whether `error` comes from a `Pending` that this process can wait out.
    #[doc(hidden)]
    pub fn will_pass(error: &anyhow::Error) -> bool {
        error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<Self>())
            .any(|it| !it.needs_newer_code)
    }

    /// Whether `error`, or any of its causes, is a `Pending`.
    #[doc(hidden)]
    pub fn is_behind(error: &anyhow::Error) -> bool {
        error.chain().any(|cause| cause.is::<Self>())
    }
}

impl std::fmt::Display for Pending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "waiting for {}", self.what)
    }
}

impl std::error::Error for Pending {}

/// Lets one serde be shared between several places, or be chosen at run time.
impl<S: Serde + ?Sized> Serde for Arc<S> {
    type Item = S::Item;

    #[inline]
    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        S::serialize(self, item, out)
    }

    #[inline]
    fn deserialize(&self, bytes: &[u8]) -> Result<Self::Item> {
        S::deserialize(self, bytes)
    }

    #[inline]
    fn serialize_in(
        &self,
        item: &Self::Item,
        out: &mut Vec<u8>,
        envelope: &mut Envelope<'_>,
    ) -> Result<()> {
        S::serialize_in(self, item, out, envelope)
    }

    #[inline]
    fn deserialize_in(&self, bytes: &[u8], envelope: &mut Envelope<'_>) -> Result<Self::Item> {
        S::deserialize_in(self, bytes, envelope)
    }

    fn null(&self) -> Option<Self::Item> {
        S::null(self)
    }

    #[inline]
    fn is_null(&self, item: &Self::Item) -> bool {
        S::is_null(self, item)
    }

    #[inline]
    fn partition_key<'a>(&self, encoded: &'a [u8]) -> &'a [u8] {
        S::partition_key(self, encoded)
    }

    fn window_of(&self) -> Option<WindowOf<Self::Item>> {
        S::window_of(self)
    }

    fn has_versions(&self) -> bool {
        S::has_versions(self)
    }
}

/// Makes a key or value an `Option`, with `None` for null. Zero bytes are not a null.
///
/// ```
/// use millbeck::serdes::{Nullable, Utf8};
/// use millbeck::{Record, TestDriver, Timestamp, Topic, Topology};
///
/// let mut builder = Topology::builder();
/// let users = builder.source("users", Utf8, Nullable(Utf8));
/// builder.sink("backup", users, Utf8, Nullable(Utf8));
///
/// let mut driver = TestDriver::new(&builder.build()?)?;
/// let tombstone = Record::new("alice".into(), None, Timestamp::from_millis(1_000));
/// driver.pipe(&Topic::new("users", Utf8, Nullable(Utf8)), tombstone)?;
/// assert_eq!(driver.read(&Topic::new("backup", Utf8, Nullable(Utf8)))?[0].value, None);
/// # millbeck::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Nullable<S>(pub S);

impl<S: Serde> Serde for Nullable<S> {
    type Item = Option<S::Item>;

    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        item.as_ref().map_or(Ok(()), |item| self.0.serialize(item, out))
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<Self::Item> {
        self.0.deserialize(bytes).map(Some)
    }

    fn serialize_in(
        &self,
        item: &Self::Item,
        out: &mut Vec<u8>,
        envelope: &mut Envelope<'_>,
    ) -> Result<()> {
        item.as_ref().map_or(Ok(()), |item| self.0.serialize_in(item, out, envelope))
    }

    fn deserialize_in(&self, bytes: &[u8], envelope: &mut Envelope<'_>) -> Result<Self::Item> {
        self.0.deserialize_in(bytes, envelope).map(Some)
    }

    fn null(&self) -> Option<Self::Item> {
        Some(None)
    }

    fn is_null(&self, item: &Self::Item) -> bool {
        item.as_ref().is_none_or(|item| self.0.is_null(item))
    }

    fn partition_key<'a>(&self, encoded: &'a [u8]) -> &'a [u8] {
        self.0.partition_key(encoded)
    }

    fn has_versions(&self) -> bool {
        self.0.has_versions()
    }
}

/// For a key or value that does not matter: reads anything as `()`, and writes null.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ignore;

impl Serde for Ignore {
    type Item = ();

    fn serialize(&self, (): &(), _out: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }

    fn deserialize(&self, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn null(&self) -> Option<()> {
        Some(())
    }

    fn is_null(&self, (): &()) -> bool {
        true
    }
}

/// `()` as zero bytes, which is not a null: the value for a store that is a set of keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unit;

impl Serde for Unit {
    type Item = ();

    fn serialize(&self, (): &(), _out: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<()> {
        anyhow::ensure!(bytes.is_empty(), "expected 0 bytes, found {}", bytes.len());
        Ok(())
    }
}
