//! Serdes of fixed-width numbers, big-endian as in Java, and of booleans.

use anyhow::{Result, anyhow, bail};

use super::Serde;
use crate::Timestamp;

macro_rules! fixed_width {
    ($(#[$doc:meta])* $name:ident, $item:ty, $encode:expr, $decode:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name;

        impl Serde for $name {
            type Item = $item;

            #[inline]
            fn serialize(&self, item: &$item, out: &mut Vec<u8>) -> Result<()> {
                out.extend_from_slice(&$encode(*item));
                Ok(())
            }

            #[inline]
            fn deserialize(&self, bytes: &[u8]) -> Result<$item> {
                exactly(bytes).map($decode)
            }
        }
    };
}

#[inline]
fn exactly<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| anyhow!("expected {N} bytes, found {}", bytes.len()))
}

fixed_width!(
    /// An `i16`, as Java's `Short`.
    I16, i16, i16::to_be_bytes, i16::from_be_bytes
);
fixed_width!(
    /// An `i32`, as Java's `Integer`.
    I32, i32, i32::to_be_bytes, i32::from_be_bytes
);
fixed_width!(
    /// An `i64`, as Java's `Long`.
    I64, i64, i64::to_be_bytes, i64::from_be_bytes
);
fixed_width!(
    /// An `f32`, as Java's `Float`, which keeps a NaN's bits.
    F32, f32, f32::to_be_bytes, f32::from_be_bytes
);
fixed_width!(
    /// An `f64`, as Java's `Double`, which writes every NaN alike.
    F64, f64,
    |number: f64| if number.is_nan() { 0x7ff8_u64 << 48 } else { number.to_bits() }.to_be_bytes(),
    f64::from_be_bytes
);
fixed_width!(
    /// A [`Timestamp`], as Java's `Long`.
    EpochMillis, Timestamp,
    |time: Timestamp| time.as_millis().to_be_bytes(),
    |bytes| Timestamp::from_millis(i64::from_be_bytes(bytes))
);

/// A `bool`, as Java's `Boolean`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bool;

impl Serde for Bool {
    type Item = bool;

    fn serialize(&self, item: &bool, out: &mut Vec<u8>) -> Result<()> {
        out.push(u8::from(*item));
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<bool> {
        match exactly(bytes)? {
            [0] => Ok(false),
            [1] => Ok(true),
            [_] => bail!("expected the byte 0 or 1"),
        }
    }
}
