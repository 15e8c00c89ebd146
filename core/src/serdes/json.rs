use std::fmt;
use std::marker::PhantomData;

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Serde;

/// Plain JSON, through `serde`. JSON has no NaN or infinity: they are written as `null`, which does
/// not read back as a number.
pub struct Json<T>(PhantomData<fn() -> T>);

impl<T> Json<T> {
    /// The JSON serde of `T`.
    pub const fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Serde for Json<T> {
    type Item = T;

    fn serialize(&self, item: &T, out: &mut Vec<u8>) -> Result<()> {
        Ok(serde_json::to_writer(out, item)?)
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<T> {
        if let [0, _, _, _, _, ..] = bytes {
            bail!(
                "not plain JSON: it starts with a zero byte, like the five-byte Confluent framing"
            );
        }
        Ok(serde_json::from_slice(bytes)?)
    }
}

impl<T> Default for Json<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for Json<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Json<T> {}

impl<T> fmt::Debug for Json<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json<{}>", std::any::type_name::<T>())
    }
}
