use millbeck_core::{Headers, Timestamp};

use crate::layer::Blob;

/// What a write inherits from the record or the punctuation that made it.
#[derive(Clone, Debug, Default)]
pub struct Stamp {
    /// The timestamp of the write's changelog record.
    pub timestamp: Timestamp,
    /// The headers of the record being processed.
    pub headers: Headers,
    /// The number of the task's input from which that record came, and its offset there.
    pub origin: Option<(usize, i64)>,
}

/// A change to a watched store that has not been handed downstream yet.
pub struct PendingChange {
    /// The encoded key.
    pub key: Blob,
    /// The value before, unless the key was absent.
    pub old: Option<Blob>,
    /// The value now, unless the key is deleted.
    pub new: Option<Blob>,
    /// That of the last write.
    pub stamp: Stamp,
    /// The key's entry in the open layer.
    pub(crate) entry: usize,
    /// The last write's place among the store's writes.
    pub(crate) sequence: u64,
}

impl PendingChange {
    pub(crate) fn size(&self) -> usize {
        let length = |value: &Option<Blob>| value.as_ref().map_or(0, Blob::len);
        size_of::<Self>() + self.key.len() + length(&self.old) + length(&self.new)
    }
}
