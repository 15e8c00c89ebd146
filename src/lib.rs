//! Kafka Streams for Rust: stateful stream processing inside an async service.

pub use anyhow::Result;
pub use millbeck_core::partitioner::partition_for_key;
pub use millbeck_core::{
    AnyRecord, Error, ErrorKind, Headers, Record, Serde, TaskId, Timestamp, Topic,
};
pub use millbeck_processor::store::{
    Change, Cursor, Entries, KeyValue, KeyValueStore, Store, StoreBuilder, StoreKind,
};
pub use millbeck_processor::topology::{
    Branch, Node, OffsetReset, ProcessorBuilder, Repartition, Sink, Source, TimestampExtractor,
    Topology, TopologyBuilder,
};
pub use millbeck_processor::{
    Context, ErrorPolicy, Every, Origin, Processor, Punctuator, Reaction, TestDriver,
    TestDriverBuilder,
};
pub use millbeck_runtime::{
    Application, Config, ConfigBuilder, Fault, Guarantee, MemoryCluster, Stats,
};

/// Values to bytes and back. Those with a twin in Java's `Serdes` write the same bytes.
pub mod serdes {
    pub use millbeck_core::serdes::{
        Bool, Bytes, EpochMillis, F32, F64, I16, I32, I64, Ignore, Json, Nullable, Utf8, Uuid,
    };
}
