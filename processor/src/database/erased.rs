//! A database sink as the runtime and the test driver see it: encoded records go in, and the types of the
//! user's [`Database`] are hidden. A panic in the user's code comes out as a [`Refused`] error.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;
use millbeck_core::{Codec, RawRecord, Record, catch_panic};

use super::{Database, Refused, SinkBatch, SinkPartition};

/// The fixed description of a database sink, which all its tasks share.
pub struct DatabasePlan {
    /// The sink's name.
    pub name: Arc<str>,
    /// The most records in one batch.
    pub max_batch_records: usize,
    /// How many offsets of a partition may wait for the database before the input upstream is held back.
    pub max_backlog: u64,
    /// The limit on each call of the database.
    pub timeout: Duration,
    /// For how long the internal topic keeps what the database already has.
    pub keep_for: Duration,
    /// The user's database.
    pub connector: Box<dyn Connector>,
}

impl DatabasePlan {
    /// The key of a partition's position.
    pub fn partition(&self, application_id: &str, partition: u32) -> SinkPartition {
        SinkPartition { application_id: application_id.into(), sink: self.name.clone(), partition }
    }
}

/// A [`SinkBatch`] without its records.
#[derive(Clone)]
pub struct PositionChange {
    /// See [`SinkBatch::partition`].
    pub partition: SinkPartition,
    /// See [`SinkBatch::expected`].
    pub expected: Option<String>,
    /// See [`SinkBatch::position`].
    pub position: String,
    /// See [`SinkBatch::takes_over`].
    pub takes_over: bool,
}

/// A [`Database`] with the serdes of its internal topic.
pub trait Connector: Send + Sync {
    /// As [`Database::connect`].
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Connection>>>;
}

/// A connection, with the records of its next batch. After an error of the database it must be dropped.
pub trait Connection: Send {
    /// As [`Database::position`].
    fn position<'a>(
        &'a mut self,
        partition: &'a SinkPartition,
    ) -> BoxFuture<'a, Result<Option<String>>>;

    /// Decodes a record of the internal topic, and adds it to the next batch.
    fn add(&mut self, topic: &str, record: RawRecord<'_>) -> Result<()>;

    /// Writes the records that have been added, as [`Database::write`].
    fn write(&mut self, change: PositionChange) -> BoxFuture<'_, Result<()>>;
}

pub(crate) struct Typed<D: Database> {
    pub database: Arc<D>,
    pub codec: Codec<D::Key, D::Value>,
}

struct TypedConnection<D: Database> {
    database: Arc<D>,
    codec: Codec<D::Key, D::Value>,
    connection: D::Connection,
    records: Vec<Record<D::Key, D::Value>>,
}

fn refusing_panics<'a, T>(
    call: impl Future<Output = Result<T>> + Send + 'a,
) -> BoxFuture<'a, Result<T>> {
    let describe = |payload| {
        catch_panic(|| resume_unwind(payload)).map_err(|it| Refused::new(it.to_string()).into())
    };
    AssertUnwindSafe(call).catch_unwind().map(move |it| it.unwrap_or_else(describe)).boxed()
}

impl<D: Database> Connector for Typed<D> {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Connection>>> {
        refusing_panics(async {
            let connection = self.database.connect().await?;
            let (database, codec) = (self.database.clone(), self.codec.clone());
            Ok(Box::new(TypedConnection { database, codec, connection, records: Vec::new() }) as _)
        })
    }
}

impl<D: Database> Connection for TypedConnection<D> {
    fn position<'a>(
        &'a mut self,
        partition: &'a SinkPartition,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        refusing_panics(async { self.database.position(&mut self.connection, partition).await })
    }

    fn add(&mut self, topic: &str, mut record: RawRecord<'_>) -> Result<()> {
        record.unescape_timestamp();
        self.records.push(catch_panic(|| self.codec.decode(topic, record))?);
        Ok(())
    }

    fn write(&mut self, change: PositionChange) -> BoxFuture<'_, Result<()>> {
        let PositionChange { partition, expected, position, takes_over } = change;
        let records = std::mem::take(&mut self.records);
        let batch = SinkBatch { partition, expected, position, records, takes_over };
        refusing_panics(async { self.database.write(&mut self.connection, batch).await })
    }
}
