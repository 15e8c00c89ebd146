//! A store's *base*: the redb file, user's backend or in-memory map that holds its saved rows. A read comes
//! here when the store's layers of recent writes do not have the key.
//!
//! A store with a retention is cut into *segments* by time. A *local key* is a row's key with its segment's
//! number in front, which takes `prefix_length` bytes: 8, or 0 in a store with no segments. redb has a table
//! for each segment, so its keys lack that prefix.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use millbeck_core::catch_panic;
use redb::ReadableTable;

use crate::backend::{Backend, pages};
use crate::mark::Bookmark;
use crate::range::{Blob, KeyRange};
use crate::row::{Rows, directed, split_segment};
use crate::snapshot::Snapshot;

pub(crate) enum Base {
    Memory(BTreeMap<Blob, Blob>),
    /// A persistent store has no base before it is opened, nor from a wipe to the next checkpoint.
    Empty,
    File(Snapshot),
    Backend(Arc<dyn Backend>),
}

/// What is saved of one store: its rows, and the bookmark that says how much of its changelog they include.
pub struct Saved {
    pub(crate) base: Base,
    pub(crate) bookmark: Bookmark,
}

/// A range of keys within one segment.
pub(crate) struct Stretch<'a> {
    pub segment: u64,
    pub prefix_length: usize,
    /// The range, without the segment's number.
    pub rows: &'a KeyRange,
}

impl Stretch<'_> {
    /// The range as local keys.
    pub fn local(&self) -> KeyRange {
        if self.prefix_length > 0 { self.rows.in_segment(self.segment) } else { self.rows.clone() }
    }
}

// redb can panic on a damaged page (cberner/redb#1334). That must stay a storage error, which no policy
// skips.
impl Base {
    /// Passes the value under a local key to `read`.
    #[inline]
    pub fn get<T>(
        &self,
        key: &[u8],
        prefix_length: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        // `read` stays outside `catch_panic`: its panic is the user's.
        Ok(match self {
            Self::Memory(map) => map.get(key).map(|value| read(value)),
            Self::Empty => None,
            Self::File(snapshot) => {
                let (segment, key) = split_segment(key, prefix_length);
                let Some(table) = snapshot.reaching(segment, key) else { return Ok(None) };
                let found = catch_panic(|| Ok(table.get(key).map_err(redb::Error::from)?))?;
                catch_panic(|| Ok(found.as_ref().map(|value| value.value())))?.map(read)
            }
            Self::Backend(backend) => catch_panic(|| backend.get(key))?.map(|value| read(&value)),
        })
    }

    /// The number of rows. `None` for a backend, or a file that cannot be read.
    pub fn count(&self) -> Option<u64> {
        match self {
            Self::Memory(map) => Some(map.len() as u64),
            Self::Empty => Some(0),
            Self::File(snapshot) => snapshot.count(),
            Self::Backend(_) => None,
        }
    }

    /// The first segment from `from` on that has rows.
    pub fn next_segment(&self, from: u64) -> Result<Option<u64>> {
        let rest = KeyRange { start: Blob::from_slice(&from.to_be_bytes()), end: None };
        let segment = |key: &[u8]| split_segment(key, size_of::<u64>()).0;
        Ok(match self {
            Self::Memory(map) => map.range::<[u8], _>(rest.bounds()).next().map(|it| segment(it.0)),
            Self::Empty => None,
            Self::File(snapshot) => snapshot.segments.range(from..).next().map(|it| *it.0),
            Self::Backend(backend) => {
                let first = pages(&**backend, rest, 0, false).next().transpose()?;
                first.map(|(key, _)| segment(&key))
            }
        })
    }

    /// The rows in `stretch`, which must not be an empty range. `None` if there are known to be none.
    pub fn rows(&self, stretch: Stretch<'_>, descending: bool) -> Result<Option<Rows<'_>>> {
        let Stretch { segment, prefix_length, rows } = stretch;
        Ok(match self {
            Self::Memory(map) => {
                let rows =
                    map.range::<[u8], _>(stretch.local().bounds()).map(move |(key, value)| {
                        Ok((Blob::from_slice(&key[prefix_length..]), Some(Blob::from_slice(value))))
                    });
                Some(directed(rows, descending))
            }
            Self::Empty => None,
            Self::File(snapshot) => {
                let Some(table) = snapshot.reaching(segment, rows.start()) else { return Ok(None) };
                let rows = table.range(rows.bounds()).map_err(redb::Error::from)?.map(|row| {
                    let (key, value) = row.map_err(redb::Error::from)?;
                    Ok((Blob::from_slice(key.value()), Some(Blob::from_slice(value.value()))))
                });
                Some(directed(rows, descending))
            }
            Self::Backend(backend) => {
                Some(pages(&**backend, stretch.local(), prefix_length, descending))
            }
        })
    }
}
