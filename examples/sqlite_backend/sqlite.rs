//! A store's backend in SQLite.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use millbeck::Result;
use millbeck::backend::{Backend, KeyRange, Update};
use rusqlite::{Connection, OptionalExtension, params};

/// Two connections, so that a read never waits for a save.
pub struct Sqlite {
    reader: Mutex<Connection>,
    writer: Mutex<Connection>,
}

fn lock(connection: &Mutex<Connection>) -> MutexGuard<'_, Connection> {
    connection.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The condition that a key lies between the parameters 1 and 2. Both forms can use the index.
fn within(range: &KeyRange) -> &'static str {
    if range.end().is_some() { "key >= ?1 AND key < ?2" } else { "key >= ?1 AND ?2 IS NULL" }
}

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        let writer = Connection::open(path)?;
        writer.execute_batch(
            "PRAGMA journal_mode = WAL;
             CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
             CREATE TABLE IF NOT EXISTS bookmark (only INTEGER PRIMARY KEY, text TEXT NOT NULL);",
        )?;
        Ok(Self { reader: Mutex::new(Connection::open(path)?), writer: Mutex::new(writer) })
    }
}

impl Backend for Sqlite {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let reader = lock(&self.reader);
        let mut query = reader.prepare_cached("SELECT value FROM rows WHERE key = ?1")?;
        Ok(query.query_row([key], |row| row.get(0)).optional()?)
    }

    fn scan(
        &self,
        range: &KeyRange,
        backwards: bool,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let (reader, order) = (lock(&self.reader), if backwards { "DESC" } else { "ASC" });
        let sql = format!(
            "SELECT key, value FROM rows WHERE {} ORDER BY key {order} LIMIT ?3",
            within(range)
        );
        let mut query = reader.prepare_cached(&sql)?;
        let parameters = params![range.start(), range.end(), i64::try_from(limit)?];
        let rows = query.query_map(parameters, |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn save(&self, update: &Update<'_>) -> Result<()> {
        let mut writer = lock(&self.writer);
        let transaction = writer.transaction()?;
        if let Some(range) = update.cleared() {
            let sql = format!("DELETE FROM rows WHERE {}", within(&range));
            transaction.execute(&sql, params![range.start(), range.end()])?;
        }
        for (key, value) in update.writes() {
            match value {
                Some(value) => transaction
                    .prepare_cached("REPLACE INTO rows VALUES (?1, ?2)")?
                    .execute([key, value])?,
                None => {
                    transaction.prepare_cached("DELETE FROM rows WHERE key = ?1")?.execute([key])?
                }
            };
        }
        transaction.execute("REPLACE INTO bookmark VALUES (0, ?1)", [update.bookmark()])?;
        Ok(transaction.commit()?)
    }

    fn bookmark(&self) -> Result<Option<String>> {
        let reader = lock(&self.reader);
        Ok(reader.query_row("SELECT text FROM bookmark", [], |row| row.get(0)).optional()?)
    }
}
