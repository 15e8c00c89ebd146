//! Writes a sink's batch to its table, in one transaction with the batch's position.

use anyhow::{Result, ensure};
use bytes::BytesMut;
use futures::future::{Either, ready};
use millbeck_core::Record;
use millbeck_processor::database::{Database, Refused, SinkBatch, SinkPartition};
use tokio_postgres::{Client, Statement};

use crate::column::{Column, Parameter};
use crate::errors::classify;
use crate::positions::Positions;
use crate::server::Session;
use crate::table::PostgresTable;

/// The timeout frees the locks of a frozen writer whose successor has another role, and so cannot end it.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '60s'";

/// A session that waits for a lock does not notice that its client has gone. Without this timeout, each attempt to
/// connect during a long change of the table would leave one behind.
const BEGIN_PREPARING: &str =
    "BEGIN; SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '60s'";

/// A table's schema, and whether the table or any of its partitions is foreign or unlogged.
const DESCRIBE_TABLE: &str = "
    SELECT nspname, EXISTS (
        SELECT FROM pg_catalog.pg_class part
        WHERE (part.oid = whole.oid OR part.oid IN (SELECT relid FROM pg_catalog.pg_partition_tree(whole.oid)))
          AND (part.relkind = 'f' OR part.relpersistence <> 'p'))
    FROM pg_catalog.pg_class whole JOIN pg_catalog.pg_namespace ON pg_namespace.oid = whole.relnamespace
    WHERE whole.oid = pg_catalog.to_regclass($1)";

/// One task's connection for a [`PostgresTable`], with its prepared statements.
pub struct PostgresConnection {
    session: Session,
    positions: Positions,
    insert: Statement,
    /// `None` if no record deletes.
    delete: Option<Statement>,
}

millbeck_core::debug_by_name!(PostgresConnection);

impl<K: Send + 'static, V: Send + 'static> Database for PostgresTable<K, V> {
    type Key = K;
    type Value = V;
    type Connection = PostgresConnection;

    fn validate(&self) -> Result<()> {
        self.check()
    }

    async fn connect(&self) -> Result<PostgresConnection> {
        self.check()?;
        let session = self.server.connect().await?;
        let client = &session.client;
        client.batch_execute(BEGIN_PREPARING).await.map_err(classify)?;
        let insert = client.prepare(&self.insert_sql()).await.map_err(classify)?;
        check_types(&insert, self.columns.iter())?;
        let mut delete = None;
        if self.deletes.is_some() {
            let statement = client.prepare(&self.delete_sql()).await.map_err(classify)?;
            check_types(delete.insert(statement), self.keys())?;
        }
        client.batch_execute("COMMIT").await.map_err(classify)?;
        let schema = schema_of(client, &self.quoted_name()).await?;
        let positions = Positions::prepare(client, &schema).await?;
        Ok(PostgresConnection { session, positions, insert, delete })
    }

    async fn position(
        &self,
        connection: &mut PostgresConnection,
        partition: &SinkPartition,
    ) -> Result<Option<String>> {
        connection.positions.read(&connection.session.client, partition).await
    }

    async fn write(
        &self,
        connection: &mut PostgresConnection,
        batch: SinkBatch<K, V>,
    ) -> Result<()> {
        let (client, changes) =
            (&connection.session.client, self.encode(connection, &batch.records)?);
        client.batch_execute(BEGIN).await.map_err(classify)?;
        connection.positions.replace(client, batch).await?;
        execute_in_order(client, changes).await?;
        client.batch_execute("COMMIT").await.map_err(classify)
    }
}

/// A statement, with its values for one record.
type Change<'a> = (&'a Statement, Vec<Parameter>);

impl<K, V> PostgresTable<K, V> {
    fn encode<'a>(
        &self,
        connection: &'a PostgresConnection,
        records: &[Record<K, V>],
    ) -> Result<Vec<Change<'a>>> {
        let (mut changes, mut buffer) = (Vec::with_capacity(records.len()), BytesMut::new());
        for record in
            records.iter().filter(|it| !self.skips.as_ref().is_some_and(|skips| skips(it)))
        {
            let is_deletion = self.deletes.as_ref().is_some_and(|deletes| deletes(record));
            let delete = connection.delete.as_ref().filter(|_| is_deletion);
            let statement = delete.unwrap_or(&connection.insert);
            let columns = self.columns.iter().filter(|column| column.is_key || !is_deletion);
            let values = columns.zip(statement.params());
            let values =
                values.map(|(column, sql_type)| column.encode(record, sql_type, &mut buffer));
            changes.push((statement, values.collect::<Result<_>>()?));
        }
        Ok(changes)
    }
}

fn check_types<'a, K: 'a, V: 'a>(
    statement: &Statement,
    columns: impl Iterator<Item = &'a Column<K, V>>,
) -> Result<(), Refused> {
    columns.zip(statement.params()).try_for_each(|(column, sql_type)| column.check_type(sql_type))
}

/// The schema of `table`, where the positions are kept too. So a backup of a schema has both or neither.
async fn schema_of(client: &Client, table: &str) -> Result<String> {
    let row = client.query_one(DESCRIBE_TABLE, &[&table]).await.map_err(classify)?;
    ensure!(
        !row.try_get::<_, bool>(1)?,
        Refused::new(format!(
            "the table {table} or a partition of it is unlogged or foreign, so a crash could keep a position and \
             lose its rows"
        ))
    );
    Ok(row.try_get(0)?)
}

/// Sends every statement before it waits for an answer, and fails with the first error.
async fn execute_in_order(client: &Client, changes: Vec<Change<'_>>) -> Result<()> {
    let mut answers = Vec::with_capacity(changes.len());
    for (statement, values) in changes {
        // The client sends a statement when its future is first polled. `join_all` promises no order for that.
        let mut answer = Box::pin(client.execute_raw(statement, values));
        answers.push(match futures::poll!(&mut answer) {
            std::task::Poll::Ready(outcome) => Either::Left(ready(outcome)),
            std::task::Poll::Pending => Either::Right(answer),
        });
    }
    for answer in answers {
        answer.await.map_err(classify)?;
    }
    Ok(())
}
