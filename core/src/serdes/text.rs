//! Serdes of raw bytes, strings and UUIDs.

use anyhow::{Result, anyhow};

use super::Serde;

/// The bytes as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bytes;

impl Serde for Bytes {
    type Item = Vec<u8>;

    #[inline]
    fn serialize(&self, item: &Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(item);
        Ok(())
    }

    #[inline]
    fn deserialize(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.to_vec())
    }
}

/// A `String`, as UTF-8. Invalid UTF-8 is an error. Java replaces the invalid bytes instead, which can make
/// different keys equal.
#[derive(Clone, Copy, Debug, Default)]
pub struct Utf8;

impl Serde for Utf8 {
    type Item = String;

    #[inline]
    fn serialize(&self, item: &String, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(item.as_bytes());
        Ok(())
    }

    #[inline]
    fn deserialize(&self, bytes: &[u8]) -> Result<String> {
        Ok(std::str::from_utf8(bytes)?.to_owned())
    }
}

/// A [`uuid::Uuid`], as Java's `UUID`: its hyphenated text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Uuid;

impl Serde for Uuid {
    type Item = uuid::Uuid;

    fn serialize(&self, item: &uuid::Uuid, out: &mut Vec<u8>) -> Result<()> {
        let mut text = uuid::Uuid::encode_buffer();
        out.extend_from_slice(item.hyphenated().encode_lower(&mut text).as_bytes());
        Ok(())
    }

    fn deserialize(&self, bytes: &[u8]) -> Result<uuid::Uuid> {
        uuid::Uuid::try_parse_ascii(bytes).map_err(|_| anyhow!("expected the text of a UUID"))
    }
}
