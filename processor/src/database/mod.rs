//! The [`Database`] trait, through which a topology's committed results reach another system exactly once.
//!
//! A *database sink* writes its records to an internal topic, in the same Kafka transaction as the rest of a
//! commit. One task for each partition of that topic reads them read-committed, and hands them to the
//! `Database` in batches. With each batch comes a *position*, which the database stores in the same
//! transaction, and from which the partition's next writer goes on.
//!
//! `erased` hides a `Database`'s types from the runtime, and `position` is the format of a position.

mod erased;
mod position;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use millbeck_core::Record;

pub(crate) use self::erased::Typed;
pub use self::erased::{Connection, Connector, DatabasePlan, PositionChange};
pub use self::position::StoredPosition;

/// A system with transactions, to which a database sink writes a topology's committed results.
///
/// The database keeps one *position*, a short text, for each [`SinkPartition`]. Each result is written
/// exactly once provided that [`write`](Self::write) compares and replaces that position in the transaction
/// that writes the records.
///
/// An error or a timeout counts as an outage. Millbeck then drops the connection, and keeps trying with a new
/// one, from the position that the database has. A [`Refused`] error or a panic stops the application.
///
/// ```
/// use std::collections::HashMap;
/// use std::sync::{Arc, Mutex};
/// use millbeck::database::{Database, SinkBatch, SinkPartition};
/// use millbeck::serdes::{I64, Utf8};
/// use millbeck::{Record, Result, TestDriver, Timestamp, Topic, Topology};
///
/// #[derive(Default)]
/// struct Books {
///     total: i64,
///     positions: HashMap<SinkPartition, String>,
/// }
///
/// /// The lock stands in for a transaction.
/// struct Ledger(Arc<Mutex<Books>>);
///
/// impl Database for Ledger {
///     type Key = String;
///     type Value = i64;
///     type Connection = ();
///
///     async fn connect(&self) -> Result<()> {
///         Ok(())
///     }
///
///     async fn position(&self, _: &mut (), partition: &SinkPartition) -> Result<Option<String>> {
///         Ok(self.0.lock().unwrap().positions.get(partition).cloned())
///     }
///
///     async fn write(&self, _: &mut (), batch: SinkBatch<String, i64>) -> Result<()> {
///         let mut books = self.0.lock().unwrap();
///         let stored = books.positions.get(&batch.partition);
///         anyhow::ensure!(stored == batch.expected.as_ref(), "the position has changed");
///         books.total += batch.records.iter().map(|record| record.value).sum::<i64>();
///         books.positions.insert(batch.partition, batch.position);
///         Ok(())
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<()> {
/// let books = Arc::new(Mutex::new(Books::default()));
/// let mut builder = Topology::builder();
/// let payments = builder.source("payments", Utf8, I64);
/// builder.database_sink("ledger", payments, Utf8, I64, Ledger(books.clone()));
///
/// let mut driver = TestDriver::new(&builder.build()?)?;
/// driver.pipe(&Topic::new("payments", Utf8, I64), Record::new("ada".into(), 250, Timestamp::now()))?;
/// driver.write_to_databases().await?;
/// assert_eq!(books.lock().unwrap().total, 250);
/// # Ok(())
/// # }
/// ```
pub trait Database: Send + Sync + 'static {
    /// The records' keys.
    type Key: Send + 'static;
    /// The records' values.
    type Value: Send + 'static;
    /// What one task holds while it writes its partition. Dropping it must roll back its open transaction.
    type Connection: Send + 'static;

    /// Checks the settings when the sink is added to a topology, without reaching the database.
    ///
    /// # Errors
    /// Any error becomes one of the mistakes that the topology's `build` reports.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Opens a connection.
    ///
    /// # Errors
    /// [`Refused`] if waiting cannot help, as when a table is missing.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection>> + Send;

    /// Reads the committed position of `partition`, or `None` if it has none. Millbeck also calls this every
    /// few seconds while there is nothing to write.
    ///
    /// # Errors
    /// If the database cannot say. Never answer `None` in that case.
    fn position(
        &self,
        connection: &mut Self::Connection,
        partition: &SinkPartition,
    ) -> impl Future<Output = Result<Option<String>>> + Send;

    /// In one transaction, replaces the position `batch.expected` with `batch.position`, and applies the
    /// records in their order. Returns once that is committed.
    ///
    /// # Errors
    /// It must fail, and change nothing, if the stored position is not `batch.expected`, even when another
    /// transaction changes it at the same moment. [`Refused`] says that a record can never be written.
    fn write(
        &self,
        connection: &mut Self::Connection,
        batch: SinkBatch<Self::Key, Self::Value>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// One partition of one database sink: the key under which a [`Database`] stores a position.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SinkPartition {
    /// The `application.id`.
    pub application_id: Arc<str>,
    /// The sink's name.
    pub sink: Arc<str>,
    /// The partition of the sink's internal topic.
    pub partition: u32,
}

/// What a [`Database`] writes in one transaction.
#[derive(Debug)]
#[non_exhaustive]
pub struct SinkBatch<K, V> {
    /// Whose position this batch moves.
    pub partition: SinkPartition,
    /// The position that the database must have, or `None` if it must have none.
    pub expected: Option<String>,
    /// The position to store.
    pub position: String,
    /// Committed results, in their order. There may be none.
    pub records: Vec<Record<K, V>>,
    /// Whether this batch makes a new writer the partition's only one. It has no records. An earlier writer
    /// may be frozen with the position locked, so the database should end that writer's transaction.
    pub takes_over: bool,
}

/// An error of a [`Database`] that waiting will not cure, such as a row that breaks a constraint. It stops
/// the application, and nothing is skipped. Return it as the error or as one of its causes.
#[derive(Clone, Debug)]
pub struct Refused(String);

impl Refused {
    /// An error that gives this reason. The reason is logged, so leave records' contents out of it.
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }

    /// Whether `error`, any of its causes, or a context that was added to it is a `Refused`.
    #[doc(hidden)]
    pub fn is_behind(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.chain().any(|cause| cause.is::<Self>())
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}
