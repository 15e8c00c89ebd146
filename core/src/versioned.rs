//! The check of a version, for every format of Millbeck's own.

use std::fmt;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Data of a version that this Millbeck does not read, which is no sign of damage.
#[derive(Debug)]
pub struct OtherFormat {
    found: u32,
    reads: u32,
}

impl OtherFormat {
    /// Fails unless the two are the same.
    pub fn check(found: u32, reads: u32) -> Result<(), Self> {
        if found == reads { Ok(()) } else { Err(Self { found, reads }) }
    }
}

impl fmt::Display for OtherFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its format is version {}, and this Millbeck reads {}", self.found, self.reads)
    }
}

impl std::error::Error for OtherFormat {}

/// Reads a JSON object, once its field `version` has been found to be `reads`.
pub fn read_versioned<T: DeserializeOwned>(json: &[u8], reads: u32) -> anyhow::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    OtherFormat::check(serde_json::from_slice::<Versioned>(json)?.version, reads)?;
    Ok(serde_json::from_slice(json)?)
}
