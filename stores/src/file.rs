//! A task's redb file: opening it, and writing a *checkpoint* of committed writes to it.
//!
//! The file has a table for each *segment* of each store: a span of time whose rows expire together. It also
//! has each store's *bookmark*, which says how much of the changelog the rows include. A damaged file is *set
//! aside*: renamed to `.damaged`, so that its stores are restored afresh. `docs/formats.md` describes the
//! tables.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use millbeck_core::{Error, ErrorKind, OtherFormat, catch_panic};
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError,
    TableHandle, WriteTransaction,
};

use crate::base::{Base, Saved};
use crate::checkpoint::StoreCheckpoint;
use crate::gate::{Gate, Gated};
use crate::mark::{Bookmark, FORMAT_VERSION, NEWER_FORMAT};
use crate::merge::{Run, write_run};
use crate::snapshot::{Damage, Snapshot, Tables, is_damage};

const FORMAT: TableDefinition<(), u32> = TableDefinition::new("format");
pub(crate) const BOOKMARKS: TableDefinition<&str, &str> = TableDefinition::new("bookmarks");

fn table_name(store: &str, segment: u64) -> String {
    format!("store:{store}:{segment}")
}

fn segment_of(table: &impl TableHandle, store: &str) -> Option<u64> {
    table.name().strip_prefix("store:")?.strip_prefix(store)?.strip_prefix(':')?.parse().ok()
}

pub(crate) fn segments_of(
    transaction: &ReadTransaction,
    store: &str,
) -> Result<Tables, redb::Error> {
    let mut segments = BTreeMap::new();
    for table in transaction.list_tables()? {
        if let Some(segment) = segment_of(&table, store) {
            segments.insert(segment, transaction.open_table(TableDefinition::new(table.name()))?);
        }
    }
    Ok(segments)
}

/// How a task's file is opened.
#[derive(Clone, Copy, Debug)]
pub struct FileOptions {
    /// The size of redb's cache for it.
    pub cache_bytes: usize,
    /// Whether to check every page's checksum first. redb checks none when it reads (cberner/redb#1334).
    pub verify: bool,
}

/// An open redb file. Every method blocks. So does dropping it, which sets a damaged file aside.
pub(crate) struct TaskFile {
    /// `None` only while it is dropped.
    database: Option<Database>,
    path: PathBuf,
    pub damage: Damage,
}

impl TaskFile {
    /// Opens or creates the file, and reads what it holds of `stores`. A damaged file is set aside,
    /// and its stores start empty.
    pub fn open(
        path: &Path,
        gate: Option<&Gate>,
        options: FileOptions,
        stores: &[&str],
    ) -> Result<(Self, Vec<Saved>), Error> {
        let attempt = || catch_panic(|| Self::try_open(path, gate, options, stores));
        let opened = attempt().or_else(|cause| {
            if !is_damage(&cause) {
                return Err(cause);
            }
            set_aside(path, &format!("{cause:#}"))?;
            attempt()
        });
        opened.map_err(|cause| {
            let (kind, advice) = match cause.downcast_ref() {
                Some(redb::Error::DatabaseAlreadyOpen) => {
                    (ErrorKind::Unavailable, "End the `millbeck inspect` that has it open")
                }
                _ if cause.is::<OtherFormat>() => (ErrorKind::Storage, NEWER_FORMAT),
                _ => (ErrorKind::Storage, "Check the permissions and the free space of state.dir"),
            };
            Error::new(kind, format!("cannot open {path:?}")).caused_by(cause).advise(advice)
        })
    }

    fn try_open(
        path: &Path,
        gate: Option<&Gate>,
        options: FileOptions,
        stores: &[&str],
    ) -> Result<(Self, Vec<Saved>)> {
        let mut builder = Database::builder();
        builder.set_cache_size(options.cache_bytes);
        // Opening a file for writing changes it, so first check read-only that its format is ours.
        if let Ok(database) = builder.open_read_only(path) {
            check_format(&database)?;
        }
        builder.set_check_integrity_on_open(options.verify);
        let database = match gate {
            Some(gate) => {
                builder.create_with_backend(Gated::open(path, gate).map_err(redb::Error::Io)?)
            }
            None => builder.create(path),
        };
        let database = database.map_err(redb::Error::from)?;
        crate::private::restrict(path).map_err(redb::Error::Io)?;
        check_format(&database)?;
        let file = Self { database: Some(database), path: path.into(), damage: Damage::default() };
        let saved = stores.iter().map(|store| file.read(store)).collect::<Result<_>>()?;
        Ok((file, saved))
    }

    fn database(&self) -> Result<&Database, redb::Error> {
        self.database.as_ref().ok_or(redb::Error::DatabaseClosed)
    }

    fn read(&self, store: &str) -> Result<Saved> {
        let (segments, bookmark) = self.read_tables(store)?;
        let bookmark = bookmark.as_deref().map(Bookmark::read).transpose()?.unwrap_or_default();
        let base = Base::File(Snapshot::new(segments, self.damage.clone())?);
        Ok(Saved { base, bookmark })
    }

    fn read_tables(&self, store: &str) -> Result<(Tables, Option<String>), redb::Error> {
        let transaction = self.database()?.begin_read()?;
        let segments = segments_of(&transaction, store)?;
        let bookmarks = existing(transaction.open_table(BOOKMARKS))?;
        let bookmark = bookmarks.as_ref().map(|all| all.get(store)).transpose()?.flatten();
        Ok((segments, bookmark.map(|text| text.value().to_owned())))
    }

    /// Writes the stores' data and bookmarks in one durable transaction.
    pub fn save(&self, stores: &[&StoreCheckpoint]) -> Result<Vec<Saved>, Error> {
        let saved = catch_panic(|| {
            self.write(stores)?;
            stores.iter().map(|store| self.read(&store.store)).collect()
        });
        saved.map_err(|cause| {
            self.damage.note(&cause);
            Error::new(ErrorKind::Storage, format!("cannot write a checkpoint to {:?}", self.path))
                .caused_by(cause)
                .advise("Check the free space of state.dir and restart: the changelogs have all committed data")
        })
    }

    fn write(&self, stores: &[&StoreCheckpoint]) -> Result<(), redb::Error> {
        let mut transaction = self.database()?.begin_write()?;
        // Without this, opening the file after a crash reads all of it even if it is not verified.
        transaction.set_quick_repair(true);
        transaction.open_table(FORMAT)?.insert((), FORMAT_VERSION)?;
        delete_other_stores(&transaction, stores)?;
        stores.iter().try_for_each(|store| write_store(&transaction, store))?;
        Ok(transaction.commit()?)
    }
}

impl Drop for TaskFile {
    fn drop(&mut self) {
        let database = self.database.take();
        // Closing writes, and so can meet the damage too.
        let _ = catch_panic(|| Ok(database.map(drop)));
        if self.damage.is_found()
            && let Err(error) = set_aside(&self.path, "it failed while it was in use")
        {
            tracing::error!(path = ?self.path, "cannot set a damaged state file aside: {error}");
        }
    }
}

/// Deletes the saved stores that are not among `stores`, if a topic can restore them. A store with no such
/// topic stays, since this is its only copy and the deploy may yet be rolled back.
fn delete_other_stores(
    transaction: &WriteTransaction,
    stores: &[&StoreCheckpoint],
) -> Result<(), redb::Error> {
    let mut deleted = Vec::new();
    transaction.open_table(BOOKMARKS)?.retain(|name, bookmark| {
        let has_log =
            || Bookmark::read(bookmark).is_ok_and(|it| it.mark.is_some_and(|it| it.has_log()));
        let is_unwanted = stores.iter().all(|it| *it.store != *name) && has_log();
        deleted.extend(is_unwanted.then(|| name.to_owned()));
        !is_unwanted
    })?;
    deleted.iter().try_for_each(|store| delete_segments(transaction, store, |_| true))
}

fn delete_segments(
    transaction: &WriteTransaction,
    store: &str,
    is_unwanted: impl Fn(u64) -> bool,
) -> Result<(), redb::Error> {
    let tables = transaction.list_tables()?;
    let tables = tables.filter(|table| segment_of(table, store).is_some_and(&is_unwanted));
    for table in Vec::from_iter(tables) {
        transaction.delete_table(table)?;
    }
    Ok(())
}

fn write_store(transaction: &WriteTransaction, store: &StoreCheckpoint) -> Result<(), redb::Error> {
    let name = &*store.store;
    transaction.open_table(BOOKMARKS)?.insert(name, &*store.bookmark)?;
    delete_segments(transaction, name, |segment| store.wipe || segment < store.first_segment)?;
    let (layer, prefix_length) = (&*store.layer, store.prefix_length);
    let order = store.order();
    let mut rest = &order[..];
    while let Some(segment) = rest.first().map(|&id| store.segment(id)) {
        let ids;
        (ids, rest) = rest.split_at(rest.partition_point(|&id| store.segment(id) == segment));
        write_run(transaction, &table_name(name, segment), Run { layer, ids, prefix_length })?;
    }
    Ok(())
}

pub(crate) fn check_format(database: &impl ReadableDatabase) -> Result<()> {
    let read = || -> Result<_, redb::Error> {
        let Some(table) = existing(database.begin_read()?.open_table(FORMAT))? else {
            return Ok(None);
        };
        Ok(table.get(())?.map(|version| version.value()))
    };
    Ok(OtherFormat::check(read()?.unwrap_or(FORMAT_VERSION), FORMAT_VERSION)?)
}

pub(crate) fn existing<T>(table: Result<T, TableError>) -> Result<Option<T>, TableError> {
    match table {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        other => other.map(Some),
    }
}

fn set_aside(path: &Path, reason: &str) -> io::Result<()> {
    let aside = path.with_extension("damaged");
    tracing::warn!(?path, ?aside, "setting a damaged state file aside, to rebuild it: {reason}");
    std::fs::rename(path, aside)
}
