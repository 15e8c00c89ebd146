//! A read-only view of a store's tables in a redb file, and how damage to that file is noticed.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use millbeck_core::OtherFormat;
use redb::{ReadOnlyTable, ReadableTable, ReadableTableMetadata};

use crate::range::{Blob, compare};

/// The type of the keys and values in a store's tables.
pub(crate) type Bytes = &'static [u8];

/// A store's tables, by segment number.
pub(crate) type Tables = BTreeMap<u64, ReadOnlyTable<Bytes, Bytes>>;

/// Whether a read or a write has found the file's contents to be wrong.
#[derive(Clone, Default)]
pub(crate) struct Damage(Arc<AtomicBool>);

impl Damage {
    /// Marks the file as damaged if `cause` shows that it is.
    pub fn note(&self, cause: &anyhow::Error) {
        self.0.fetch_or(is_damage(cause), Ordering::Relaxed);
    }

    pub fn is_found(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// A store's tables as one checkpoint left them.
pub(crate) struct Snapshot {
    /// The store's tables by segment number. A segment is a span of time whose rows expire together.
    pub segments: BTreeMap<u64, Segment>,
    pub damage: Damage,
}

pub(crate) struct Segment {
    table: ReadOnlyTable<Bytes, Bytes>,
    /// `None` if the table is empty.
    last_key: Option<Blob>,
}

impl Snapshot {
    pub fn new(tables: Tables, damage: Damage) -> Result<Self, redb::Error> {
        let segments = tables.into_iter().map(|(number, table)| {
            let last_key = table.last()?.map(|(key, _)| Blob::from_slice(key.value()));
            Ok((number, Segment { table, last_key }))
        });
        Ok(Self { segments: segments.collect::<Result<_, redb::Error>>()?, damage })
    }

    /// A segment's table, if that has `key` or a later one. Where keys rise with time, as ids do, this spares
    /// the search for each new key.
    #[inline]
    pub fn reaching(&self, segment: u64, key: &[u8]) -> Option<&ReadOnlyTable<Bytes, Bytes>> {
        let Segment { table, last_key } = self.segments.get(&segment)?;
        compare(key, last_key.as_ref()?).is_le().then_some(table)
    }

    /// The number of rows, unless the file cannot be read.
    pub fn count(&self) -> Option<u64> {
        self.segments.values().map(|it| it.table.len().ok()).sum()
    }
}

/// Whether the fault is in the file's contents, rather than in the machine or in our version.
pub(crate) fn is_damage(cause: &anyhow::Error) -> bool {
    match cause.downcast_ref::<redb::Error>() {
        Some(redb::Error::Corrupted(_) | redb::Error::TableTypeMismatch(_)) => true,
        // Only the file's own rows can come out of order.
        Some(redb::Error::UnorderedKey) => true,
        // No Millbeck has written a file for an older redb.
        Some(redb::Error::UpgradeRequired(_)) => true,
        Some(redb::Error::Io(error)) => {
            matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        Some(_) => false,
        // What is left is redb's panic, or a store's saved changelog position (its bookmark) that does not
        // parse.
        None => !cause.is::<OtherFormat>(),
    }
}
