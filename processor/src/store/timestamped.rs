//! `Timestamped`, the value of a timestamped store, and the serde that stores it.

use anyhow::{Context as _, Result, ensure};
use millbeck_core::{Serde, Timestamp};

/// A value in a timestamped store. Its changelog record has this timestamp, which must not be negative.
///
/// ```
/// use millbeck::serdes::{I64, Utf8};
/// use millbeck::{StoreBuilder, TestDriver, Timestamp, Timestamped};
/// # use millbeck::{Context, Processor, Record};
/// # struct Idle;
/// # impl Processor for Idle {
/// #     type In = Record<String, String>;
/// #     type Out = ();
/// #     fn process(&mut self, _: &mut Context<'_, Self>, _: Self::In) -> millbeck::Result<()> { Ok(()) }
/// # }
/// # let mut builder = millbeck::Topology::builder();
///
/// let store = builder.store(StoreBuilder::timestamped_key_value("prices", Utf8, I64));
/// # let input = builder.source("input", Utf8, Utf8);
/// # let mut node = builder.processor("idle", input);
/// # let _ = (node.attach(&store), node.build(|| Idle));
/// let mut driver = TestDriver::new(&builder.build()?)?;
///
/// let price = Timestamped { value: 250, timestamp: Timestamp::from_millis(1_000) };
/// let mut prices = driver.store(&store); // In a processor: `ctx.store(handle)`.
/// prices.put(&"tea".into(), &price)?;
/// assert_eq!(prices.get(&"tea".into())?, Some(price));
/// # millbeck::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Timestamped<V> {
    /// The value.
    pub value: V,
    /// The value's timestamp.
    pub timestamp: Timestamp,
}

/// A serde that puts a value's timestamp in front of it, where a timestamped store expects it.
pub(super) struct WithTimestamp<S>(pub S);

impl<S: Serde> Serde for WithTimestamp<S> {
    type Item = Timestamped<S::Item>;

    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        let time = item.timestamp;
        ensure!(time >= Timestamp::EPOCH, "its timestamp, {time}, is negative");
        // The inner serde gets an empty buffer, as it does everywhere else. Its bytes are moved afterwards.
        self.0.serialize(&item.value, out)?;
        let (length, time) = (out.len(), time.as_millis().to_be_bytes());
        // A number, the usual aggregate, is worth moving without a call.
        if let Ok(number) = <[u8; 8]>::try_from(&out[..]) {
            out.copy_from_slice(&time);
            out.extend_from_slice(&number);
            return Ok(());
        }
        out.extend_from_slice(&time);
        out.copy_within(..length, time.len());
        out[..time.len()].copy_from_slice(&time);
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<Self::Item> {
        let (&time, value) = bytes.split_first_chunk().context("it has no timestamp")?;
        let timestamp = Timestamp::from_millis(i64::from_be_bytes(time));
        Ok(Timestamped { value: self.0.deserialize(value)?, timestamp })
    }

    fn is_null(&self, item: &Self::Item) -> bool {
        self.0.is_null(&item.value)
    }

    fn has_versions(&self) -> bool {
        self.0.has_versions()
    }
}
