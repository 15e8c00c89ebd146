//! The operator that writes a stream to a database.

use millbeck_processor::database::Database;
use millbeck_processor::topology::DatabaseSink;

use crate::data::{Data, HasKeySerde, HasValueSerde};
use crate::graph::Role;
use crate::stream::Stream;

impl<K: Data, V: Data, KS, VS> Stream<K, V, KS, VS> {
    /// Writes the stream to `database` exactly once, after it has been committed to Kafka, and in order for
    /// each key. On their way the records pass through an internal topic, which is named after the sink.
    /// Records with a null key are written too.
    ///
    /// For a table, call this on its [`to_stream`](crate::Table::to_stream), in which a deleted row is `None`.
    pub fn to_database(
        &self,
        sink: impl Into<DatabaseSink>,
        database: impl Database<Key = K, Value = V>,
    ) where
        KS: HasKeySerde,
        VS: HasValueSerde,
    {
        let (sink, key, value) = (sink.into(), self.key.known(), self.value.known());
        self.handle.then("database", Role::Stateless, |cx| {
            let input = cx.input(0);
            cx.topology.database_sink(sink, input, key, value, database);
        });
    }
}
