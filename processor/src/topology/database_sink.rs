//! `DatabaseSink`, the settings of a sink that writes to a database, and how one is added to a topology.
//!
//! In the graph, such a sink is a repartition whose only child is a node that stands for the database. Those
//! two form a sub-topology, whose tasks the runtime runs in a way of their own.

use std::sync::Arc;
use std::time::Duration;

use millbeck_core::{Causes, Codec, Record, Serde, catch_panic};

use super::{Node, Repartition, TopologyBuilder};
use crate::database::{Database, DatabasePlan, Typed};
use crate::flow::graph::Role;

/// The name and the settings of a sink that writes to a [`Database`]. A name converts to one.
///
/// The name outlives the process: the sink's internal topic is `<application.id>-<name>-repartition`, and the
/// database stores its positions under the name.
///
/// ```
/// use std::time::Duration;
/// use millbeck::database::DatabaseSink;
///
/// let sink = DatabaseSink::named("ledger").partitions(4).keep_for(Duration::from_secs(86_400));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct DatabaseSink {
    name: String,
    partitions: Option<u32>,
    max_batch_records: usize,
    max_backlog: u64,
    timeout: Duration,
    keep_for: Duration,
}

impl DatabaseSink {
    /// A sink with the default settings.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            partitions: None,
            max_batch_records: 1000,
            max_backlog: 1_000_000,
            timeout: Duration::from_secs(30),
            keep_for: Duration::from_secs(3600),
        }
    }

    /// The partition count of the internal topic, and so the number of connections to the database. The
    /// default is the highest count upstream.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions: Some(partitions), ..self }
    }

    /// The most records in one transaction of the database. The default is 1,000.
    pub fn max_batch_records(self, max_batch_records: usize) -> Self {
        Self { max_batch_records, ..self }
    }

    /// How many results may wait for the database in one partition. With more, every task upstream of the
    /// sink stops taking input. The default is 1,000,000.
    pub fn max_backlog(self, max_backlog: u64) -> Self {
        Self { max_backlog, ..self }
    }

    /// How long a call of the database may take before it counts as failed. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// For how long Kafka keeps results after the database has them. A database that goes back by no more
    /// than this, in a failover or a restore, is given them again. The default is one hour.
    pub fn keep_for(self, keep_for: Duration) -> Self {
        Self { keep_for, ..self }
    }

    fn mistakes(&self, database: &impl Database) -> Vec<String> {
        let invalid = catch_panic(|| database.validate()).err();
        let mistakes = [
            (self.max_batch_records == 0).then(|| "needs max_batch_records of 1 or more".into()),
            self.timeout.is_zero().then(|| "needs a timeout above zero".into()),
            invalid.map(|cause| format!("is set up wrongly: {}", Causes(&cause))),
        ];
        let of_this_sink = |mistake: String| format!("the database sink {:?} {mistake}", self.name);
        mistakes.into_iter().flatten().map(of_this_sink).collect()
    }
}

impl From<&str> for DatabaseSink {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl From<String> for DatabaseSink {
    fn from(name: String) -> Self {
        Self::named(name)
    }
}

impl TopologyBuilder {
    /// Writes the records of `parent` to `database` exactly once, after they have been committed to Kafka, and
    /// in order for each key. On their way they pass through an internal topic, with these serdes.
    ///
    /// [`Database`] has an example.
    pub fn database_sink<D: Database>(
        &mut self,
        sink: impl Into<DatabaseSink>,
        parent: Node<Record<D::Key, D::Value>>,
        key: impl Serde<Item = D::Key>,
        value: impl Serde<Item = D::Value>,
        database: D,
    ) {
        let sink = sink.into();
        self.mistakes.extend(sink.mistakes(&database));
        let DatabaseSink { name, partitions, max_batch_records, max_backlog, timeout, keep_for } =
            sink;
        let codec = Codec::for_repartition(key, value);
        let topic = Repartition { partitions, ..Repartition::named(&*name) };
        let committed = self.repartition(topic, parent, codec.key.clone(), codec.value.clone());
        let connector = Box::new(Typed { database: Arc::new(database), codec });
        let label = format!("{name}-database");
        let name = name.into();
        let plan =
            DatabasePlan { name, max_batch_records, max_backlog, timeout, keep_for, connector };
        self.add(None, label, Role::Database(Arc::new(plan)), committed.outlets);
    }
}
