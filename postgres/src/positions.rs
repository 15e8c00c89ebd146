//! The table `millbeck_positions`, which has a row for each partition of each sink.
//!
//! A writer that is frozen in a transaction keeps its locks, and no timeout of the server covers every point at
//! which that can happen. So each write first takes an advisory lock for its partition, by which the partition's
//! next writer finds that session, and ends it.

use anyhow::{Context, Result, ensure};
use millbeck_core::partitioner::hash_key;
use millbeck_processor::database::{SinkBatch, SinkPartition};
use tokio_postgres::{Client, Statement};

use crate::errors::classify;
use crate::names::qualified;

const TABLE: &str = "millbeck_positions";
const ROW: &str = "application_id = $1 AND sink = $2 AND partition = $3";

/// Ends the sessions that hold an advisory lock, or wait for it. A role can end only its own.
const END_EARLIER_WRITERS: &str = "
    SELECT pg_catalog.pg_terminate_backend(pid)
    FROM pg_catalog.pg_locks JOIN pg_catalog.pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = $1 AND objid = $2 AND objsubid = 1
      AND datname = pg_catalog.current_database() AND usename = current_user";

/// The prepared statements of one connection.
pub(crate) struct Positions {
    select: Statement,
    lock: Statement,
    insert: Statement,
    update: Statement,
}

impl Positions {
    /// Prepares the statements, and first creates the table in `schema` if it is not there.
    pub async fn prepare(client: &Client, schema: &str) -> Result<Self> {
        let table = qualified(Some(schema), TABLE);
        create_if_missing(client, &table).await?;
        let prepare = async |sql: String| client.prepare(&sql).await.map_err(classify);
        Ok(Self {
            select: prepare(format!("SELECT position FROM {table} WHERE {ROW}")).await?,
            lock: prepare("SELECT pg_catalog.pg_advisory_xact_lock($1)".into()).await?,
            insert: prepare(format!(
                "INSERT INTO {table} (application_id, sink, partition, position) \
                 VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"
            ))
            .await?,
            update: prepare(format!(
                "UPDATE {table} SET position = $4 WHERE {ROW} AND position = $5"
            ))
            .await?,
        })
    }

    pub async fn read(&self, client: &Client, at: &SinkPartition) -> Result<Option<String>> {
        let (id, sink, partition) = (&*at.application_id, &*at.sink, i32::try_from(at.partition)?);
        let row = client.query_opt(&self.select, &[&id, &sink, &partition]).await;
        Ok(row.map_err(classify)?.map(|row| row.try_get(0)).transpose()?)
    }

    /// Replaces the position that `batch` expects, in the open transaction. The row stays locked to its end.
    pub async fn replace<K, V>(&self, client: &Client, batch: SinkBatch<K, V>) -> Result<()> {
        let SinkBatch { partition: at, expected, position, .. } = &batch;
        let (id, sink, partition) = (&*at.application_id, &*at.sink, i32::try_from(at.partition)?);
        let [high, low] = lock_key(at);
        if batch.takes_over {
            client.execute(END_EARLIER_WRITERS, &[&high, &low]).await.map_err(classify)?;
        }
        let key = i64::from(high) << 32 | i64::from(low);
        client.execute(&self.lock, &[&key]).await.map_err(classify)?;
        let changed = match expected {
            Some(old) => {
                client.execute(&self.update, &[&id, &sink, &partition, position, old]).await
            }
            None => client.execute(&self.insert, &[&id, &sink, &partition, position]).await,
        };
        ensure!(changed.map_err(classify)? == 1, "its position has changed");
        Ok(())
    }
}

/// The two halves of a partition's advisory lock. They must be the same in every version of Millbeck.
fn lock_key(at: &SinkPartition) -> [u32; 2] {
    let SinkPartition { application_id, sink, partition, .. } = at;
    ["millbeck", "sink"]
        .map(|salt| hash_key(format!("{salt} {application_id} {sink} {partition}").as_bytes()))
}

/// Looks before it creates, because even `CREATE TABLE IF NOT EXISTS` needs the right to create.
async fn create_if_missing(client: &Client, table: &str) -> Result<()> {
    let exists = async || -> Result<bool> {
        let found =
            client.query_one("SELECT pg_catalog.to_regclass($1) IS NOT NULL", &[&table]).await;
        Ok(found.map_err(classify)?.try_get(0)?)
    };
    if exists().await? {
        return Ok(());
    }
    let create = format!(
        "CREATE TABLE {table} (application_id text, sink text, partition integer, position text NOT NULL, \
         PRIMARY KEY (application_id, sink, partition))"
    );
    match client.batch_execute(&create).await {
        // Unless another task has created it at the same moment.
        Err(error) if !exists().await? => {
            Err(classify(error)).with_context(|| format!("cannot create the table {table}"))
        }
        _ => Ok(()),
    }
}
