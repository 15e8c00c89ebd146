//! A task's redb file. `docs/formats.md` describes its tables.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use millbeck_core::{Error, ErrorKind, Timestamp, catch_panic};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use crate::base::Snapshot;
use crate::layer::Layer;

const FORMAT_VERSION: u32 = 1;
const FORMAT: TableDefinition<(), u32> = TableDefinition::new("format");
const MARKS: TableDefinition<&str, (u128, u32, i64, i64)> = TableDefinition::new("marks");

type StoreTable<'a> = TableDefinition<'a, &'static [u8], &'static [u8]>;

fn table_name(store: &str) -> String {
    format!("store:{store}")
}

/// Where a store's committed data stands in its changelog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The changelog's topic id, which a recreated topic does not share. 0 with no changelog.
    pub log_id: u128,
    /// The number of tasks over which the store's keys are spread.
    pub partitions: u32,
    /// The first offset that the store does not hold.
    pub position: i64,
    /// A time at which the store had seen every tombstone that mattered to it.
    pub as_of: Timestamp,
}

pub(crate) struct StoreCheckpoint {
    pub name: Arc<str>,
    pub layer: Arc<Layer>,
    pub mark: Option<Mark>,
    pub wipe: bool,
}

/// Committed writes on their way to a task's file.
pub struct Checkpoint(pub(crate) Vec<StoreCheckpoint>);

/// What a file holds of one store.
pub struct Saved {
    pub(crate) snapshot: Option<Snapshot>,
    pub(crate) mark: Option<Mark>,
}

/// The file that holds one task's persistent stores. Every method blocks, and so does dropping it.
pub struct TaskFile {
    database: Database,
    path: PathBuf,
}

#[derive(Debug)]
struct OtherFormat(u32);

impl std::fmt::Display for OtherFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "its format is version {}, and this Millbeck reads {FORMAT_VERSION}", self.0)
    }
}

impl TaskFile {
    /// Opens or creates the file, and reads what it holds of `stores`. A file that is too damaged
    /// to open is set aside, and its stores start empty.
    pub fn open(
        path: &Path,
        cache_bytes: usize,
        stores: &[Arc<str>],
    ) -> Result<(Self, Vec<Saved>), Error> {
        let attempt = || catch_panic(|| Self::try_open(path, cache_bytes, stores));
        let opened = attempt().or_else(|cause| {
            if !is_damage(&cause) {
                return Err(cause);
            }
            let aside = path.with_extension("damaged");
            tracing::warn!(
                ?path,
                ?aside,
                "setting a damaged state file aside, to rebuild it: {cause:#}"
            );
            std::fs::rename(path, aside)?;
            attempt()
        });
        opened.map_err(|cause| {
            let advice = if cause.is::<OtherFormat>() {
                "Run the newer Millbeck that wrote it, or delete it to rebuild it from the changelog"
            } else {
                "Check the permissions and the free space of state.dir"
            };
            Error::new(ErrorKind::Storage, format!("cannot open {path:?}")).caused_by(cause).advise(advice)
        })
    }

    fn try_open(
        path: &Path,
        cache_bytes: usize,
        stores: &[Arc<str>],
    ) -> Result<(Self, Vec<Saved>)> {
        let database = Database::builder()
            .set_cache_size(cache_bytes)
            .create(path)
            .map_err(redb::Error::from)?;
        let file = Self { database, path: path.to_owned() };
        if let Some(version) = file.format_version()?.filter(|&version| version != FORMAT_VERSION) {
            bail!(OtherFormat(version));
        }
        let saved = file.read(stores.iter())?;
        Ok((file, saved))
    }

    fn format_version(&self) -> Result<Option<u32>, redb::Error> {
        let Some(table) = existing(self.database.begin_read()?.open_table(FORMAT))? else {
            return Ok(None);
        };
        Ok(table.get(())?.map(|version| version.value()))
    }

    fn read<'a>(
        &self,
        stores: impl Iterator<Item = &'a Arc<str>>,
    ) -> Result<Vec<Saved>, redb::Error> {
        let transaction = self.database.begin_read()?;
        let marks = existing(transaction.open_table(MARKS))?;
        let read_store = |store: &Arc<str>| {
            let row = marks.as_ref().map(|marks| marks.get(&**store)).transpose()?.flatten();
            let mark = row.map(|row| {
                let (log_id, partitions, position, as_of) = row.value();
                Mark { log_id, partitions, position, as_of: Timestamp::from_millis(as_of) }
            });
            let table = existing(transaction.open_table(StoreTable::new(&table_name(store))))?;
            Ok(Saved { snapshot: table.map(Snapshot), mark })
        };
        stores.map(read_store).collect()
    }

    /// Writes a checkpoint's data and marks in one durable transaction.
    pub fn save(&self, checkpoint: &Checkpoint) -> Result<Vec<Saved>, Error> {
        let saved = catch_panic(|| {
            self.write(checkpoint)?;
            Ok(self.read(checkpoint.0.iter().map(|store| &store.name))?)
        });
        saved.map_err(|cause| {
            Error::new(ErrorKind::Storage, format!("cannot write a checkpoint to {:?}", self.path))
                .caused_by(cause)
                .advise("Check the free space of state.dir and restart: the changelogs have all committed data")
        })
    }

    fn write(&self, checkpoint: &Checkpoint) -> Result<(), redb::Error> {
        let mut transaction = self.database.begin_write()?;
        // Without this, opening the file after a crash reads all of it.
        transaction.set_quick_repair(true);
        transaction.open_table(FORMAT)?.insert((), FORMAT_VERSION)?;
        for store in &checkpoint.0 {
            let name = table_name(&store.name);
            let mut marks = transaction.open_table(MARKS)?;
            if store.wipe {
                transaction.delete_table(StoreTable::new(&name))?;
            }
            match store.mark {
                Some(Mark { log_id, partitions, position, as_of }) => {
                    marks.insert(&*store.name, (log_id, partitions, position, as_of.as_millis()))?
                }
                None => marks.remove(&*store.name)?,
            };
            // In key order, each page is rewritten once.
            let mut rows: Vec<_> = store.layer.iter().collect();
            rows.sort_unstable_by_key(|&(key, _)| key);
            let mut table = transaction.open_table(StoreTable::new(&name))?;
            for (key, entry) in rows {
                match &entry.value {
                    Some(value) => table.insert(key, value.as_slice())?,
                    None => table.remove(key)?,
                };
            }
        }
        Ok(transaction.commit()?)
    }
}

fn existing<T>(table: Result<T, TableError>) -> Result<Option<T>, TableError> {
    match table {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// Whether the fault is in the file's contents, rather than in the machine or in our version.
fn is_damage(cause: &anyhow::Error) -> bool {
    match cause.downcast_ref::<redb::Error>() {
        Some(redb::Error::Corrupted(_)) => true,
        Some(redb::Error::Io(error)) => {
            matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        Some(_) => false,
        // What is left is redb's panic.
        None => !cause.is::<OtherFormat>(),
    }
}
