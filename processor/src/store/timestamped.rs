use anyhow::{Context as _, Result, ensure};
use millbeck_core::{Serde, Timestamp};

/// A value in a timestamped store. Its changelog record has this timestamp, which must not be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Timestamped<V> {
    /// The value.
    pub value: V,
    /// Its time.
    pub timestamp: Timestamp,
}

/// Writes what a layout with timestamped values expects.
pub(super) struct WithTimestamp<S>(pub S);

impl<S: Serde> Serde for WithTimestamp<S> {
    type Item = Timestamped<S::Item>;

    fn serialize(&self, item: &Self::Item, out: &mut Vec<u8>) -> Result<()> {
        let time = item.timestamp;
        ensure!(time >= Timestamp::EPOCH, "its timestamp, {time}, is negative");
        // The serde gets a buffer to itself, as it does everywhere else.
        self.0.serialize(&item.value, out)?;
        let (length, time) = (out.len(), time.as_millis().to_be_bytes());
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
}
