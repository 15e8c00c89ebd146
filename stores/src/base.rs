use std::collections::BTreeMap;

use anyhow::Result;
use millbeck_core::catch_panic;
use redb::{ReadOnlyTable, ReadableTable};

use crate::layer::Blob;
use crate::scan::{KeyRange, Rows};

/// A store's table as one checkpoint left it.
pub(crate) struct Snapshot(pub ReadOnlyTable<&'static [u8], &'static [u8]>);

/// What lies under a store's layers.
pub(crate) enum Base {
    Memory(BTreeMap<Blob, Blob>),
    /// `None` until the first checkpoint.
    Disk(Option<Snapshot>),
}

// redb can panic on a damaged page. That must stay a storage error, which no policy skips.
impl Base {
    pub fn get<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        Ok(match self {
            Self::Memory(map) => map.get(key).map(|value| read(value)),
            Self::Disk(None) => None,
            Self::Disk(Some(Snapshot(table))) => {
                let found = catch_panic(|| Ok(table.get(key)?))?;
                // `read` stays outside: its panic is the user's.
                catch_panic(|| Ok(found.as_ref().map(|value| value.value())))?.map(read)
            }
        })
    }

    /// The range must not be inverted.
    pub fn range(&self, range: &KeyRange) -> Result<Rows<'_>> {
        Ok(match self {
            Self::Memory(map) => {
                let rows = map.range::<[u8], _>(range.bounds());
                Box::new(rows.map(|(key, value)| Ok((key.clone(), Some(value.clone())))))
            }
            Self::Disk(None) => Box::new(std::iter::empty()),
            Self::Disk(Some(Snapshot(table))) => {
                Box::new(table.range(range.bounds())?.map(|row| {
                    let (key, value) = row?;
                    Ok((Blob::from_slice(key.value()), Some(Blob::from_slice(value.value()))))
                }))
            }
        })
    }
}
